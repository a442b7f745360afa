import dataclasses
import json
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from geolip.controller import GateController
from geolip.gating import Gated
from geolip.train.runs import Run
from geolip.viz.gates import STEPS, GateScenario, explore_gate, plot_gate_history, simulate_gates

FREE, TETHERED, NEIGHBOUR = range(3)


@pytest.fixture(scope="module")
def opened():
    return explore_gate()


@pytest.fixture
def explorer(opened):
    opened.preset.value = "tethered"
    moved(opened, picture="with thresholds", step=STEPS)
    return opened


def trace(figure, name, row=TETHERED):
    return [t for t in figure.data if t.name == name][row]


def series(figure, name, row=TETHERED):
    return np.array(trace(figure, name, row).y)


def stretch(figure):
    return series(figure, "threshold θ") - series(figure, "anchor")


def signal_moments(figure, name="signal", row=TETHERED):
    bars = trace(figure, name, row)
    mean = np.average(bars.x, weights=bars.y)
    return mean, math.sqrt(np.average((bars.x - mean) ** 2, weights=bars.y))


def selectivity(figure, row=TETHERED):
    "How much further the gate opens one standard deviation above the mean signal than one below it."
    (mean, std), curve = signal_moments(figure, row=row), trace(figure, "gate curve", row)
    low, high = np.interp([mean - std, mean + std], curve.x, curve.y)
    return high - low


def moved(explorer, **values):
    for name, value in values.items():
        explorer.controls[name].value = value
    return explorer.figure


def preset(explorer, name):
    explorer.preset.value = name
    assert explorer.figure.layout.title.text, "a preset says what to look for"
    return explorer.figure


def test_it_opens_with_two_gates_and_three_controls():
    explorer = explore_gate()
    assert [text.partition(":")[0] for text in headings(explorer.figure)] == ["<b>free gate</b>", "<b>TetherGate</b>"]
    _, main, more, *_ = explorer.widget.children
    assert main.children == tuple(explorer.controls[name] for name in ("wd", "push", "drift"))
    assert more.selected_index is None and len(more.children[0].children) == len(explorer.controls) - 3


def test_a_preset_restores_its_scenario_and_leaves_the_picture(explorer):
    moved(explorer, push=0.0, beta=12, step=40)
    preset(explorer, "collapse")
    assert explorer.values == dataclasses.asdict(GateScenario(wd=0)) | {"picture": "with thresholds", "step": 40}


def test_collapse_leaves_only_the_floor(explorer):
    figure = preset(explorer, "collapse")
    assert series(figure, "opening", FREE)[-1] < 0.01
    assert series(figure, "opening")[-1] == pytest.approx(series(figure, "floor")[-1], abs=0.01)
    assert stretch(figure)[-1] > 1 and selectivity(figure) < 0.01


def test_tethered_stays_open_and_selective_while_the_free_gate_shuts(explorer):
    figure = preset(explorer, "tethered")
    assert series(figure, "opening", FREE)[-1] < 0.01 and selectivity(figure, FREE) < 0.01
    assert series(figure, "opening").min() > 0.35 and 0.45 < series(figure, "opening")[-1] < 0.525
    assert selectivity(figure) > 0.4


def test_a_weak_spring_balances_where_the_gate_is_nearly_shut(explorer):
    figure = preset(explorer, "a spring too weak")
    assert stretch(figure)[-30:] == pytest.approx(1 / 2, abs=0.03)
    assert 0.08 < series(figure, "opening")[-1] < 0.15


def test_reopening_is_gradual_and_outlasts_the_raised_floor(explorer):
    figure = preset(explorer, "reopening")
    opening, floor = series(figure, "opening"), series(figure, "floor")
    assert opening[79] < 0.12 and opening[92] > 0.4 and stretch(figure)[92] > 0.4
    assert np.abs(np.diff(opening[79:])).max() < 0.05
    assert floor[-1] == pytest.approx(0.05, abs=1e-3) and opening[-1] > 0.4 and selectivity(figure) > 0.4
    assert selectivity(moved(explorer, step=90)) < 0.1


def test_only_a_global_anchor_lets_the_neighbours_differ(explorer):
    def gap(name):
        return series(explorer.figure, name, NEIGHBOUR)[-1] - series(explorer.figure, name)[-1]

    assert gap("opening") == pytest.approx(0, abs=1e-3) and gap("anchor") == pytest.approx(0.3, abs=1e-3)
    moved(explorer, anchor="global")
    assert gap("opening") > 0.25 and gap("anchor") == pytest.approx(0, abs=1e-3)
    assert not explorer.figure.layout.title.text, "a preset's sentence goes when its settings do"


