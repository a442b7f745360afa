"""What every public layer promises, as torch's own do. Then the further promises of the layers that work row by row."""

import copy
import inspect
import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import geolip
from geolip.layer import Layer
from geolip.magnitude import MagnitudeFlow
from geolip.patchwork import Patchwork
from geolip.relay import ConstellationRelay, RelayLayer
from geolip.tethergate import TetherGate

tether = partial(TetherGate, standardize=True, calibrate=True)


def on(*shapes):
    """A function that calls a layer on `n` random rows."""
    return lambda layer, n: layer(*(torch.randn(n, *shape) for shape in shapes))


def flow(layer, n):
    return layer(torch.randn(n, 8), geolip.Constellation(6, 8, anchor_init="xavier"))


def push(layer, n):
    return layer.push(geolip.Constellation(6, 8, anchor_init="xavier"), torch.randn(n, 8), torch.arange(n) % 2)


def remember(layer, n):
    return layer.add(torch.randn(n, 8), torch.arange(n))


SMALL = {"n_anchors": 6, "n_comp": 2, "d_comp": 8}
EXAMPLES = {  # a public class and maybe a variant: how to make one, and how to use it
    "SquaredReLU": (lambda cls: cls(), on([4])),
    "StarReLU": (lambda cls: cls(), on([4])),
    "Constellation": (lambda cls: cls(10, 8), on([8])),
    "Patchwork": (lambda cls: cls(10, 4, 8, "star_relu"), on([10])),
    "RelayLayer": (lambda cls: cls(32, gate_init=-2), on([32])),
    "RelayLayer tethered": (lambda cls: cls(32, gate=tether), on([32])),
    "ConstellationRelay": (lambda cls: cls(12, **SMALL), on([12])),
    "ConstellationRelay tethered": (lambda cls: cls(12, **SMALL, gate=tether), on([12])),
    "MagnitudeFlow": (lambda cls: cls(6, 7, n_comp=2), on([6], [7], [1])),
    "FlowAttention": (lambda cls: cls(8, 6), flow),
    "AnchorPush": (lambda cls: cls("momentum", 6, 8), push),
    "AnchorPush gru": (lambda cls: cls("gru", 6, 8), push),
    "EmbeddingBuffer": (lambda cls: cls(5, 8), remember),
    "TetherGate": (lambda cls: cls(theta_init=0.3, standardize=True), on([4])),
    "Gated": (lambda cls: cls(nn.Linear(8, 8), "peak"), on([8])),
    "InternalConstellationCore": (lambda cls: cls(3, 8, **SMALL, flow_steps=2), on([8])),
    "InternalConstellationCore shortcut": (lambda cls: cls(3, 8, **SMALL, shortcut=True, gate=tether), on([8])),
    "ConvEncoder": (lambda cls: cls(8, 1, (4, 4)), on([1, 8, 8])),
    "QuickEncoder": (lambda cls: cls(1, (4, 4)), on([1, 8, 8])),
    "GeoLIPImageEncoder": (lambda cls: cls(3, 8, **SMALL, channels=(4, 4)), on([3, 8, 8])),
    "AnchorHead": (lambda cls: cls(3, 8, 6), on([8])),
}
each_example = pytest.mark.parametrize("name", EXAMPLES)


def build(name):
    return EXAMPLES[name][0](getattr(geolip, name.split()[0]))


def use(name, layer, n=4):
    return EXAMPLES[name][1](layer, n)


def tensors(layer):
    return {key: value.detach() for key, value in [*layer.named_parameters(), *layer.named_buffers()]}


def test_every_public_layer_has_an_example():
    public = {name: getattr(geolip, name) for name in geolip.__all__}
    layers = {name for name, value in public.items() if inspect.isclass(value) and issubclass(value, nn.Module)}
    assert layers == {name.split()[0] for name in EXAMPLES}


@each_example
@pytest.mark.parametrize(("training", "n"), [(True, 4), (False, 1), (False, 600)])
def test_hooks_fire_on_every_submodule(name, training, n):
    layer, fired = build(name).train(training), set()
    modules = {key: module for key, module in layer.named_modules() if type(module).forward is not nn.Module.forward}
    for key, module in modules.items():
        module.register_forward_hook(lambda *_, key=key: fired.add(key))
    with torch.set_grad_enabled(training):
        use(name, layer, n)
    assert fired == set(modules)


