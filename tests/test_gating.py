import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from geolip.gating import Gated, Signal
from geolip.tethergate import advance_gates


def settle(block, x, **kwargs):
    block(x, **kwargs)
    return advance_gates([block.gate], floor=0.0, k=1.0)


@pytest.mark.parametrize(
    ("shape", "feature_dim", "axis"),
    [((6, 4), None, 1), ((4, 4, 4), None, 2), ((4, 4, 4), 1, 1), ((4, 4, 4, 4), None, 1), ((2, 3, 4, 5), -1, 3)],
)
@pytest.mark.parametrize("signal", ["peak", "rms", "mean"])
def test_matches_the_formula_in_every_layout(shape, feature_dim, axis, signal):
    x, block = torch.randn(shape), Gated(torch.tanh, signal, feature_dim)
    mask = torch.rand(x.sum(axis).shape) < 0.8
    s = {"peak": x.abs().amax(axis), "rms": x.square().mean(axis).sqrt(), "mean": x.mean(axis)}[signal]
    settle(block, x, mask=mask)
    g = (2 * (s - s[mask].mean()) / s[mask].std(correction=0)).clamp(-8, 8).sigmoid()
    assert_close(block(x), x + g.unsqueeze(axis) * x.tanh())


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_a_peak_selects_at_any_scale_even_after_layer_norm(scale):
    x, block = scale * nn.functional.layer_norm(torch.randn(500, 32), (32,)), Gated(nn.Identity(), "peak", g_target=0.3)
    settle(block, x)
    g = (block(x) / x - 1)[:, 0]
    assert g.mean().item() == pytest.approx(0.3, abs=0.03)
    assert g.std() > 0.2


@pytest.mark.parametrize("options", [{}, {"signal": 7.0}])
def test_a_constant_signal_is_the_default_and_is_one_learned_scalar(options):
    x, block = torch.randn(3, 5, 4), Gated(nn.Identity(), g_target=0.25, **options)
    settle(block, x, mask=torch.rand(3, 5) < 0.5)
    assert_close(block(x), 1.25 * x)


@pytest.mark.parametrize("detach", [False, True])
def test_a_module_as_signal_is_saved_and_learns_only_if_allowed(detach):
    x, block = torch.randn(8, 4), Gated(nn.Linear(4, 4), nn.Linear(4, 1), detach_signal=detach)
    settle(block, x)
    block(x).sum().backward()
    assert "signal.source.weight" in block.state_dict()
    assert (block.signal.source.weight.grad is None) == detach
    assert block.gate.theta.grad != 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("signal", ["rms", 1.0])
def test_the_output_keeps_its_dtype_and_the_gradient_does_not_overflow(dtype, signal):
    x, block = (500 + 50 * torch.rand(64, 32)).to(dtype), Gated(nn.Identity(), signal).to(dtype)
    settle(block, x)
    out = block(x)
    out.sum().backward()
    assert out.dtype == dtype
    assert 1e5 < block.gate.theta.grad.abs() < 1e7


@pytest.mark.parametrize("signal", ["peak", 0.0])
def test_autocast_keeps_the_dtype_of_the_input(signal):
    with torch.autocast("cpu"):
        assert Gated(nn.Linear(4, 4), signal)(torch.randn(2, 4)).dtype == torch.float32


def test_arguments_reach_the_branch_and_a_shared_mask_must_be_decided():
    def branch(x, gain, *, shift, mask=None):
        return gain * x + shift + (0 if mask is None else mask[:, None])

    x, mask = torch.randn(2, 3), torch.tensor([True, False])
    assert_close(Gated(branch, pass_mask=False)(x, 2, shift=1, mask=mask), 3 * x + 1)
    assert_close(Gated(branch, pass_mask=True)(x, 2, shift=1, mask=mask), 3 * x + 1 + mask[:, None])
    with pytest.raises(ValueError, match="pass_mask"):
        Gated(branch)(x, 2, shift=1, mask=mask)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("signal", ["peak", 0.0])
def test_compiles_as_one_graph_that_follows_the_steps(checkpointed, signal):
    eager = Gated(nn.Linear(4, 4), signal)
    block = copy.deepcopy(eager)

    def forward(x, mask):
        return checkpoint(block, x, mask=mask, use_reentrant=False) if checkpointed else block(x, mask=mask)

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    for step in range(3):
        x, mask = torch.randn(2, 5, 4), torch.rand(2, 5) < 0.7
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out, expected = compiled(x, mask), eager(x, mask=mask)
        (out + expected).sum().backward()
        assert_close((out, block.gate.theta.grad), (expected, eager.gate.theta.grad))
        advance_gates([block.gate, eager.gate], floor=0.5 / (1 + step), k=0.5)
        assert_close(block.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: Gated(None), "branch"),
        (lambda x: Gated(torch.tanh, "Peak"), "'peak', 'rms', 'mean'"),
        (lambda x: Gated(torch.tanh, float("nan")), "signal"),
        (lambda x: Signal("peak", feature_dim="last"), "feature_dim"),
        (lambda x: Signal("peak", feature_dim=3)(x), "no axis"),
        (lambda x: Signal(lambda x: 1.0)(x), "must be a tensor"),
        (lambda x: Signal(lambda x: x.sum(1))(x), "does not line up"),
        (lambda x: Gated(torch.tanh)(x, mask=torch.ones(3, 2, dtype=torch.bool)), "mask"),
        (lambda x: Gated(nn.Linear(4, 1))(x), "shaped like its input"),
        (lambda x: Gated(nn.GRU(4, 4))(x), "got tuple"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(2, 3, 4))


def test_built_on_meta_and_reset_with_hooks_that_fire():
    with torch.device("meta"):
        block = Gated(nn.Linear(4, 4), "peak")
    called, x = [], torch.randn(3, 4)
    for name, module in block.to_empty(device="cpu").named_modules():
        getattr(module, "reset_parameters", lambda: None)()
        module.register_forward_hook(lambda *_, name=name: called.append(name))
    out = block(x)
    assert sorted(called) == ["", "branch", "gate", "signal"]
    assert_close(out, x + block.branch(x))


def test_a_reset_restarts_the_gate_and_keeps_the_branch():
    block, x = Gated(nn.Linear(4, 4)), torch.randn(3, 4)
    new = block(x)
    settle(block, x)
    assert not torch.equal(block(x), new)
    block.reset_parameters()
    assert torch.equal(block(x), new)
