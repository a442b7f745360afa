import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from geolip.activations import ACTIVATIONS
from geolip.patchwork import Patchwork, compartment_mean, compartment_of, spread_to_anchors


def looped(patchwork, tri):
    outputs = []
    for c in range(patchwork.n_comp):
        mine = [k for k in range(patchwork.n_anchors) if k % patchwork.n_comp == c]
        hidden = patchwork.activation(tri[..., mine] @ patchwork.weight[mine] + patchwork.bias[c, 0])
        out = hidden @ patchwork.out.weight[c] + patchwork.out.bias[c, 0]
        outputs.append(torch.layer_norm(out, out.shape[-1:], patchwork.norm.weight[c, 0], patchwork.norm.bias[c, 0]))
    return torch.cat(outputs, -1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("n_anchors", "n_comp"), [(12, 4), (13, 4), (4, 4), (5, 1)])
def test_values_and_gradients_match_a_loop(n_anchors, n_comp, activation):
    patchwork = Patchwork(n_anchors, n_comp, 6, activation).double()
    for parameter in patchwork.parameters():
        nn.init.normal_(parameter)
    tri = torch.rand(2, 5, n_anchors, dtype=torch.float64, requires_grad=True)
    ours, expected = patchwork(tri), looped(patchwork, tri)
    assert_close(ours, expected)
    leaves, grad = [tri, *patchwork.parameters()], torch.randn_like(ours)
    assert_close(torch.autograd.grad(ours, leaves, grad), torch.autograd.grad(expected, leaves, grad))


@given(st.integers(1, 9), st.integers(0, 20))
def test_the_map_is_round_robin_in_both_directions(n_comp, extra):
    n_anchors = n_comp + extra
    owner = [k % n_comp for k in range(n_anchors)]
    per_comp, per_anchor = torch.randn(2, 3, n_comp), torch.randn(2, 3, n_anchors)
    assert compartment_of(n_anchors, n_comp).tolist() == owner
    assert torch.equal(spread_to_anchors(per_comp, n_anchors), per_comp[..., owner])
    means = torch.stack([per_anchor[..., c::n_comp].mean(-1) for c in range(n_comp)], -1)
    assert_close(compartment_mean(per_anchor, n_comp), means)


def test_size_and_start_are_those_of_separate_linear_layers():
    patchwork, sizes = Patchwork(5, 3, 200), [2, 2, 1]
    mlps = nn.ModuleList(nn.Sequential(nn.Linear(n, 400), nn.Linear(400, 200), nn.LayerNorm(200)) for n in sizes)
    assert sum(p.numel() for p in patchwork.parameters()) == sum(p.numel() for p in mlps.parameters())
    for c, mlp in enumerate(mlps):
        assert_close(patchwork.weight[c::3].std(), mlp[0].weight.std(), atol=0, rtol=0.15)
        assert_close(patchwork.bias[c].std(), mlp[0].bias.std(), atol=0, rtol=0.15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Patchwork(4, 8), "at least n_comp=8"),
        (lambda: Patchwork(8, 0), "n_comp"),
        (lambda: Patchwork(8.0), "n_anchors"),
        (lambda: Patchwork(8, d_comp=1), "d_comp"),
        (lambda: Patchwork(8, activation="ReLU"), "squared_relu"),
        (lambda: Patchwork(8)(torch.rand(2, 16)), r"\(\.\.\., 8\)"),
        (lambda: compartment_of(3, -1), "n_comp"),
        (lambda: compartment_mean(torch.rand(3), 4), "at least n_comp=4"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
