import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from geolip.clouds import random_simplices
from geolip.losses import (
    assign_bce_loss,
    assign_nce_loss,
    attraction_loss,
    bridge_loss,
    bridge_loss_paired,
    ce_loss,
    ce_loss_paired,
    cv_loss,
    nce_loss,
    spread_loss,
)
from geolip.measures import cayley_menger_vol2

LABELS = torch.tensor([0, 1, 0, 2, 1, 0, 5])


def leaves(n):
    return [torch.randn(7, 6, dtype=torch.float64, requires_grad=True) for _ in range(n)]


def assert_same_loss(found, expected, inputs):
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, inputs, retain_graph=True), torch.autograd.grad(expected, inputs))


def naive_nce(logits, labels, paired=True):
    rows = []
    for matrix in (logits, logits.T) if paired else (logits,):
        for i, row in enumerate(matrix):
            others = [j for j in range(len(row)) if paired or j != i]
            if positives := [j for j in others if labels[j] == labels[i]]:
                rows.append(row[others].logsumexp(0) - row[positives].mean())
    return torch.stack(rows).mean()


@pytest.mark.parametrize("labels", [None, LABELS])
def test_nce_equals_the_naive_loop_in_both_directions(labels):
    a, b = leaves(2)
    classes = torch.arange(7) if labels is None else labels
    logits = F.normalize(a) @ F.normalize(b).T / 0.07
    loss, accuracy = nce_loss(a, b, labels=labels)
    assert_close(accuracy, torch.cat([classes[logits.argmax(d)] == classes for d in (0, 1)]).float().mean())
    assert_same_loss(loss, naive_nce(logits, classes), [a, b])
    assert_same_loss(assign_nce_loss(a, b, labels=labels)[0], naive_nce(a @ b.T / 0.1, classes), [a, b])


def test_one_view_nce_leaves_out_the_row_itself_and_rows_without_classmates():
    (z,) = leaves(1)
    assert_same_loss(nce_loss(z, None, 1, False, labels=LABELS)[0], naive_nce(z @ z.T, LABELS, paired=False), [z])
    assert_same_loss(nce_loss(z, None, labels=torch.arange(7))[0], z.sum() * 0, [z])
    assert nce_loss(torch.eye(7), None, labels=torch.arange(7))[1] == 0


def test_mixed_targets_give_the_mix_of_two_cross_entropies():
    (logits,), other = leaves(1), LABELS.roll(1)
    mixed = 0.75 * F.one_hot(LABELS) + 0.25 * F.one_hot(other)
    first, second = (F.cross_entropy(logits, y, label_smoothing=0.1) for y in (LABELS, other))
    loss, accuracy = ce_loss_paired(logits, logits, mixed, 0.1)
    assert_same_loss(loss, 0.75 * first + 0.25 * second, [logits])
    assert accuracy == ce_loss(logits, LABELS)[1]


def test_soft_labels_weigh_positives_by_the_chance_of_one_class():
    z, labels = torch.randn(3, 4), torch.tensor([[1.0, 0], [0.75, 0.25], [0, 1]])
    s = F.normalize(z) @ F.normalize(z).T / 0.07
    log_p = s.clone().fill_diagonal_(-torch.inf).log_softmax(1)
    expected = -(0.75 * (log_p[0, 1] + log_p[1, 0]) + 0.25 * (log_p[1, 2] + log_p[2, 1])) / 2
    assert_close(nce_loss(z, None, labels=labels)[0], expected)
    positive = torch.tensor([[1, 0.75, 0], [0.75, 1, 0.25], [0, 0.25, 1]])  # a twin is always a whole positive
    assert_close(nce_loss(z, z, labels=labels)[0], F.cross_entropy(s, F.normalize(positive, p=1)))


def test_ties_do_not_count_as_right():
    assert nce_loss(torch.ones(8, 4), torch.ones(8, 4))[1] == 1 / 8
    assert ce_loss(torch.zeros(4, 4), torch.arange(4))[1] == 1 / 4


def test_paired_forms_are_means_over_the_views():
    a, b, c, d = leaves(4)
    expected = sum(F.cross_entropy(x, LABELS, label_smoothing=0.1) for x in (a, b)) / 2
    assert_same_loss(ce_loss_paired(a, b, LABELS, 0.1)[0], expected, [a, b])
    p, q = c.softmax(1), d.softmax(1)
    expected = (F.cross_entropy(a, p) + F.cross_entropy(b, q)) / 2
    assert_same_loss(bridge_loss_paired(a, b, p, q, detach_targets=False)[0], expected, [a, b, c, d])
    assert not bridge_loss_paired(a.detach(), b.detach(), p, q)[0].requires_grad
    assert_close(bridge_loss(a, p)[1], (a.argmax(1) == p.argmax(1)).float().mean())


