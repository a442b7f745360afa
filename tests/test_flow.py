import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from geolip.constellation import Constellation
from geolip.flow import FlowAttention


class Flowing(nn.Module):
    def __init__(self, n_steps=3, gate_init=0.0):
        super().__init__()
        self.constellation = Constellation(6, 8, anchor_drop=0.5, anchor_init="xavier")
        self.constellation.anchors.data.mul_(1 + torch.rand(6, 1))
        self.flow = FlowAttention(8, 6, flow_dim=10, n_steps=n_steps, time_dim=6, gate_init=gate_init)
        self.flow.update_statistics(torch.rand(4))

    def forward(self, emb):
        return self.flow(emb, self.constellation)


@pytest.mark.parametrize("n_steps", [1, 6])
def test_matches_the_equations_row_by_row_with_no_dropout(n_steps):
    model, emb = Flowing(n_steps).train(), 3 * torch.randn(5, 8)
    flow, anchors = model.flow, F.normalize(model.constellation.anchors)
    first_layer = torch.cat([flow.hidden.weight, flow.condition.weight], 1)
    for e, out in zip(F.normalize(emb), model(emb), strict=True):
        h = flow.lift(torch.cat([anchors @ e, e]))
        for i in range(n_steps):
            phase = torch.tensor([1.0, 10.0, 100.0]) * i / n_steps
            inputs = torch.cat([h, phase.sin(), phase.cos(), flow.push_statistics])
            h = h + flow.velocity(F.gelu(first_layer @ inputs + flow.condition.bias)) / n_steps
        step = flow.back(h)
        assert_close(out, F.normalize(e + 0.5 * (step - (step @ e) * e), dim=0))


def test_starts_cold():
    flow, emb = FlowAttention(64, 32), F.normalize(torch.randn(50, 64))
    assert flow.gate == -3
    assert (flow(emb, Constellation(32, 64, anchor_init="xavier")) * emb).sum(1).min() > 0.99


def test_gradient_reaches_everything_but_the_anchors():
    model, emb = Flowing(), torch.randn(2, 5, 8)
    emb[0, 0] = 0
    model(emb.requires_grad_()).sum().backward()
    assert model.constellation.anchors.grad is None
    assert all(t.grad.any() and t.grad.isfinite().all() for t in [emb, *model.flow.parameters()])


def test_gradient_on_the_embedding_is_the_true_one():
    assert torch.autograd.gradcheck(Flowing().double(), torch.randn(2, 8, dtype=torch.float64, requires_grad=True))


def test_statistics_are_guarded_and_saved():
    model, other, emb = Flowing(), Flowing(), torch.randn(5, 8)
    old = model.flow.push_statistics.clone()
    model.flow.update_statistics(torch.tensor([math.nan, math.inf, 2.0, 3.0], requires_grad=True))
    assert model.flow.push_statistics.tolist() == [*old[:2].tolist(), 2, 3]
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(emb), model(emb))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision(dtype):
    model, emb = Flowing(), torch.randn(5, 8).to(dtype)
    narrow = copy.deepcopy(model).to(dtype)
    assert torch.equal(narrow.flow.push_statistics, model.flow.push_statistics)
    with torch.autocast("cpu", dtype):
        mixed = model(emb)
    for out in mixed, narrow(emb):
        assert_close(out, model(emb), atol=0.02, rtol=0)
        assert_close(out.norm(dim=1), torch.ones(5))
        out.sum().backward()


def test_compiles_whole():
    model, emb = Flowing(), torch.randn(5, 8)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(emb), model(emb))


def test_exports_with_a_dynamic_batch():
    model = Flowing().eval()
    exported = torch.export.export(model, (torch.randn(5, 8),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for emb in torch.randn(1, 8), torch.randn(9, 8):
        assert_close(exported.module()(emb), model(emb))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FlowAttention(8, 6, n_steps=0), "n_steps"),
        (lambda: FlowAttention(8, 6, time_dim=5), "even"),
        (lambda: FlowAttention(8, 6, gate_init=math.nan), "gate_init"),
        (lambda: FlowAttention(8, 6).update_statistics(torch.zeros(1)), "shape"),
        (lambda: Flowing()(torch.randn(2, 7)), "this flow is for dim 8"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
