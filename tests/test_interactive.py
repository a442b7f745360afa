import base64
import json
import re

import numpy as np
import pytest
import torch
from IPython.core.formatters import DisplayFormatter

from geolip.viz import interactive
from geolip.viz.interactive import Control, Explorer, new_figure, show

X = np.linspace(0, 1, 500)


def draw(power, marked):
    figure = new_figure()
    figure.add_scatter(x=X, y=X, name="still")
    figure.add_scatter(x=X, y=X**power, name="moving", line_dash="dot" if marked else None)
    if marked:
        figure.add_annotation(text=f"power {power}")
    return figure


def make(draw=draw, **options):
    controls = {"power": Control("power", range(1, 9), 2, static=[1, 4]), "marked": Control("marked", [False, True])}
    return Explorer(draw, controls, **{"caption": "Look.", "presets": {"odd": {"power": 7, "marked": True}}} | options)


def content(markup):
    return json.loads(re.search(r'<script type="application/json">(.*?)</script>', markup)[1])


def messages(explorer):
    "What the widget sends to the browser from now on."
    sent = []
    names = ["_py2js_update", "_py2js_restyle", "_py2js_relayout", "_py2js_addTraces", "_py2js_deleteTraces"]
    explorer.figure.observe(lambda change: change.new and sent.append(change.new), names)
    return sent


def test_a_change_is_one_message_with_only_what_changed():
    explorer = make()
    sent = messages(explorer)
    explorer.controls["power"].value = 3
    np.testing.assert_allclose(explorer.figure.data[1].y, X**3)
    np.testing.assert_allclose(explorer.figure.data[0].y, X)
    assert [(list(message["style_data"]), message["layout_data"]) for message in sent] == [(["y"], {})]


def test_what_a_drawing_leaves_out_is_removed():
    explorer = make()
    explorer.controls["marked"].value = True
    assert explorer.figure.data[1].line.dash == "dot"
    assert [note.text for note in explorer.figure.layout.annotations] == ["power 2"]
    explorer.controls["marked"].value = False
    assert explorer.figure.data[1].line.dash is None
    assert not explorer.figure.layout.annotations


def test_a_turned_camera_stays_turned():
    def globe(power, marked):
        figure = new_figure(specs=[[{"type": "scene"}]]).add_scatter3d(x=[0], y=[0], z=[power])
        return figure.update_scenes(camera_eye={"x": 1, "y": 1, "z": 1})

    explorer = make(globe)
    explorer.figure.layout.scene.camera.eye.x = -2
    explorer.controls["power"].value = 5
    assert (explorer.figure.layout.scene.camera.eye.x, explorer.figure.data[0].z[0]) == (-2, 5)


def test_a_preset_draws_once_and_is_lit_only_while_it_holds():
    explorer = make(presets={"odd": {"power": 7, "marked": True}, "plain": {}})
    assert explorer.preset.value == "plain"
    sent = messages(explorer)
    explorer.preset.value = "odd"
    assert (explorer.values, len(sent)) == ({"power": 7, "marked": True}, 1)
    explorer.controls["power"].value = 6
    assert explorer.preset.value is None
    explorer.preset.value = "plain"
    np.testing.assert_allclose(explorer.figure.data[1].y, X**2)


def test_an_error_in_draw_reaches_the_caller_and_the_explorer_recovers():
    explorer = make(lambda power, marked: draw(power, marked).add_bar() if power == 3 else draw(power, marked))
    with pytest.raises(ValueError, match="same traces"):
        explorer.controls["power"].value = 3
    explorer.controls["power"].value = 4
    np.testing.assert_allclose(explorer.figure.data[1].y, X**4)


def test_controls_take_tensors_and_forgive_rounding():
    control = Control("t", torch.linspace(0, 1, 11), value=0.3, static=[0.1, 0.7])
    assert control.widget().label == "0.3"
    assert control.static == [control.values[1], control.values[7]]


@pytest.mark.parametrize(
    "build, cause",
    [
        (lambda: Control("n", []), "at least one value"),
        (lambda: Control("n", [1], static=[2]), "2 is not among"),
        (lambda: make(presets={"p": {"power": 99}}), "99 is not among"),
        (lambda: make(presets={"p": {"pwr": 1}}), "pwr"),
    ],
)
def test_bad_settings_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_the_grid_holds_each_setting_and_each_array_once():
    page = content(make().static_html())
    powers = [int(page["controls"][0]["texts"][setting[0]]) for setting in page["settings"]]
    assert sorted(powers) == [1, 1, 2, 2, 4, 4, 7, 7]  # the grid, the start, the preset, and one change to each
    assert powers[0] == 2 and powers[dict(page["presets"])["odd"]] == 7
    column = page["moving"].index([1, "y"])
    for power, row in zip(powers, page["rows"], strict=True):
        stored = np.frombuffer(base64.b64decode(page["pool"][row[column]]["bdata"]), np.float32)
        np.testing.assert_allclose(stored, X**power, atol=1e-7)
    assert sum(isinstance(value, dict) and "bdata" in value for value in page["pool"]) == 4


def test_values_named_alone_are_not_multiplied_into_the_grid():
    controls = {"power": Control("power", range(1, 9), static=[1, 2], alone=[8])}
    controls["marked"] = Control("marked", [False, True], static=[False], alone=[True])
    page = content(Explorer(draw, controls, caption="").static_html())
    assert sorted(page["settings"]) == [[0, 0], [0, 1], [1, 0], [7, 0]]
    assert [control["stops"] for control in page["controls"]] == [[0, 1, 7], [0, 1]]


def test_text_stays_text():
    text = "</script><b>```"
    explorer = make(caption=text, presets={text: {}})
    markup = explorer.static_html()
    assert (markup.count("<"), markup.count("`"), content(markup)["caption"]) == (4, 0, text)
    assert "<" not in explorer.widget.children[-1].value


def test_it_is_a_widget_in_jupyter_and_a_grid_on_the_site(monkeypatch):
    explorer = make()
    assert "application/vnd.jupyter.widget-view+json" in DisplayFormatter().format(explorer)[0]
    monkeypatch.setenv("GEOLIP_STATIC_FIGURES", "1")
    assert len(content(DisplayFormatter().format(explorer)[0]["text/markdown"])["rows"]) == 8


def test_show_carries_frames_to_the_site(monkeypatch):
    shown = []
    monkeypatch.setenv("GEOLIP_STATIC_FIGURES", "1")
    monkeypatch.setattr(interactive, "display", lambda bundle, raw: shown.append(bundle))
    show(draw(1, False).update(frames=[{"name": "next", "data": [{"type": "scatter", "y": [3, 4]}]}]))
    assert content(shown[0]["text/markdown"])["frames"][0]["data"][0]["y"] == [3, 4]