def test_assignment_terms_equal_their_definitions():
    a, cos = leaves(2)
    p = a.softmax(1)
    loss, entropy = assign_bce_loss(p, cos)
    assert_close(entropy, torch.distributions.Categorical(p).entropy().mean())
    assert_same_loss(loss, F.binary_cross_entropy(p, F.one_hot(cos.argmax(1), 6).double()), [a])
    assert_same_loss(attraction_loss(cos)[0], (1 - cos.amax(1)).mean(), [cos])


def test_bce_survives_a_certain_and_wrong_assignment():
    p = torch.tensor([[1.0, 0.0]], requires_grad=True)
    loss, entropy = assign_bce_loss(p, 1 - p)
    assert all(x.isfinite().all() for x in (loss, entropy, *torch.autograd.grad(loss, p)))


@pytest.mark.parametrize("target", [-0.3, 0.0, 0.2])
def test_spread_equals_the_naive_loop(target):
    (anchors,) = leaves(1)
    pairs = [F.cosine_similarity(anchors[i], anchors[j], 0) for i in range(7) for j in range(i)]
    assert_same_loss(spread_loss(anchors, target), (torch.stack(pairs) - target).relu().mean(), [anchors])
    assert torch.autograd.gradgradcheck(lambda x: spread_loss(x, target), [anchors], fast_mode=True)
    assert spread_loss(anchors[:1], target) == 0


def test_cv_loss_equals_the_determinant_form():
    (emb,) = leaves(1)
    torch.manual_seed(1)
    volumes = cayley_menger_vol2(F.normalize(emb)[random_simplices(7, 64, 5)]).sqrt()
    torch.manual_seed(1)
    assert_same_loss(cv_loss(emb), (volumes.std() / volumes.mean() - 0.22) ** 2, [emb])


@pytest.mark.parametrize("dim", [16, 384])
def test_cv_loss_is_zero_without_volume_and_finite_near_it(dim):
    basis = torch.randn(10, dim)
    flat = [
        torch.zeros(32, dim),
        torch.ones(32, dim),
        basis[:4],
        basis[:3].repeat(9, 1),
        torch.randn(32, 3) @ basis[:3],
    ]
    for emb in flat:
        assert_same_loss(cv_loss(emb.requires_grad_()), emb.sum() * 0, [emb])
    for emb in (basis[:5], basis.repeat(5, 1), 1 + 1e-3 * torch.randn(32, dim)):
        loss = cv_loss(emb.requires_grad_())
        assert loss > 0 and torch.autograd.grad(loss, emb)[0].isfinite().all()


LOSSES = {
    "ce": lambda x, p: ce_loss(x, LABELS),
    "nce": nce_loss,
    "assign_nce": assign_nce_loss,
    "bridge": bridge_loss,
    "bce": lambda x, p: assign_bce_loss(p, x),
    "attraction": lambda x, p: attraction_loss(x),
    "spread": lambda x, p: (spread_loss(x),),
    "cv": lambda x, p: (cv_loss(x),),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_are_float32_under_autocast(name, dtype):
    x, p = torch.randn(7, 6).to(dtype).requires_grad_(), torch.randn(7, 6).softmax(1).to(dtype).requires_grad_()
    torch.manual_seed(1)
    expected = LOSSES[name](x.float(), p.float())
    torch.manual_seed(1)
    with torch.autocast("cpu"):
        found = LOSSES[name](x, p)
    assert_close(found, expected)
    assert found[0].requires_grad and all(s.ndim == 0 and not s.requires_grad for s in found[1:])


@pytest.mark.parametrize("name", LOSSES)
def test_a_nan_input_is_not_hidden(name):
    broken = torch.rand(7, 6)
    broken[2] = torch.nan
    assert LOSSES[name](broken, broken)[0].isnan()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nce_loss(x, x, temperature=0), "temperature"),
        (lambda x: nce_loss(x, x, labels=LABELS[:1]), "7 whole numbers"),
        (lambda x: nce_loss(x[:0], x[:0]), "non-empty"),
        (lambda x: nce_loss(x, None), "needs labels"),
        (lambda x: bridge_loss(x, x[:1]), "bridge and assign"),
        (lambda x: ce_loss(x, LABELS + 0.5), "whole numbers"),
        (lambda x: ce_loss(x, x[:, :5]), r"probabilities of shape \(7, 6\)"),
        (lambda x: ce_loss(x, F.one_hot(LABELS)), "torch.int64 of shape"),
        (lambda x: ce_loss(x, LABELS, -0.1), "label_smoothing"),
        (lambda x: spread_loss(x, 2), "target_cos"),
        (lambda x: cv_loss(x, n_samples=1), "n_samples"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(7, 6))
