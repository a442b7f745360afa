import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from geolip.anchors import ANCHOR_INITS, init_anchors, init_anchors_orthogonal, init_anchors_repulsion, repulsion_steps


def smallest_angle(anchors):
    return math.degrees(2 * math.asin(min(torch.pdist(anchors.double()).min() / 2, 1)))


@pytest.mark.parametrize("name", ANCHOR_INITS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (3, 1), (2, 2), (5, 8), (20, 3)])
def test_unit_rows_of_the_right_shape(name, shape):
    anchors = init_anchors(name, *shape)
    assert anchors.shape == shape and anchors.is_contiguous()
    torch.testing.assert_close(anchors.norm(dim=1), torch.ones(shape[0]))


@pytest.mark.parametrize("name", ANCHOR_INITS)
def test_the_seed_decides_and_autocast_does_not(name):
    first, second = init_anchors(name, 20, 8), init_anchors(name, 20, 8)
    torch.manual_seed(0)
    with torch.autocast("cpu"):
        assert torch.equal(init_anchors(name, 20, 8), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("n", [5, 8, 20])
def test_orthogonal_rows(n):
    head = init_anchors_orthogonal(n, 8)[:8]
    torch.testing.assert_close(head @ head.T, torch.eye(min(n, 8)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("n", "d", "degrees"), [(512, 384, 86.3), (256, 16, 65.5), (64, 3, 23.4), (12, 3, 63.4)])
def test_repulsion_reaches_the_known_angles(n, d, degrees, seed):
    torch.manual_seed(seed)
    assert smallest_angle(init_anchors_repulsion(n, d)) >= degrees


@pytest.mark.parametrize(("n", "d"), [(128, 256), (17, 16), (40, 2)])
@pytest.mark.parametrize(("iters", "lr"), [(200, 0.05), (3, 1.0), (0, 0.05)])
def test_repulsion_never_ends_below_its_start(n, d, iters, lr):
    start = smallest_angle(init_anchors_orthogonal(n, d))
    torch.manual_seed(0)
    assert smallest_angle(init_anchors_repulsion(n, d, iters, lr)) >= start - 1e-4


@pytest.mark.parametrize(("n", "d", "lr"), [(40, 2, 1.0), (64, 3, 0.05), (48, 32, 0.05)])
def test_each_step_matches_one_computed_from_scratch(n, d, lr):
    start = F.normalize(torch.randn(n, d))
    kept = start.clone()
    states = list(repulsion_steps(start, 100, lr))
    assert len(states) == 101 and torch.equal(start, kept)
    for i, ((now, reported), (after, _)) in enumerate(pairwise(states)):
        cos = (now @ now.T).fill_diagonal_(-2)
        assert reported == pytest.approx(cos.max().item(), abs=3e-5)
        candidates = F.normalize(now[:, None] - min(5 * lr * (1 - i / 100) ** 2, 0.5) * now, dim=-1)
        nearest_or_tied = cos > cos.amax(1, keepdim=True) - 5e-5
        assert (((candidates - after[:, None]).norm(dim=-1) < 1e-5) & nearest_or_tied).any(1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: init_anchors("Xavier", 4, 3), "'xavier', 'orthogonal', 'repulsion'"),
        (lambda: init_anchors("orthogonal", 4, 0), "d must"),
        (lambda: init_anchors_repulsion(2.5, 3), "n must"),
        (lambda: init_anchors_repulsion(4, 3, iters=-1), "iters must"),
        (lambda: repulsion_steps(torch.eye(3), lr=0), "lr must"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
