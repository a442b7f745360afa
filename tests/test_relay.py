import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from geolip.layer import undecayed_parameters
from geolip.relay import ConstellationRelay, RelayLayer
from geolip.tethergate import TetherGate, tethergate_step

RELAYS = [RelayLayer, partial(ConstellationRelay, n_anchors=6, n_comp=4, d_comp=8)]
TETHERS = [TetherGate, partial(TetherGate, standardize=True, calibrate=True)]


def scrambled(layer):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return layer


def textbook_slerp(a, b, t):
    theta = (a * b).sum(-1, keepdim=True).acos()
    return (((1 - t) * theta).sin() * a + (t * theta).sin() * b) / theta.sin()


def looped(layer, x, path=textbook_slerp):
    """The equations one patch and one phase at a time. A gate module is taken to be `nn.Sigmoid`."""
    updates = []
    for k, patch in enumerate(layer.norm(x).split(layer.patch_dim, -1)):
        point, anchors = F.normalize(patch, dim=-1), F.normalize(layer.anchors[k], dim=-1)
        phases = [path(layer.home[k], anchors, i / layer.n_phases) for i in range(layer.n_phases)]
        tri = torch.cat([1 - point @ F.normalize(phase, dim=-1).T for phase in phases], -1)
        mlp = F.gelu(tri @ layer.read.weight[k] + layer.read.bias[k, 0]) @ layer.out.weight[k] + layer.out.bias[k, 0]
        mlp = F.layer_norm(mlp, mlp.shape[-1:], layer.out_norm.weight[k, 0], layer.out_norm.bias[k, 0])
        if hasattr(layer.gate, "logit"):
            g = layer.gate.logit[k].sigmoid()
        else:
            g = layer.gate.scale[k] * ((point @ anchors.T).amax(-1, True) * layer.patch_dim**0.5 / 2).sigmoid()
        updates.append(g * mlp + (1 - g) * patch)
    return x + torch.cat(updates, -1)


def assert_same_function(ours, expected, leaves):
    assert_close(ours, expected, atol=1e-5, rtol=1e-5)  # homes were rounded to float32 when they were made
    grad = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(out, leaves, grad) for out in (ours, expected)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("gate", [None, nn.Sigmoid])
@pytest.mark.parametrize("n_phases", [1, 3, 4])
@pytest.mark.parametrize("lead", [(), (3,), (2, 40)])
def test_relay_matches_a_loop(n_phases, lead, gate):
    layer = scrambled(RelayLayer(24, 8, 5, n_phases, 7, gate=gate).double())
    x = torch.randn(*lead, 24, dtype=torch.float64, requires_grad=True)
    assert_same_function(layer(x), looped(layer, x), [x, *layer.parameters()])
    with torch.no_grad():
        assert_close(layer(x), looped(layer, x), atol=1e-5, rtol=1e-5)


def test_anchors_at_home_get_the_true_gradient():
    layer, x = RelayLayer(32, gate_init=0.0), torch.randn(9, 32)
    assert_same_function(layer(x), looped(layer, x, path=torch.lerp), [layer.anchors])  # the chord is the arc's limit
    layer(x).square().sum().backward()
    assert layer.anchors.grad.norm(dim=-1).min() > 1e-4


@pytest.mark.parametrize("lead", [(5,), (2, 3), (4, 300)])
def test_constellation_relay_matches_its_equation(lead):
    layer = scrambled(RELAYS[1](12).double())
    x = torch.randn(*lead, 12, dtype=torch.float64, requires_grad=True)
    tri = 1 - F.normalize(layer.norm(x), dim=-1) @ F.normalize(layer.constellation.anchors, dim=-1).T
    expected = x + layer.gate.logit.sigmoid() * (layer.patchwork(tri) @ layer.out.weight.T + layer.out.bias)
    assert_same_function(layer(x), expected, [x, *layer.parameters()])


def test_anchor_dropout_is_off_unless_asked_for():
    x, plain, dropping = torch.randn(4, 12), RELAYS[1](12), RELAYS[1](12, anchor_drop=0.5)
    assert torch.equal(plain(x), plain(x))
    assert not torch.equal(dropping(x), dropping(x))


def test_drift_is_the_angle_from_home():
    layer = RelayLayer(4, patch_dim=2, n_anchors=3)
    layer.anchors.data = 5 * layer.home @ torch.matrix_exp(torch.tensor([[0, 0.7], [-0.7, 0]]))
    assert_close(layer.drift(), torch.full((2, 3), 0.7))