@each_example
@pytest.mark.parametrize("order", ["parents first", "children first", "outermost only"])
@pytest.mark.parametrize("origin", ["used", "meta"])
def test_resetting_gives_a_new_layer(name, order, origin):
    new, other = tensors(build(name)), tensors(build(name))
    with torch.device("meta" if origin == "meta" else "cpu"):
        layer = build(name)
    if origin == "meta":
        assert all(tensor.is_meta for tensor in tensors(layer).values())
        layer.to_empty(device="cpu")
    else:
        use(name, layer)
    for tensor in tensors(layer).values():
        tensor.fill_(77)

    modules = list(layer.modules())
    if order == "outermost only" and hasattr(layer, "reset_parameters"):
        modules = [layer, *(part for key, part in layer.named_modules() if key == "branch")]  # a user's is left alone
    for module in reversed(modules) if order == "children first" else modules:
        getattr(module, "reset_parameters", lambda: None)()

    reset = tensors(layer)
    drawn = [key for key in new if not new[key].equal(other[key])]
    assert_close(
        {key: value for key, value in reset.items() if key not in drawn},
        {key: value for key, value in new.items() if key not in drawn},
    )
    for key in drawn:
        assert reset[key].abs().max() < 77, key
        assert new[key].numel() < 32 or 0.6 < reset[key].std() / new[key].std() < 1.6, key
    for a, b in itertools.combinations(drawn, 2):  # as a relay's anchors start at home
        assert reset[a].equal(reset[b]) == new[a].equal(new[b]), (a, b)
    use(name, layer)
    assert all(tensor.isfinite().all() for tensor in layer.state_dict().values())


class NoFloat64(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        assert getattr(out, "dtype", None) != torch.float64, f"{func.__name__} made float64, which Apple GPUs lack"
        return out


@pytest.mark.parametrize("name", [name for name in EXAMPLES if "Push" not in name])  # see test_push.py
def test_no_float64_is_made(name):
    with NoFloat64():
        use(name, build(name))


class Kept(Layer):
    keep_fp32, keep_dtype = ("wide",), ("exact",)

    def __init__(self):
        super().__init__()
        self.wide, self.ordinary = nn.Parameter(torch.tensor(0.1)), nn.Parameter(torch.tensor(0.1))
        self.register_buffer("exact", torch.tensor(0.1, dtype=torch.float64))
        self.moves = 0

    def after_move(self):
        self.moves += 1


def test_torchs_private_apply_is_as_layer_expects():
    """If this fails, torch has changed `nn.Module._apply`, and `Layer._apply` must follow it."""
    assert list(inspect.signature(nn.Module._apply).parameters) == ["self", "fn", "recurse"]
    for cast in (nn.Module.half, nn.Module.bfloat16, lambda module: module.to("cpu", torch.float16)):
        layer = Kept()
        layer.wide.grad = torch.tensor(0.1)
        cast(nn.Sequential(layer))
        assert layer.ordinary.element_size() == 2
        assert layer.wide.equal(torch.tensor(0.1)) and layer.wide.grad.equal(layer.wide), "casts now bypass _apply"
        assert layer.exact.item() == 0.1


def test_kept_tensors_still_widen_and_change_device():
    layer = Kept().double()
    assert layer.wide.dtype == torch.float64
    assert layer.moves == 1
    assert layer.float().wide.dtype == torch.float32 and layer.exact.item() == 0.1
    layer.to("meta", torch.float16)
    assert [(t.is_meta, t.element_size()) for t in (layer.ordinary, layer.wide, layer.exact)] == [
        (True, 2),
        (True, 4),
        (True, 8),
    ]


def test_only_layer_overrides_the_private_apply():
    files = Path(geolip.__file__).parent.rglob("*.py")
    assert [path.name for path in files if "def _apply(" in path.read_text()] == ["layer.py"]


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
