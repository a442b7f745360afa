import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from geolip.constellation import Constellation
from geolip.push import PUSH_STRATEGIES, AnchorPush, EmbeddingBuffer, anchor_targets, class_centroids, share_anchors

strategies = pytest.mark.parametrize("strategy", PUSH_STRATEGIES)


def placed(anchors):
    constellation = Constellation(*anchors.shape, anchor_init="xavier")
    constellation.anchors.data.copy_(anchors)
    return constellation


def scene(n_anchors=12, dim=8, n_classes=3, rows=300):
    labels = torch.arange(rows) % n_classes
    emb = F.normalize(F.normalize(torch.randn(n_classes, dim))[labels] + 0.1 * torch.randn(rows, dim))
    return placed(F.normalize(torch.randn(n_anchors, dim))), emb, labels


def naive_centroids(emb, labels):
    return torch.stack([F.normalize(F.normalize(emb[labels == c]).mean(0), dim=0) for c in labels.unique()])


def same(a, b):
    assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_centroids_match_a_loop():
    emb, labels = torch.randn(200, 5) * torch.rand(200, 1), torch.tensor([0, 7, 9, 10**12])[torch.randint(4, (200,))]
    assert_close(class_centroids(emb, labels), naive_centroids(emb, labels))


@pytest.mark.parametrize(("n_anchors", "n_classes"), [(1, 1), (4, 1), (3, 5), (4, 4), (5, 3), (6, 3), (7, 3), (5, 4)])
def test_sharing_is_the_best_of_all_even_ones(n_anchors, n_classes):
    every = torch.tensor(list(itertools.product(range(n_classes), repeat=n_anchors)))
    shares = F.one_hot(every).sum(1)
    even = every[shares.amax(1) - shares.amin(1) <= 1]
    for _ in range(10):
        cos = torch.rand(n_anchors, n_classes) + torch.rand(n_classes) - 1
        assert torch.equal(share_anchors(cos), even[cos[torch.arange(n_anchors), even].sum(1).argmax()])


@pytest.mark.parametrize("dim", [3, 4, 64])
@pytest.mark.parametrize("size", [2, 3, 8, 50])
def test_targets_are_distinct_and_at_the_fixed_angle(dim, size):
    poles = torch.cat([torch.eye(dim)[-1:], -torch.eye(dim)[-1:]])
    centroids = F.normalize(torch.cat([poles, poles + 1e-4 * torch.randn(2, dim), torch.randn(3, dim)]))
    owner = torch.randperm(7 * size + 3) % 7
    targets = anchor_targets(centroids, owner, 0.2)
    assert_close((targets * centroids[owner]).sum(1), torch.full((len(owner),), math.cos(0.2)))
    for c in range(7):
        ring_gap = 2 * math.sin(0.2) * math.sin(math.pi / (owner == c).sum())
        assert torch.pdist(targets[owner == c]).min() > 0.99 * ring_gap


@strategies
@pytest.mark.parametrize(("n_anchors", "dim", "n_classes"), [(128, 32, 100), (12, 3, 2), (5, 8, 20), (30, 16, 3)])
def test_anchors_arrive_evenly_and_do_not_merge(strategy, n_anchors, dim, n_classes):
    constellation, emb, labels = scene(n_anchors, dim, n_classes)
    push = AnchorPush(strategy, n_anchors, dim)
    for _ in range(80):
        figures = push.push(constellation, emb, labels)
    anchors = constellation.anchors.detach()
    cos, owner = (anchors @ naive_centroids(emb, labels).T).max(1)
    shares = owner.bincount(minlength=n_classes)
    assert shares.max() - shares.min() <= 1 and cos.min() > math.cos(0.12)
    assert torch.pdist(anchors).min() > 0.08
    assert all(type(value) is float for value in figures.values()) and figures["classes"] == n_classes


@pytest.mark.parametrize("strategy", ["raw", "momentum"])
def test_steps_match_the_equations_one_anchor_at_a_time(strategy):
    constellation, emb, labels = scene(n_anchors=6, n_classes=6, rows=2500)
    centroids, push, momentum = naive_centroids(emb, labels), AnchorPush(strategy, 6, 8), torch.zeros(6, 8)
    seen_dead = 0
    for _ in range(4):
        constellation.anchors.data.mul_(1 + torch.rand(6, 1))
        before = F.normalize(constellation.anchors.detach())
        owner, counts = share_anchors(before @ centroids.T), (emb @ before.T).argmax(1).bincount(minlength=6)
        use = counts * 6 / 2500
        figures = push.push(constellation, emb, labels)
        for k, (a, target) in enumerate(zip(before, centroids[owner], strict=True)):
            r = target - (target @ a) * a
            momentum[k] = 0.9 * (momentum[k] - (momentum[k] @ a) * a) + r
            step = 0.5 * r if use[k] < 0.1 else 0.05 * r + 0.02 * momentum[k]
            expected = F.normalize(a + (0.1 * (target - a) if strategy == "raw" else step), dim=0)
            assert_close(constellation.anchors.data[k], expected)
        assert_close(push.momentum, momentum)
        drift = (before * constellation.anchors.data).sum(1).acos()
        left = (centroids[owner] * constellation.anchors.data).sum(1).acos().mean()
        dead = (use < 0.1).sum()
        expected = drift.mean(), drift.max(), left, use.min(), use.max(), (use > 0).sum(), dead, 6
        assert list(figures.values()) == pytest.approx(list(map(float, expected)), abs=1e-4)
        statistics = torch.stack([drift.mean(), left, momentum.norm(dim=1).mean() / 10, dead / 6])
        assert_close(push.statistics(), statistics, atol=1e-4, rtol=0)
        seen_dead += dead
    assert seen_dead