@pytest.mark.parametrize(
    ("values", "read", "expected", "tolerance"),
    [
        ({"wd": 5}, lambda f: stretch(f)[-1], 0.95 / 5, 0.06),
        ({"push": -1.0}, lambda f: stretch(f)[-1], -0.8 / 20, 0.015),
        ({"push": 0.0}, lambda f: series(f, "opening", FREE)[-1], 0.05, 0.05),
        ({"push": 0.0, "drift": 0.0}, lambda f: series(f, "opening", FREE)[-1], 0.5, 0.1),
        ({"g_target": 0.8}, lambda f: series(f, "anchor")[-1], -0.6 - math.log(4) / 6, 1e-3),
        ({"beta": 12}, lambda f: np.gradient(series(f, "gate curve"), trace(f, "gate curve").x).max(), 2.85, 0.05),
        ({"lr": 0.02}, lambda f: series(f, "threshold θ", FREE)[0], 0.02, 1e-6),
        ({"lr": 0.02}, lambda f: series(f, "opening")[-1], 0.48, 0.02),
        ({"lr": 0.005}, lambda f: series(f, "opening")[-1], 0.48, 0.02),
        ({"drift": 0.5}, lambda f: signal_moments(f)[0], 0.5, 0.01),
        ({"spread": 0.4}, lambda f: signal_moments(f)[1], 0.4, 0.02),
        ({"spread": 0}, selectivity, 0, 1e-6),
        ({"sleep": 60}, lambda f: (series(f, "floor") == 1).sum(), 60, 0),
        ({"mode": "cos"}, lambda f: series(f, "floor")[19], 0.05 + 0.95 * (1 + math.cos(math.pi / 5)) / 2, 1e-6),
        ({"f_min": 0.3}, lambda f: series(f, "gate curve")[0], 0.3, 0.01),
        ({"step": 40}, lambda f: signal_moments(f)[0], -0.3, 0.02),
    ],
)
def test_each_control_does_what_the_notebook_says(explorer, values, read, expected, tolerance):
    assert read(moved(explorer, **values)) == pytest.approx(expected, abs=tolerance)


def test_every_setting_has_a_control_whose_ends_can_be_drawn(explorer):
    assert set(explorer.controls) == {field.name for field in dataclasses.fields(GateScenario)} | {"step", "picture"}
    for end in 0, -1:
        figure = explorer.draw(**{name: widget.options[end][1] for name, widget in explorer.controls.items()})
        assert all(np.isfinite(t.y).all() for t in figure.data if t.name != "anchor")


def test_the_simulation_follows_the_published_equations():
    scenario = GateScenario(beta=4.0, g_target=0.3, wd=5.0, anchor="global")
    history, signals = simulate_gates(scenario)
    s = torch.stack(list(signals.values()), 1).double()
    theta = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    optimizer, floor, ema = torch.optim.Adam([theta], 0.01), torch.tensor([[0.0], [1.0], [1.0]]), s[0, 1:].mean()
    for step in range(1, STEPS + 1):
        opening = (floor + (1 - floor) * (4 * (s[step - 1] - theta[:, None])).clamp(-8, 8).sigmoid()).mean(1)
        optimizer.zero_grad()
        opening.sum().backward()
        optimizer.step()
        floor[1:] = 0.05 + 0.95 * math.exp(-max(step - 15, 0) / 8)
        ema = 0.8 * ema + 0.2 * s[step - 1, 1:].mean()
        k = 1 - 0.995 ** (3000 / 15) if step <= 15 else 0.01 * 5
        theta.data[1:] -= k * (theta.data[1:] - (ema - math.log(0.3 / 0.7) / 4))
        for key, expected in ("theta", theta), ("opening", opening):
            assert [r[key][step - 1] for r in history.values()] == pytest.approx(expected.tolist(), abs=1e-4)


def test_exploring_leaves_the_random_state_alone(explorer):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    moved(explorer, push=0.3)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all() and before[2] == random.getstate()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_simulation_is_the_same_whatever_the_seed_and_grad_mode(context):
    expected = simulate_gates(GateScenario(push=0.5)).history["TetherGate"]
    torch.manual_seed(1)
    with context():
        assert simulate_gates(GateScenario(push=0.5)).history["TetherGate"] == expected


@pytest.mark.parametrize("bad", [{"lr": -1}, {"spread": -1}, {"anchor": "near"}, {"mode": "step"}, {"rescue": "no"}])
def test_a_bad_scenario_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        simulate_gates(GateScenario(**bad))