@pytest.mark.parametrize("factor", [1, -1])
def test_constant_input_and_anchors_at_home_or_opposite_are_harmless(factor):
    layer, x = RelayLayer(32), torch.ones(3, 32, requires_grad=True)
    layer.anchors.data *= factor
    layer(x).square().sum().backward()
    assert all(leaf.grad.abs().max() < 1e4 for leaf in [x, *layer.parameters()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_geometry_is_not_rounded_to_16_bits(dtype):
    layer = RelayLayer(32).to(dtype)
    reference = copy.deepcopy(layer).float()
    assert layer.anchors.dtype == layer.home.dtype == layer.gate.logit.dtype == torch.float32
    seen, x = [], torch.randn(5, 32)
    for relay in (layer, reference):
        relay.norm = nn.Identity()  # which may run in 16 bits
        relay.norm.weight = torch.ones(())
        relay.read.register_forward_pre_hook(lambda _, distances: seen.append(distances[0]))
    reference(x), layer(x)
    with torch.autocast("cpu", dtype):
        reference(x)
    assert_close(seen[1:], seen[:1] * 2)


def test_an_ensemble_runs_under_vmap():
    layers, x = [RelayLayer(32) for _ in range(2)], torch.randn(3, 32)
    with torch.no_grad():
        expected = torch.stack([layer(x) for layer in layers])
        run = torch.vmap(lambda state: torch.func.functional_call(layers[0], state, x))
        assert_close(run(torch.func.stack_module_state(layers)), expected)


@pytest.mark.parametrize("relay", RELAYS)
def test_only_anchors_and_thresholds_escape_weight_decay(relay):
    layer = relay(32, gate=TetherGate)
    exempt = set(undecayed_parameters(layer))
    assert {name.split(".")[-1] for name, p in layer.named_parameters() if p in exempt} == {"anchors", "theta"}


@pytest.mark.parametrize("relay", RELAYS)
@pytest.mark.parametrize("gate", TETHERS)
@pytest.mark.parametrize(("options", "logit"), [({}, -3.0), ({"gate_init": -1.0}, -1.0)])
def test_a_tethered_relay_starts_as_the_cold_one(relay, gate, options, logit):
    x, outputs = torch.randn(8, 32), []
    for choice in (None, gate):
        torch.manual_seed(1)
        layer = relay(32, gate=choice, **options)
        outputs.append(layer(x))
        assert layer.gate.mean() == pytest.approx(torch.tensor(logit).sigmoid().item())
    assert_close(*outputs)


@torch.no_grad()
def test_a_deep_tethered_stack_keeps_its_input_and_a_fully_open_one_does_not():
    stack, x = nn.Sequential(*(RelayLayer(128, gate=TetherGate) for _ in range(16))), torch.randn(32, 128)
    assert F.cosine_similarity(stack(x), x).mean() > 0.99
    assert 15 < stack(x).norm() / x.norm() < 17
    for layer in stack:
        layer.gate.scale.fill_(1)
    assert F.cosine_similarity(stack(x), x).mean() < 0.35


@pytest.mark.parametrize("relay", RELAYS)
@pytest.mark.parametrize("gate", TETHERS)
def test_a_tethered_relay_learns_and_its_gate_stays_selective(relay, gate):
    layer, x = relay(16, gate=gate), torch.randn(64, 16)
    target, tether, openings, losses = layer(x).detach() + 1, layer.gate.opening, [], []
    tether.register_forward_hook(lambda *args: openings.append(args[-1]))
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
    for step in range(40):
        optimizer.zero_grad()
        losses.append(F.mse_loss(layer(x), target))
        losses[-1].backward()
        optimizer.step()
        tethergate_step([tether], step, lr=0.02, ramp_start=5, tau=5.0)
    assert losses[-1] < losses[0] / 3
    assert tether.theta.grad != 0
    assert 0.2 < openings[-1].mean() < 0.9 and openings[-1].std() > 0.05


def test_padding_and_bad_batches_stay_out_of_the_gate():
    padded, x = RELAYS[1](12, gate=TetherGate), torch.randn(2, 6, 12)
    padded.gate.opening.floor.zero_()
    bare, mask = copy.deepcopy(padded), torch.rand(2, 6) < 0.5
    assert_close(padded(x, mask)[mask], bare(x[mask]))
    padded(torch.full_like(x, torch.nan), torch.zeros_like(mask))
    assert_close(padded.state_dict(), bare.state_dict())


@pytest.mark.parametrize("relay", RELAYS)
def test_activation_checkpointing_changes_nothing(relay):
    layer, x = relay(32, gate=TetherGate), torch.randn(4, 32)
    assert_same_function(checkpoint(layer, x, use_reentrant=False), layer(x), list(layer.parameters()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RelayLayer(40), "multiple of patch_dim=16"),
        (lambda: RelayLayer(0), "input_dim"),
        (lambda: RelayLayer(16, patch_dim=1), "patch_dim"),
        (lambda: RelayLayer(16, n_anchors=0), "n_anchors"),
        (lambda: RelayLayer(16, n_phases=0), "n_phases"),
        (lambda: RelayLayer(16, pw_hidden=0), "pw_hidden"),
        (lambda: RelayLayer(16, gate_init=float("nan")), "gate_init"),
        (lambda: RelayLayer(16, gate=TetherGate()), "gate must make a module"),
        (lambda: RelayLayer(16, gate="tether"), "gate must make a module"),
        (lambda: RelayLayer(16)(torch.randn(2, 32)), r"\(\.\.\., 16\)"),
        (lambda: RelayLayer(16)(torch.ones(2, 16, dtype=torch.long)), "floating point"),
        (lambda: ConstellationRelay(8, n_anchors=4), "at least n_comp=8"),
        (lambda: RELAYS[1](8)(torch.randn(2, 8), torch.ones(2, dtype=torch.bool)), "without gate="),
        (lambda: RELAYS[1](8, gate=TetherGate)(torch.randn(2, 8), torch.ones(2)), "mask must be bool"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
