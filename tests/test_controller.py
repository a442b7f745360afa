import copy
import json
import math
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from geolip.controller import GateController, find_gates
from geolip.gating import Gated
from geolip.tethergate import TetherGate, tethergate_step


def make_model():
    return nn.Sequential(
        Gated(nn.Linear(4, 4), "peak", g_target=0.3), Gated(nn.Linear(4, 4), "peak", standardize=False)
    )


def train(model, optimizer, controller, steps):
    for _ in range(steps):
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(controller.steps))
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        controller.step()


def test_by_default_it_is_tethergate_step():
    model = make_model()
    twin, controller = copy.deepcopy(model), GateController(model, ramp_start=2, tau=3)
    for step, x in enumerate(torch.randn(6, 8, 4), 1):
        model(x), twin(x)
        assert controller.step(0.01) == tethergate_step(find_gates(twin).values(), step, 0.01, ramp_start=2, tau=3)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("total", [5, 40, 200])
@pytest.mark.parametrize("mode", ["exp", "cos"])
def test_a_short_run_is_centred_when_it_wakes_and_gated_by_halfway(total, mode):
    gate = TetherGate()
    controller = GateController(gate, total, mode=mode)
    for _ in range(total // 2 + 1):
        gate(50.0)
        controller.step(0.0)
    record = controller.history["gate"]
    assert record["floor"].count(1) == max(total // 10, 1)
    assert record["floor"][-1] < 0.06
    assert record["theta"][-1] == pytest.approx(50, abs=1e-3)


@pytest.mark.parametrize("way", ["groups", "attach", "named", "own group"])
def test_thresholds_do_not_decay_and_the_rest_does(way):
    model = nn.Sequential(Gated(nn.Linear(4, 4), theta_init=1.0))
    controller, weight = GateController(model), model[0].branch.weight.detach().clone()
    params = {
        "groups": controller.param_groups(0.5),
        "attach": model.parameters(),
        "named": model.named_parameters(),
        "own group": [{"params": model[0].branch.parameters()}, {"params": model[0].gate.parameters()}],
    }
    optimizer = torch.optim.AdamW(params[way], lr=1.0, weight_decay=0.5)
    if way != "groups":
        controller.attach(optimizer)
    (0 * model(torch.randn(2, 4))).sum().backward()
    optimizer.step()
    assert model[0].gate.theta == 1
    assert_close(model[0].branch.weight, weight / 2)
    if way == "named":
        assert optimizer.param_groups[1]["param_names"] == ["0.gate.theta"]


def test_an_optimiser_that_cannot_be_mended_is_refused():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(ValueError, match=r"decays the threshold of '0\.gate'"):
        GateController(model).step(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match="before making its scheduler"):
        GateController(model, optimizer=optimizer)
    with pytest.raises(ValueError, match=r"lacks the threshold of '1\.gate'"):
        GateController(model, optimizer=torch.optim.Adam(model[0].parameters()))


def test_each_spring_uses_its_own_present_learning_rate():
    gates = nn.ModuleList([TetherGate(), TetherGate()])
    optimizer = torch.optim.Adam([{"params": gate.parameters()} for gate in gates])
    controller = GateController(gates, optimizer=optimizer, ramp_start=0)
    optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 0.01, torch.tensor(0.02)
    gates[0](1.0), gates[1](1.0)
    controller.step()
    assert [gate.theta.item() for gate in gates] == pytest.approx([0.2, 0.4])


def test_the_spring_ramps_in_a_straight_line():
    gate = TetherGate()
    controller = GateController(gate, wd=0, ramp_start=0)
    controller.ramp_spring(40, steps=4)
    left = 1.0
    for wd in 10, 20, 30, 40, 40:
        gate(1.0)
        controller.step(0.01)
        left *= 1 - 0.01 * wd
        assert 1 - gate.theta.item() == pytest.approx(left)


def test_reopening_is_a_ramp_for_the_named_gate_only():
    controller = GateController(make_model(), ramp_start=0, tau=1e-3, f_min=0.1)
    actions = {1: lambda: controller.reopen("0.gate", 0.9, 4), 7: lambda: controller.release(steps=3)}
    for step in range(11):
        actions.get(step, lambda: None)()
        controller.step(0.01)
    assert controller.history["0.gate"]["floor"] == pytest.approx(
        [0.1, 0.3, 0.5, 0.7, 0.9, 0.9, 0.9, 0.6, 0.3, 0.1, 0.1]
    )
    assert controller.history["1.gate"]["floor"] == pytest.approx([0.1] * 11)


def test_a_gate_reopened_fully_is_centred_again():
    gate = TetherGate(theta_init=3.0)
    controller = GateController(gate, wd=0, kappa_sleep=1.0, ramp_start=0, tau=1)
    controller.step(0.01)
    controller.reopen(floor=1.0, steps=3)
    for _ in range(3):
        gate(0.0)
        controller.step(0.01)
    assert controller.history["gate"]["theta"] == [3, 3, 3, 0]


@pytest.mark.parametrize("trained", [False, True])
def test_a_frozen_gate_keeps_its_outputs_and_can_be_thawed(trained):
    model, x = make_model(), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train(model, optimizer, GateController(model, 10, optimizer), 5 * trained)
    controller = GateController(model, 10, optimizer, ramp_start=2)
    before = model[0].requires_grad_(False)(x)
    train(model, optimizer, controller, 5)
    assert torch.equal(model[0](x), before)
    assert controller.history["0.gate"]["floor"] == [model[0].gate.floor.item()] * 5
    assert model[1].gate.floor < 0.1
    model.requires_grad_(True)
    train(model, optimizer, controller, 1)
    assert model[0].gate.floor == model[1].gate.floor


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [0.2, 0.2]), ({"f_min": 0.1}, [0.1, 0.1]), ({"ramp_start": 5}, [1, 1])]
)
def test_a_trained_gate_keeps_its_floor_while_a_new_one_sleeps(options, expected):
    model, trained = make_model(), make_model()[0]
    trained.gate.floor.fill_(0.2)
    controller = GateController(model, 100, **options)
    model[0].load_state_dict(trained.state_dict())  # after the controller was made
    controller.step(0.01), controller.step(0.01)
    assert controller.history["0.gate"]["floor"] == pytest.approx(expected)
    assert controller.history["1.gate"]["floor"] == [1, 1]

    resumed = GateController(model)
    resumed.load_state_dict(controller.state_dict())
    resumed.reopen("0.gate", 1.0, steps=2)
    resumed.step(0.01)
    assert model[0].gate.floor.item() == pytest.approx((expected[0] + 1) / 2)