def driven(blocks, steps=30, **options):
    "A controller that has stepped `blocks`, of which any named 'idle' sees no data."
    controller = GateController(nn.ModuleDict(blocks), total_steps=steps, **options)
    for _ in range(steps):
        for name in blocks.keys() - {"idle"}:
            blocks[name](50 + 10 * torch.randn(512, 1))
        controller.step(0.01)
    return controller


@pytest.mark.parametrize("standardize", [True, False])
def test_the_drawn_curve_is_the_trained_gate(standardize):
    block = Gated(nn.Identity(), "mean", beta=3.0, g_target=0.3, arg_min=-2.0, standardize=standardize)
    figure = plot_gate_history(driven({"a": block}))
    curve = trace(figure, "gate curve", 0)
    assert curve.y == pytest.approx(block.gate.eval()(torch.tensor(curve.x)).detach().numpy(), abs=1e-5)
    assert np.ptp(curve.y) > 0.7
    assert signal_moments(figure, "signal (normal fit)", 0) == pytest.approx((50, 10), abs=1)


def test_a_controller_its_history_and_a_saved_run_give_one_figure():
    controller = driven({"a": Gated(nn.Identity(), "peak")}, max_history=8)
    record = controller.history["a.gate"]
    run = Run(model=None, classes=[], gate_history=json.loads(json.dumps(controller.history)))
    first, *others = (plot_gate_history(source) for source in (controller, controller.history, run))
    assert all(other.to_json() == first.to_json() for other in others)
    for name, key in {"threshold θ": "theta", "anchor": "anchor", "floor": "floor", "opening": "opening"}.items():
        assert list(trace(first, name, 0).x) == record["step"] and list(series(first, name, 0)) == record[key]
    assert (series(plot_gate_history(controller, step=1), "gate curve", 0) == 1).all()


def test_a_given_sample_is_the_histogram():
    sample = torch.tensor([30.0, 70.0, 70.0, 70.0, math.nan], dtype=torch.bfloat16, requires_grad=True)
    figure = plot_gate_history(driven({"a": Gated(nn.Identity(), "peak")}), signals={"a.gate": sample})
    heights = series(figure, "signal", 0)
    assert heights[heights > 0] == pytest.approx([0.25, 0.75])


def headings(figure):
    return [note.text for note in figure.layout.annotations if note.text.startswith("<b>")]


def test_flat_and_idle_gates_are_drawn():
    figure = plot_gate_history(driven({"flat": Gated(nn.Identity(), 2.0), "idle": Gated(nn.Identity(), "peak")}))
    assert "no data" in headings(figure)[1]
    assert signal_moments(figure, "signal (normal fit)", 0) == pytest.approx((2, 0), abs=0.03)
    assert np.isfinite(series(figure, "gate curve", 1)).all()


def test_of_many_gates_the_least_open_are_shown_unless_named():
    controller = driven({f"g{i}": Gated(nn.Identity(), "peak", g_target=0.9 - i / 10) for i in range(8)}, steps=10)
    figure = plot_gate_history(controller)
    assert [text[3:5] for text in headings(figure)] == ["g2", "g3", "g4", "g5", "g6", "g7"]
    assert "6 least open of 8" in figure.layout.title.text
    assert len(headings(plot_gate_history(controller, controller.gates))) == 8


def test_a_gates_name_stays_text():
    figure = plot_gate_history(driven({"<a href='x'>$y$ & z</a>": Gated(nn.Identity(), "peak")}, steps=2))
    assert headings(figure)[0].startswith("<b>&lt;a href='x'&gt;&#36;y&#36; &amp; z&lt;/a&gt;.gate</b>")
    assert "<a href" not in str(figure.to_dict())


def test_bad_input_is_refused_by_name():
    controller = driven({"a": Gated(nn.Identity(), "peak")}, steps=2)
    for message, source, options in [
        ("no gate has a history", GateController(Gated(nn.Identity(), "peak")), {}),
        ("no gate has a history", Run(model=None, classes=[]), {}),
        ("must be a GateController", controller.history["a.gate"], {}),
        ("must be a GateController", "runs/first", {}),
        ("one of 'a.gate'", controller, {"gates": ["b"]}),
        ("at least one gate", controller, {"gates": []}),
        ("one of 'a.gate'", controller, {"signals": {"b": torch.ones(2)}}),
        ("no finite value", controller, {"signals": {"a.gate": torch.zeros(0)}}),
        ("step must be", controller, {"step": 3}),
    ]:
        with pytest.raises(ValueError, match=message):
            plot_gate_history(source, **options)
