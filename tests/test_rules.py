import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from geolip import rules
from geolip.rules import Linear, linear
from geolip.sphere import cosines


@pytest.fixture
def convolutions(monkeypatch):
    """Turn the convolution route on, whatever the processor, and count how often it is taken."""
    calls, conv2d = [], F.conv2d
    monkeypatch.setattr(rules, "_CONV_IS_FAST", True)
    monkeypatch.setattr(F, "conv2d", lambda *args, **options: calls.append(1) or conv2d(*args, **options))
    return calls


def operands(*lead):
    return [(torch.randn(*shape) / 8).requires_grad_() for shape in [(*lead, 192), (160, 192), (160,)]]


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, ::2].flatten(0, 1)])
def test_a_large_product_has_the_values_and_two_derivatives_of_a_plain_one(convolutions, layout):
    leaves, results = operands(3, 201), []
    for product in (linear, F.linear):
        out = product(layout(leaves[0]), *leaves[1:])
        first = torch.autograd.grad(out.sin().sum() / 100, leaves, create_graph=True)
        results.append([out, *first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)])
    assert len(convolutions) == 1
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert results[0][0].is_contiguous()


def test_a_large_product_runs_under_vmap_and_in_forward_mode(convolutions):
    x, weight, _ = operands(2, 300)
    assert_close(torch.vmap(linear, (0, None))(x, weight), x @ weight.T)
    assert_close(torch.func.jvp(linear, (x, weight), (x, weight))[1], 2 * x @ weight.T)
    assert len(convolutions) == 2


def test_other_products_are_left_alone(convolutions):
    x, weight, _ = operands(300)
    for pair in [(x[:0], weight), (x[0], weight), (x[:20], weight), (x, weight[0]), (x.double(), weight.double())]:
        assert torch.equal(linear(*pair), F.linear(*pair))
    with torch.autocast("cpu"):
        assert linear(x, weight).dtype == torch.bfloat16
    assert not convolutions


def test_large_cosines_stay_in_float32_under_autocast(convolutions):
    x, weight, _ = operands(300)
    with torch.autocast("cpu"):
        cos = cosines(x, weight)
    assert convolutions
    assert_close(cos, x @ weight.T)


def test_an_exported_layer_takes_any_batch(convolutions):
    layer, x = Linear(192, 160), torch.randn(300, 192)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()
    assert not convolutions
    assert_close([program(x[:2]), program(x)], [layer(x[:2]), layer(x)])
