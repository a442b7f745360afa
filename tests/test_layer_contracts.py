"""What the patchwork, the relays and MagnitudeFlow all promise: dtypes, shapes, saving, compiling and export."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close

from geolip.magnitude import MagnitudeFlow
from geolip.patchwork import Patchwork
from geolip.relay import ConstellationRelay, RelayLayer
from geolip.tethergate import TetherGate

tether = partial(TetherGate, standardize=True, calibrate=True)
LAYERS = {  # how to make each, and the widths of its inputs
    "patchwork": (partial(Patchwork, 10, 4, 8), [10]),
    "relay": (partial(RelayLayer, 32), [32]),
    "token-relay": (partial(ConstellationRelay, 12, 6, 4, 8), [12]),
    "magnitude": (partial(MagnitudeFlow, 6, 7, n_layers=1, n_comp=2), [6, 7, 1]),
    "tethered-relay": (partial(RelayLayer, 32, gate=tether), [32]),
    "tethered-token-relay": (partial(ConstellationRelay, 12, 6, 4, 8, gate=tether), [12]),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
each_layer_slowly = pytest.mark.parametrize(
    "name", [name if name == "magnitude" else pytest.param(name, marks=pytest.mark.slow) for name in LAYERS]
)


def make(name):
    """The layer a little way from its start, with any TetherGate awake."""
    layer = LAYERS[name][0]()
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    for module in layer.modules():
        if isinstance(module, TetherGate):
            module.floor.fill_(0.1)
            module.spread.fill_(1)
    return layer


def rows(name, *lead):
    return tuple(torch.randn(*lead, width) for width in LAYERS[name][1])


def first(output):
    return output[0] if isinstance(output, tuple) else output


@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("how", ["cast", "cast, float32 input", "autocast"])
def test_other_precisions_agree_with_float32(name, dtype, how):
    layer, inputs = make(name), rows(name, 9)
    expected = first(layer(*inputs))
    if how != "autocast":
        layer.to(dtype)
    if how == "cast":
        inputs = [x.to(dtype) for x in inputs]
    with torch.autocast("cpu", dtype, enabled=how == "autocast" and dtype != torch.float64):
        out = first(layer(*inputs))
        with torch.no_grad():
            inferred = first(layer(*inputs))
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-5)
    assert_close([out.float(), inferred.float()], [expected, expected], atol=tolerance, rtol=tolerance)
    if "relay" in name:
        assert out.dtype == inputs[0].dtype
    out.backward(torch.randn_like(out))
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())


@each_layer
def test_rows_are_independent_under_any_leading_shape(name):
    layer, inputs = make(name), [x.transpose(0, 1) for x in rows(name, 3, 2)]
    out = first(layer(*inputs))
    for index in [1, (1, 2), (0, slice(1)), (0, slice(0)), None]:
        assert_close(first(layer(*(x[index] for x in inputs))), out[index])


@each_layer
def test_a_copy_or_a_saved_state_gives_the_same_output(name):
    layer, inputs = make(name).eval(), rows(name, 4)
    fresh = LAYERS[name][0]().eval()
    with torch.no_grad():
        expected = layer(*inputs)
        fresh.load_state_dict(load(save(layer.state_dict())))
        assert_close([fresh(*inputs), copy.deepcopy(layer)(*inputs)], [expected, expected], atol=0, rtol=0)


@each_layer
def test_a_non_finite_batch_leaves_no_trace(name):
    layer = make(name)
    layer(*(x * torch.nan for x in rows(name, 4)))
    assert all(tensor.isfinite().all() for tensor in layer.state_dict().values())


@each_layer
def test_nothing_reads_a_value_or_assumes_the_cpu(name):
    assert first(make(name).to("meta")(*(x.to("meta") for x in rows(name, 4)))).is_meta


@each_layer_slowly
def test_fullgraph_compile(name):
    torch.compiler.reset()
    layer, inputs = make(name), rows(name, 5)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    results = []
    for run in (compiled, layer):
        out = first(run(*inputs))
        results.append([out, *torch.autograd.grad(out.sin().sum(), list(layer.parameters()))])
    assert_close(*results, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(compiled(*inputs), layer(*inputs))


def exported(name, layer):
    inputs, batch = rows(name, 3), torch.export.Dim("batch")
    with torch.no_grad():
        layer(*inputs)
        return torch.export.export(layer, inputs, dynamic_shapes=[{0: batch}] * len(inputs))


@each_layer_slowly
def test_export_with_a_dynamic_batch(name):
    layer = make(name).eval()
    program = exported(name, layer).module()
    for inputs in (rows(name, 1), rows(name, 1100)):
        assert_close(program(*inputs), layer(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@each_layer
@pytest.mark.parametrize("trained", [False, True])
def test_onnx_with_a_dynamic_batch(name, trained):
    layer = (make(name) if trained else LAYERS[name][0]()).eval()
    program = torch.onnx.export(exported(name, layer), dynamo=True, verbose=False)
    for inputs in (rows(name, 1), rows(name, 70)):
        assert_close(program(*inputs)[0], first(layer(*inputs)), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_layer
def test_cuda_agrees_with_the_cpu(name):
    layer, inputs = make(name), rows(name, 9)
    expected = first(layer(*inputs))
    assert_close(first(layer.cuda()(*(x.cuda() for x in inputs))).cpu(), expected, atol=1e-4, rtol=1e-4)
