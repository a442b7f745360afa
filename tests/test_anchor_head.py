"""The anchor head, its solve and its calibration, against naive forms and on awkward data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from geolip import solve
from geolip.anchor_head import AnchorHead, soft_log
from geolip.calibration import Calibration
from geolip.solve import class_weights, out_of_fold, solve_head


def clusters(sizes, noise, seed, dim=64):
    centres = np.random.default_rng(0).normal(size=(len(sizes), dim))
    y = np.repeat(np.arange(len(sizes)), sizes)
    x = centres[y] + noise * np.random.default_rng(seed).normal(size=(len(y), dim))
    return torch.tensor(x).float(), torch.tensor(y)


def right_and_sure(logits, y):
    sure, answers = logits.softmax(1).max(1)
    return (answers == y).float().mean().item(), sure.mean().item()


def unfamiliar(head, x):
    return (head(x)["familiarity"] < head.calibration.threshold).float().mean().item()


@pytest.fixture(scope="module")
def solved():
    x, y = clusters([30] * 4, 2.0, 1)
    return solve_head(x, y, 4), x, y


@pytest.fixture
def lam(monkeypatch):
    "Fixes the settings that a solve would choose."
    monkeypatch.setattr(solve, "_choose", lambda *_: (False, 1.0, 0.5))
    monkeypatch.setattr(solve, "_best", lambda *_: 0)
    return 0.5


def test_with_every_row_an_anchor_it_is_kernel_ridge_regression(lam):
    (x, y), (new, _) = clusters([30] * 4, 2.0, 1), clusters([10] * 4, 2.0, 2)
    head = solve_head(x, y, 4)
    peer = KernelRidge(alpha=lam, kernel="rbf", gamma=head.beta.item() / 2).fit(head.to_sphere(x), F.one_hot(y))
    expected = torch.tensor(peer.predict(head.to_sphere(new))).float()
    assert_close(head(new)["scores"], soft_log(expected), atol=0.03, rtol=0)


@pytest.mark.parametrize("class_weight", [None, {0: 5.0}])
def test_batched_sums_over_every_row_equal_the_naive_solve(lam, class_weight):
    x, y = clusters([1000, 4000, 3000], 4.0, 1)  # several batches, and a held-out fold that is put back
    head = solve_head(x, y, 3, n_anchors=600, class_weight=class_weight)
    anchors = head.constellation.anchors.double()
    k, k_aa = (torch.exp(head.beta * (e.double() @ anchors.T - 1)) for e in (head.to_sphere(x), anchors))
    w = torch.tensor([5.0 if class_weight else 1.0, 1, 1]).double()[y, None]
    w /= w.mean()
    weight = torch.linalg.solve(
        k.T @ (w * k) + lam * (k_aa + 1e-3 * torch.eye(600)), k.T @ (w ** (4 / 3) * F.one_hot(y))
    )
    assert head.n_anchors == 600
    assert_close(k @ head.weight.double(), k @ weight, atol=2e-3, rtol=0)


def test_a_small_class_keeps_its_rows_and_the_others_share_the_rest():
    x, y = clusters([3, 0, 200, 100], 1.0, 1)
    head = solve_head(x, y, 4, n_anchors=43)
    assert head.anchor_class.bincount().tolist() == [3, 0, 20, 20]
    assert torch.equal(y[head.anchor_row], head.anchor_class) and len(head.anchor_row.unique()) == 43
    assert head.similar(head(x[:1]), 5)[0].sort().values.tolist() == [-1, -1, 0, 1, 2]
    assert torch.equal(head(x)["logits"].argmax(1), y)


@pytest.mark.parametrize(
    ("classes", "each", "noise"),
    [(50, 30, 1.0), (1000, 4, 0.7), (30, 40, 3.0), (100, 5, 2.0), (2, 4, 0.5), (5, 1, 0.3)],
)
def test_answers_are_as_sure_as_they_are_right(classes, each, noise):
    head = solve_head(*clusters([each] * classes, noise, 1), classes, n_anchors=1000)
    x, y = clusters([2000 // classes] * classes, noise, 2)
    right, sure = right_and_sure(head(x)["logits"], y)
    assert abs(right - sure) < 0.04


def test_labels_of_pure_noise_give_no_confidence():
    x, y = torch.randn(1300, 20), torch.arange(1300) % 4
    assert right_and_sure(solve_head(x[:300], y[:300], 4)(x[300:])["logits"], y[300:])[1] < 0.33


def test_few_false_alarms_and_strangers_are_caught():
    x, y = clusters([300] * 3, 1.0, 1)
    head, (new, labels) = solve_head(x[y < 2], y[y < 2], 2), clusters([1000] * 3, 1.0, 2)
    assert 0.025 < unfamiliar(head, new[labels < 2]) < 0.075
    assert unfamiliar(head, new[labels == 2]) == unfamiliar(head, torch.zeros(1, 64)) == 1
    assert unfamiliar(head, 100 * new[labels < 2]) > 0.9


def test_rows_far_beyond_the_data_are_unfamiliar_in_every_direction():
    x, directions = torch.randn(500, 2), F.normalize(torch.randn(200, 2))
    head = solve_head(x, (x[:, 0] > 0).long(), 2)
    assert unfamiliar(head, 20 * directions) == unfamiliar(head, 1e30 * directions) == 1


@pytest.mark.parametrize("n", [3, 10, 19, 100])
def test_the_threshold_gives_five_percent_on_average_however_few_the_rows(n):
    calibration, alarms = Calibration(), []
    for _ in range(300):
        calibration.fit(torch.eye(2)[[0] * n], torch.zeros(n), torch.randn(n))
        alarms.append(torch.special.ndtr(calibration.threshold).item())
    assert 0.025 < np.mean(alarms) < 0.065


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_one_row_neither_reverses_an_answer_nor_makes_it_certain(label, scale):
    calibration, scores = Calibration(), torch.tensor([[scale, 0.0]])
    calibration.fit(scores, torch.tensor([label]), torch.ones(1))
    assert 0.5 < calibration(scores).softmax(1)[0, 0] < 0.8 and calibration.threshold < -1e30


@pytest.mark.parametrize(("dim", "noise"), [(64, 2.0), (64, 3.0), (4, 1.0)])
def test_a_class_of_eight_has_the_recall_of_a_balanced_regression(dim, noise):
    (new, labels), ours, theirs = clusters([300] * 4, noise, 9, dim), [], []
    for seed in range(3):
        x, y = clusters([8, 200, 200, 200], noise, seed + 1, dim)
        ours.append(solve_head(x, y, 4)(new)["logits"].argmax(1).numpy() == labels.numpy())
        theirs.append(LogisticRegression(class_weight="balanced").fit(x, y).predict(new) == labels.numpy())
    ours, theirs = np.array(ours), np.array(theirs)
    assert ours[:, :300].mean() >= theirs[:, :300].mean() and ours.mean() > theirs.mean() - 0.03


def test_class_weights():
    counts = np.array([10, 100, 200])
    assert_close(class_weights(counts, "balanced") * counts, np.full(3, 310 / 3))
    rare, usual, large = class_weights(counts, "auto")
    assert usual == large and rare / usual == pytest.approx((10**2 + 100**2 + 200**2) / 310 / 10)
    for wrong in ["even", {0: -1}, {3: 1}, {0: float("nan")}, {0: 0, 1: 0, 2: 0}]:
        with pytest.raises(ValueError, match="class_weight"):
            class_weights(counts, wrong)


def test_copies_in_one_group_do_not_vouch_for_each_other():
    x, y, groups = torch.randn(100, 20).repeat(3, 1), (torch.arange(100) % 2).repeat(3), np.tile(np.arange(100), 3)
    right, sure = right_and_sure(out_of_fold(x, y, 2, groups=groups)["logits"], y)
    assert right < 0.65 and sure < 0.7
    assert unfamiliar(solve_head(x, y, 2, groups=groups), torch.randn(500, 20)) < 0.15


def test_equal_rows_are_a_group_unless_told_otherwise():
    (x, y), (new, _) = clusters([50] * 2, 2.0, 1), clusters([300] * 2, 2.0, 2)
    x, y = x.repeat(2, 1), y.repeat(2)
    assert unfamiliar(solve_head(x, y, 2), new) < 0.12
    assert unfamiliar(solve_head(x, y, 2, groups=range(200)), new) > 0.5


def test_a_rows_label_cannot_reach_its_out_of_fold_answer(monkeypatch):
    monkeypatch.setattr(solve._Rows, "folds", lambda rows, least=2: rows.index % 3)
    x, y = clusters([20] * 3, 3.0, 1)
    changed = torch.where(torch.arange(60) % 3 == 0, (y + 1) % 3, y)
    before, after = out_of_fold(x, y, 3)["logits"], out_of_fold(x, changed, 3)["logits"]
    assert torch.equal(before[::3], after[::3]) and not torch.allclose(before[1::3], after[1::3])


def test_rows_are_only_read_in_batches():
    x, y = clusters([10_000] * 2, 1.0, 1, dim=4)

    class OnDisk:
        shape, most = x.shape, 0

        def __getitem__(self, rows):
            self.most = max(self.most, len(rows))
            return x.numpy()[rows]

    rows = OnDisk()
    assert torch.equal(solve_head(rows, y, 2, n_anchors=20).weight, solve_head(x, y, 2, n_anchors=20).weight)
    assert rows.most < len(y) / 2


def test_a_solve_depends_on_its_seed_alone(solved):
    head, x, y = solved
    state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        again = solve_head(x.clone().requires_grad_(), y, 4)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(again.state_dict(), head.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("x", "y", "classes", "message"),
    [
        (np.array([[0.0], [np.nan]]), [0, 1], 2, "row 1 holds NaN"),
        (np.zeros((2, 2, 2)), [0, 1], 2, r"\(N, D\)"),
        (np.zeros((0, 2)), [], 2, r"\(N, D\)"),
        (np.eye(2), [0], 2, "N labels"),
        (np.eye(2), [0, 2], 2, "from 0 to 1"),
        (np.eye(2), [0, 1], 10_001, "at most 10,000 classes"),
    ],
)
def test_bad_input_is_named(x, y, classes, message):
    with pytest.raises(ValueError, match=message):
        solve_head(x, y, classes)


def test_a_blank_head_loads_a_solved_one_and_stays_in_float32(solved):
    head, x, _ = solved
    blank = AnchorHead(head.num_classes, head.dim, head.n_anchors)
    blank.load_state_dict(load(save(head.state_dict())))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(blank.bfloat16()(x), head(x), atol=0, rtol=0)


def test_scores_pass_through_the_constellation_and_no_gradient_reaches_it(solved):
    head, x, _ = solved
    with head.constellation.register_forward_hook(lambda _, __, out: (out[0] * 0 + 1, out[1])):
        scores = head(x)["scores"]
    assert_close(scores, scores[:1].expand_as(scores))
    x = x.clone().requires_grad_()
    head(x)["logits"].sum().backward()
    assert x.grad.any() and head.constellation.anchors.grad is None


def test_export_takes_any_batch_size(solved):
    head, x, _ = solved
    program = torch.export.export(head, (x[:4],), dynamic_shapes=({0: torch.export.Dim("batch")},)).module()
    for n in (1, 9):
        assert_close(program(x[:n]), head(x[:n]))
