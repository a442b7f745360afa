import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from geolip.magnitude import MagnitudeFlow
from geolip.patchwork import Patchwork
from geolip.tethergate import TetherGate


def inputs(n_anchors, rows=5):
    return F.normalize(torch.randn(rows, 6)), 2 * torch.rand(rows, n_anchors), 1 + torch.rand(rows, 1)


@pytest.mark.parametrize(("n_anchors", "n_comp"), [(12, 4), (11, 3), (2, 1)])
def test_values_and_gradients_match_a_loop(n_anchors, n_comp):
    flow = MagnitudeFlow(6, n_anchors, hidden_dim=5, n_layers=3, mag_min=0.5, mag_max=2.0, n_comp=n_comp)
    flow.bias.normal_()
    emb, tri, length = (x.requires_grad_() for x in inputs(n_anchors))
    state = flow.join(torch.cat([flow.from_emb(emb), flow.from_tri(tri), length], 1))
    for k in range(3):
        state = flow.layers[k](state)
    scales = []
    for c, patch in enumerate(state.split(16, 1)):
        hidden = F.gelu(patch @ flow.head_in.weight[c] + flow.head_in.bias[c])
        scales.append(0.5 + 1.5 * (hidden @ flow.head_out.weight[c] + flow.head_out.bias[c] + flow.bias[c]).sigmoid())
    expected = torch.cat([scales[k % n_comp] for k in range(n_anchors)], 1), torch.cat(scales, 1)
    ours = flow(emb, tri, length)
    assert_close(ours, expected)
    leaves, grad = [emb, tri, length, *flow.parameters()], torch.randn(5, n_anchors)
    assert_close(torch.autograd.grad(ours[0], leaves, grad), torch.autograd.grad(expected[0], leaves, grad))


@pytest.mark.parametrize("anchor", range(10))
def test_a_moving_anchor_changes_only_the_compartment_that_reads_it(anchor):
    flow, patchwork, (emb, tri, length) = MagnitudeFlow(6, 10, n_comp=4), Patchwork(10, 4, 8), inputs(10)
    before = patchwork(tri * flow(emb, tri, length)[0])
    momentum = torch.zeros(10, 6)
    momentum[anchor] = 1
    flow.update_bias(momentum)
    changed = patchwork(tri * flow(emb, tri, length)[0]) != before
    assert changed.view(5, 4, 8).any(-1).any(0).tolist() == [c == anchor % 4 for c in range(4)]


def test_the_bias_is_replaced_by_the_mean_length_unless_that_is_not_finite():
    flow, momentum = MagnitudeFlow(6, 10, n_comp=4).bfloat16(), torch.randn(10, 6, requires_grad=True)
    means = torch.stack([momentum[c::4].norm(dim=1).mean() for c in range(4)])
    flow.update_bias(momentum)
    assert_close(flow.bias, means)
    assert not flow.bias.requires_grad
    broken = 2 * momentum.detach()
    broken[4, 0], broken[9, 3] = torch.nan, torch.inf
    flow.update_bias(broken)
    assert_close(flow.bias, means * torch.tensor([1, 1, 2, 2]))


def test_a_reload_keeps_the_bias():
    flow, fresh, batch = MagnitudeFlow(6, 8), MagnitudeFlow(6, 8), inputs(8)
    flow.update_bias(torch.randn(8, 6))
    fresh.load_state_dict(flow.state_dict())
    assert torch.equal(fresh(*batch)[0], flow(*batch)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("length", [0.0, 1e3, 1e6])
def test_scales_stay_within_bounds_at_any_length(dtype, length):
    emb, tri, _ = inputs(8)
    scale = MagnitudeFlow(6, 8).to(dtype)(emb, tri, torch.full((5, 1), length))[1]
    assert scale.dtype == torch.float32
    assert ((scale >= 0.1) & (scale <= 5)).all()


def test_diagnostics_report_each_layer():
    flow = MagnitudeFlow(6, 8)
    flow.layers[1].gate.logit.data.zero_()
    flow.layers[1].anchors.data.neg_()
    cold, moved = flow.diagnostics()
    assert cold == pytest.approx({"gate": 0.047426, "drift": 0}, abs=1e-5)
    assert moved == pytest.approx({"gate": 0.5, "drift": torch.pi}, abs=1e-5)


def test_each_relay_gets_a_gate_of_its_own():
    flow = MagnitudeFlow(6, 8, n_layers=3, gate=TetherGate)
    gates = [module for module in flow.modules() if isinstance(module, TetherGate)]
    assert len(gates) == 3
    gates[1].floor.fill_(0.5)
    gates[1].theta.data.fill_(100)
    flow(*inputs(8))
    assert [layer["gate"] for layer in flow.diagnostics()] == pytest.approx([0.0474, 0.0237, 0.0474], abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MagnitudeFlow(0, 8), "dim"),
        (lambda: MagnitudeFlow(6, 7), "n_anchors"),
        (lambda: MagnitudeFlow(6, 8, hidden_dim=0), "hidden_dim"),
        (lambda: MagnitudeFlow(6, 8, n_layers=0), "n_layers"),
        (lambda: MagnitudeFlow(6, 8, mag_min=-1), "mag_min"),
        (lambda: MagnitudeFlow(6, 8, mag_min=5), "mag_max"),
        (lambda: MagnitudeFlow(6, 8)(*inputs(9)), "tri"),
        (lambda: MagnitudeFlow(6, 8)(*inputs(8)[:2], torch.ones(5)), "raw_magnitude"),
        (lambda: MagnitudeFlow(6, 8)(*inputs(8)[:2], torch.ones(4, 1)), "same number of rows"),
        (lambda: MagnitudeFlow(6, 8).update_bias(torch.ones(8)), "momentum"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
