import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from geolip.sphere import GeometricAutograd, angle, cosines, normalize, slerp, tangent

seeds, dims = st.integers(0, 2**31), st.integers(2, 64)
EDGE_ANGLES = [0, 1e-8, 1e-6, 1e-4, 1e-2, math.pi - 1e-2, math.pi - 1e-4, math.pi - 1e-6, math.pi]


def frame(seed, dim):
    """Two batches of float64 unit rows at right angles, made without the code under test."""
    noise = torch.randn(6, dim, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.qr(noise).Q.unbind(-1)


def turned(a, side, radians):
    return math.cos(radians) * a + math.sin(radians) * side


@given(seeds, dims, st.floats(-8, 8))
def test_normalize_recovers_the_direction_at_any_scale(seed, dim, exponent):
    a, _ = frame(seed, dim)
    assert_close(normalize((a * 10**exponent).float()), a.float())


def test_a_zero_row_stays_zero_with_a_bounded_gradient():
    x = torch.zeros(2, 5, requires_grad=True)
    out = normalize(x)
    out.sum().backward()
    assert not out.any()
    assert x.grad.abs().max() <= 1


@given(seeds, dims, st.floats(-5, 5), st.floats(-5, 5))
def test_tangent_removes_exactly_the_radial_part(seed, dim, radial, sideways):
    a, side = frame(seed, dim)
    assert_close(tangent(radial * a + sideways * side, a), sideways * side)


@given(seeds, dims, st.floats(0, math.pi) | st.sampled_from(EDGE_ANGLES))
def test_angle_and_cosines_match_the_construction(seed, dim, radians):
    a, side = frame(seed, dim)
    a, b = a.float(), turned(a, side, radians).float()
    assert_close(angle(a, b), torch.full((6,), float(radians)), atol=1e-6, rtol=0)
    assert_close(cosines(a, b).diagonal(), torch.full((6,), math.cos(radians)))


@given(seeds, dims, st.floats(0, 3.1) | st.sampled_from(EDGE_ANGLES[:5]), st.floats(0, 1), st.floats(0.1, 10))
def test_slerp_turns_at_constant_speed_whatever_the_length_of_its_end(seed, dim, radians, t, length):
    a, side = frame(seed, dim)
    b, expected = length * turned(a, side, radians), turned(a, side, t * radians)
    assert_close(slerp(a, b, t), expected, atol=1e-9, rtol=0)
    assert_close(slerp(a.float(), b.float(), t), expected.float(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("radians", EDGE_ANGLES)
@pytest.mark.parametrize("dim", [2, 3, 16])
def test_slerp_stays_on_the_sphere_at_the_edges(radians, dim):
    a, side = frame(0, dim)
    a, b = a.float().requires_grad_(), turned(a, side, radians).float().requires_grad_()
    t = torch.linspace(0, 1, 5)[:, None, None]
    out = slerp(a, b, t)
    assert_close(out.norm(dim=-1), torch.ones(5, 6))
    assert_close(angle(a, out), (t[..., 0] * radians).expand(5, 6), atol=2e-5, rtol=0)
    assert_close(out[-1], b, atol=2e-5, rtol=0)
    out.backward(torch.randn_like(out))
    assert a.grad.isfinite().all() and b.grad.isfinite().all()


@pytest.mark.parametrize("a", [torch.eye(4), torch.full((1, 4), 0.5), frame(1, 4)[0].float()])
@pytest.mark.parametrize("length", [1, 3])
def test_slerp_between_opposite_points_has_a_modest_gradient(a, length):
    a, b = a.clone().requires_grad_(), (-length * a).requires_grad_()
    middle = slerp(a, b, 0.5)
    assert_close(angle(a, middle), torch.full((len(a),), math.pi / 2))
    middle.sum().backward()
    assert max(a.grad.abs().max(), b.grad.abs().max()) < 10


@given(seeds, dims, st.floats(0, 1))
def test_slerp_at_zero_angle_has_the_limiting_gradient(seed, dim, t):
    point, side = (x.float() for x in frame(seed, dim))
    a, b = point.clone().requires_grad_(), point.clone().requires_grad_()
    slerp(a, b, t).backward(side + 2 * point)
    assert_close(b.grad, t * side)
    assert_close(a.grad, (1 - t) * side)


@pytest.mark.parametrize("function", [lambda a, b: normalize(a * b), tangent, angle, lambda a, b: slerp(a, b, 0.3)])
def test_gradients_match_finite_differences(function):
    a, side = frame(2, 3)
    inputs = a[:2].clone().requires_grad_(), turned(a, side, 1.0)[:2].requires_grad_()
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_results_are_float32_or_better_even_under_autocast(dtype):
    a, b = (x.to(dtype) for x in frame(3, 16))

    def everything(a, b):
        return [normalize(a), cosines(a, b), tangent(b, a), angle(a, b), slerp(a, b, 0.4), slerp(a, a, 0.4)]

    with torch.autocast("cpu"):
        results = everything(a, b)
    wide = torch.promote_types(dtype, torch.float32)
    assert_close(results, [x.to(wide) for x in everything(a.double(), b.double())])
    assert_close(slerp(a, -a, 0.5).norm(dim=-1), torch.ones(6, dtype=wide), atol=1e-4, rtol=0)


@given(seeds, st.integers(3, 32), st.floats(0, 1), st.floats(0, 1), st.sampled_from([-1, 1]))
def test_geometric_autograd_damps_only_the_approach_to_the_anchor(seed, dim, tang, sep, sign):
    emb, toward = (x[:1] for x in frame(seed, dim))
    anchors = torch.cat([turned(emb, toward, 0.5), -emb])
    leaf = emb.clone().requires_grad_()
    out = GeometricAutograd.apply(leaf, anchors, tang, sep)
    assert torch.equal(out, emb)
    out.backward(emb + sign * toward)
    assert_close(leaf.grad, (1 - tang) * emb + (toward if sign > 0 else -(1 - sep) * toward))