def at(*radians):
    return torch.tensor([[math.cos(r), math.sin(r), 0.0] for r in radians])


def gru_step(position, push):
    constellation = placed(at(position))
    push.push(constellation, at(0.0), torch.tensor([0]))
    return math.atan2(*constellation.anchors.data[0, [1, 0]].tolist())


def test_gru_goes_faster_when_misaligned_or_underused():
    def share_walked(position, use):
        push = AnchorPush("gru", 1, 3)
        push.mean_use.fill_(use)
        return 1 - gru_step(position, push) / position

    assert 0 < share_walked(0.2, use=1) < share_walked(1.2, use=1) < share_walked(1.2, use=0)


def test_gru_tracks_use_and_drift():
    push = AnchorPush("gru", 2, 3)
    figures = push.push(placed(at(0.5, 2.0)), at(0.0, 0.1), torch.tensor([0, 0]))
    assert_close(push.mean_use, torch.tensor([1.1, 0.9]))
    assert push.mean_drift.mean().item() == pytest.approx(0.1 * figures["drift_mean"])


def test_gru_resets_only_lost_ground_and_stays_on_target():
    def after_the_optimiser_moves_it_to(position, **options):
        push = AnchorPush("gru", 1, 3, **options)
        gru_step(0.5, push)
        return gru_step(position, push)

    assert after_the_optimiser_moves_it_to(1.0) < after_the_optimiser_moves_it_to(1.0, max_reset=0) - 0.1
    assert after_the_optimiser_moves_it_to(0.2) == after_the_optimiser_moves_it_to(0.2, max_reset=0)
    assert after_the_optimiser_moves_it_to(0.0) == pytest.approx(0, abs=1e-6)


def test_evenly_used_anchors_are_not_dead():
    anchors = F.normalize(torch.randn(1024, 16))
    figures = AnchorPush("momentum", 1024, 16).push(placed(anchors), anchors.repeat(3, 1), torch.arange(3072) % 100)
    assert (figures["dead"], figures["active"], figures["use_min"]) == (0, 1024, 1)


@strategies
def test_every_option_changes_the_result(strategy):
    start, emb, labels = scene(n_classes=8)

    def run(**options):
        constellation, push = copy.deepcopy(start), AnchorPush(strategy, 12, 8, **options)
        for _ in range(3):
            constellation.anchors.data.lerp_(start.anchors.data, 0.5)
            figures = push.push(constellation, emb, labels)
        return figures, push.statistics().tolist()

    for name in AnchorPush(strategy, 12, 8).options:
        assert run(**{name: 0.99}) != run(), name


@strategies
def test_unusable_rows_are_left_out(strategy):
    clean, emb, labels = scene()
    dirty, pushes = copy.deepcopy(clean), [AnchorPush(strategy, 12, 8) for _ in range(2)]
    junk = torch.randn(4, 8)
    junk[0, 0], junk[1, 1], junk[2] = math.nan, math.inf, 0
    expected = pushes[0].push(clean, emb, labels)
    assert pushes[1].push(dirty, torch.cat([junk, emb]), torch.cat([torch.tensor([0, 1, 5, -1]), labels])) == expected
    same(clean, dirty), same(*pushes)


@strategies
def test_nothing_to_read_changes_nothing(strategy):
    constellation, emb, labels = scene()
    push = AnchorPush(strategy, 12, 8)
    keys = push.push(constellation, emb, labels).keys()
    constellation.anchors.data.mul_(2)
    kept = copy.deepcopy((constellation, push))
    cancelling = torch.cat([emb[:1], -emb[:1]]), torch.tensor([4, 4])
    for batch in (emb[:0], labels[:0]), (emb, labels - 9), (emb * math.nan, labels), cancelling:
        assert push.push(constellation, *batch) == dict.fromkeys(keys, 0.0)
    same(constellation, kept[0]), same(push, kept[1])


@strategies
def test_a_reloaded_push_continues_exactly_and_draws_nothing(strategy):
    constellation, emb, labels = scene()
    push, reloaded, rng = AnchorPush(strategy, 12, 8), AnchorPush(strategy, 12, 8), torch.get_rng_state()
    push.push(constellation, emb, labels)
    constellation.anchors.data.add_(0.1)
    twin = copy.deepcopy(constellation)
    reloaded.load_state_dict(push.state_dict())
    assert push.push(constellation, emb, labels) == reloaded.push(twin, emb, labels)
    same(constellation, twin), same(push, reloaded)
    assert torch.equal(rng, torch.get_rng_state()) and push.momentum.any()