@pytest.mark.parametrize("stop", [0, 13])
def test_a_resumed_run_is_exact(stop, tmp_path):
    def build(**options):
        model = make_model()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return model, optimizer, GateController(model, optimizer=optimizer, **options)

    run, resumed = build(total_steps=30, max_history=6, anchor="local"), build()
    train(*run, stop)
    run[2].ramp_spring(5, 20), run[2].reopen("1.gate", 0.8, 20)
    train(*run, stop // 4)
    state = run[2].state_dict()
    torch.save([run[0].state_dict(), run[1].state_dict(), state.pop("history")], tmp_path / "run.pt")
    *states, history = torch.load(tmp_path / "run.pt")
    for part, saved in zip(resumed, [*states, json.loads(json.dumps(state)) | {"history": history}], strict=True):
        part.load_state_dict(saved)
    train(*run, 15), train(*resumed, 15)
    assert_close(resumed[0].state_dict(), run[0].state_dict(), rtol=0, atol=0)
    assert resumed[2].history == run[2].history


@pytest.mark.parametrize("limit", [2, 7, 16])
def test_history_is_bounded_evenly_spaced_and_up_to_date(limit):
    controller = GateController(TetherGate(), max_history=limit)
    for step in range(1, 70):
        controller.step(0.01)
        steps = controller.history["gate"]["step"]
        assert (steps[0], steps[-1]) == (1, step)
        assert min(step, limit // 2) <= len(steps) <= limit
        assert len({b - a for a, b in pairwise(steps[:-1])}) <= 1
    assert math.isnan(controller.history["gate"]["opening"][-1])


@pytest.mark.parametrize("standardize", [False, True])
def test_history_tells_the_truth_and_redraws_the_curve(standardize):
    gate, s = TetherGate(4.0, 0.3, standardize=standardize, calibrate=True), 3 + torch.randn(50) / 2
    controller = GateController(gate, 10)
    for _ in range(3):
        opening = gate(s).mean().item()
        controller.step(0.01)
    now = {key: value[-1] if isinstance(value, list) else value for key, value in controller.history["gate"].items()}
    expected = [opening, s.mean().item(), s.var(correction=0).item(), gate.theta_star().item(), 0.3]
    assert [now[key] for key in ("opening", "signal_mean", "signal_var", "anchor", "g_target")] == pytest.approx(
        expected, rel=1e-5
    )
    arg = now["beta"] * ((s - now["center"]) * now["scale"] - now["theta"])
    assert_close(gate(s), now["floor"] + (1 - now["floor"]) * arg.clamp(now["arg_min"], 8).sigmoid())


def test_a_flat_signal_is_reported():
    model = nn.ModuleDict({name: Gated(torch.tanh, name) for name in ("peak", "rms")})
    controller = GateController(model)
    assert controller.flat_gates() == []
    for block in model.values():
        block(nn.functional.layer_norm(torch.randn(64, 32), (32,)))
    controller.step(0.01)
    assert controller.flat_gates() == ["rms.gate"]


def test_names_survive_compiling():
    model = make_model()
    model[1] = torch.compile(model[1], backend="eager")
    assert list(find_gates(torch.compile(model, backend="eager"))) == ["0.gate", "1.gate"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: GateController(nn.ReLU()), "no TetherGate"),
        (lambda model: GateController([model]), "nn.Module"),
        (lambda model: GateController(model, 0), "total_steps"),
        (lambda model: GateController(model, torch.optim.Adam(model.parameters())), "comes before"),
        (lambda model: GateController(model, 10, 0.01), "torch optimiser"),
        (lambda model: GateController(model, mode="Exp"), "mode"),
        (lambda model: GateController(model, ramp_begin=1), "ramp_start"),
        (lambda model: GateController(model, anchor="own"), "anchor"),
        (lambda model: GateController(model, wd=-1), "wd"),
        (lambda model: GateController(model, max_history=1), "max_history"),
        (lambda model: GateController(model).step(), "learning rate"),
        (lambda model: GateController(model).step(math.inf), "lr"),
        (lambda model: GateController(model).reopen("2.gate"), r"'0\.gate', '1\.gate'"),
        (lambda model: GateController(model).reopen(steps=0), "steps"),
        (lambda model: GateController(model).load_state_dict({}), "lacks"),
        (lambda model: GateController(model).load_state_dict(GateController(model[0]).state_dict()), "this model has"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_model())


def test_a_gate_compiled_by_itself_keeps_its_name():
    model = make_model()
    names = list(find_gates(model))
    model[0].gate = torch.compile(model[0].gate, backend="eager")
    assert list(find_gates(model)) == names