@strategies
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_changes_nothing(strategy, dtype):
    full, emb, labels = scene()
    narrow, pushes = copy.deepcopy(full).to(dtype), [AnchorPush(strategy, 12, 8), AnchorPush(strategy, 12, 8).to(dtype)]
    pushes[0].push(full, emb.to(dtype).float(), labels)
    with torch.autocast("cpu", dtype):
        pushes[1].push(narrow, emb.to(dtype).requires_grad_(), labels.int())
    same(full, narrow), same(*pushes)


@strategies
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_cpu(strategy):
    on_cpu, emb, labels = scene()
    on_gpu, buffer = copy.deepcopy(on_cpu).cuda(), EmbeddingBuffer(400, 8).cuda()
    buffer.add(emb.cuda(), labels.cuda())
    AnchorPush(strategy, 12, 8).push(on_cpu, emb, labels)
    AnchorPush(strategy, 12, 8).cuda().push(on_gpu, buffer.emb, buffer.labels)
    assert_close(on_gpu.anchors.cpu(), on_cpu.anchors)


class OnApple(torch.Tensor):
    """Stands in for a tensor on an Apple GPU: no float64 or NumPy for it or its results, until `.cpu()`."""

    is_cpu = False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func.__name__ not in ("numpy", "__array__"), "NumPy cannot read the device"
        out = super().__torch_function__(func, types, args, kwargs)
        if func.__name__ == "cpu":
            return out.as_subclass(torch.Tensor)
        assert not (isinstance(out, torch.Tensor) and out.dtype == torch.float64), f"{func.__name__} made float64"
        return out


@strategies
def test_a_device_without_float64_agrees_with_the_cpu(strategy):
    on_cpu, emb, labels = scene()
    on_device, push = copy.deepcopy(on_cpu), AnchorPush(strategy, 12, 8)
    on_device.anchors = torch.nn.Parameter(on_device.anchors.detach().as_subclass(OnApple))
    for name, buffer in list(push.named_buffers()):
        setattr(push, name, buffer.as_subclass(OnApple))
    expected = AnchorPush(strategy, 12, 8).push(on_cpu, emb, labels)
    assert push.push(on_device, emb.as_subclass(OnApple), labels.as_subclass(OnApple)) == expected
    assert_close(on_device.anchors.cpu(), on_cpu.anchors)
    with pytest.raises(AssertionError, match="copy_ made float64"):
        torch.empty(12, 8, dtype=torch.float64).copy_(on_device.anchors)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, e, y: AnchorPush("GRU", 12, 8), "'raw', 'momentum', 'gru'"),
        (lambda c, e, y: AnchorPush("gru", 12, 8, lr=0.1), "max_step"),
        (lambda c, e, y: AnchorPush("raw", 12, 8, spread=0), "spread must"),
        (lambda c, e, y: AnchorPush("momentum", 12, 8, decay=1), "decay must"),
        (lambda c, e, y: AnchorPush("raw", 12, 2), "at least 3"),
        (lambda c, e, y: AnchorPush("raw", 11, 8).push(c, e, y), "this push is for"),
        (lambda c, e, y: AnchorPush("raw", 12, 8).push(c, e[:, :4], y), "emb must"),
        (lambda c, e, y: AnchorPush("raw", 12, 8).push(c, e, y.float()), "integers"),
        (lambda c, e, y: AnchorPush("raw", 12, 8).push(placed(c.anchors.data / 0), e, y), "not finite"),
        (lambda c, e, y: EmbeddingBuffer(0, 8), "capacity"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(*scene())


def test_buffer_matches_a_row_by_row_ring_across_reloads():
    buffer, emb, labels, written = EmbeddingBuffer(5, 2), torch.zeros(5, 2), torch.full((5,), -1), 0
    for size in 2, 0, 4, 13, 5, 1:
        batch = torch.randn(size, 2, requires_grad=True)
        buffer.add(batch, torch.arange(written, written + size))
        for row in batch.detach():
            emb[written % 5], labels[written % 5] = row, written
            written += 1
        assert torch.equal(buffer.emb, emb) and torch.equal(buffer.labels, labels) and not buffer.emb.requires_grad
        state, buffer = buffer.state_dict(), EmbeddingBuffer(5, 2).half()
        buffer.load_state_dict(state)


def test_buffer_compiles_whole_and_stores_nothing_non_finite():
    buffer = EmbeddingBuffer(3, 2)
    add = torch.compile(buffer.add, fullgraph=True, backend="aot_eager")
    add(torch.tensor([[1.0, 2.0], [math.inf, 0.0]]).bfloat16(), torch.tensor([4, 5], dtype=torch.uint8))
    assert buffer.emb.tolist() == [[1, 2], [0, 0], [0, 0]] and buffer.labels.tolist() == [4, -1, -1]
