import base64
import json
import re

import numpy as np
import pytest

from geolip.viz import interactive
from geolip.viz.interactive import Control, Explorer, Figure, show

X = np.linspace(0, 1, 500)


def draw(power, marked):
    figure = Figure()
    figure.add_scatter(x=X, y=X, name="still")
    figure.add_scatter(x=X, y=X**power, name="moving", line_dash="dot" if marked else None)
    if marked:
        figure.add_annotation(text=f"power {power}")
    return figure


def make(draw=draw, **options):
    controls = {"power": Control("power", range(1, 9), 2, static=[1, 4]), "marked": Control("marked", [False, True])}
    return Explorer(draw, controls, **{"caption": "Look.", "presets": {"odd": {"power": 7, "marked": True}}} | options)


def content(markup):
    "What a page is given, with the shared parts of its figures put back."
    page = json.loads(re.search(r'<script type="application/json">(.*?)</script>', markup)[1])

    def expand(node):
        return json.loads(json.dumps(node), object_hook=lambda d: expand(page["pool"][d["$"]]) if "$" in d else d)

    return page | {"figures": expand(page["figures"])}


def array(encoded):
    return np.frombuffer(base64.b64decode(encoded["bdata"]), encoded["dtype"])


def messages(explorer):
    "The figures that the browser is sent from now on."
    sent = []
    explorer.widget.children[-2].observe(lambda change: sent.append(json.loads(change.new)), "figure")
    return sent


@pytest.fixture
def displayed(monkeypatch):
    shown = []
    monkeypatch.setattr(interactive, "display", lambda thing, raw=False: shown.append(thing))
    return shown


def test_a_change_is_one_message_and_stays_in_the_widgets_state():
    explorer = make()
    sent = messages(explorer)
    explorer.controls["power"].value = 3
    np.testing.assert_allclose(explorer.figure.data[1].y, X**3)
    np.testing.assert_allclose([array(trace["y"]) for trace in sent[0]["data"]], [X, X**3])
    assert sent == [json.loads(explorer.widget.children[-2].get_state()["figure"])]  # what a reloaded browser gets


def test_what_a_drawing_leaves_out_is_removed():
    explorer = make()
    explorer.controls["marked"].value = True
    assert explorer.figure.data[1].line.dash == "dot"
    assert [note.text for note in explorer.figure.layout.annotations] == ["power 2"]
    explorer.controls["marked"].value = False
    assert explorer.figure.data[1].line.dash is None
    assert not explorer.figure.layout.annotations


def test_play_moves_its_slider_and_follows_it():
    explorer = Explorer(
        lambda power: draw(power, False), {"power": Control("power", [2, 4, 8], 4, play=True)}, caption=""
    )
    slider, play = explorer.widget.children[0].children
    assert (play.value, play.max) == (1, 2)
    play.value = 2
    np.testing.assert_allclose(explorer.figure.data[1].y, X**8)
    slider.value = 2
    assert play.value == 0


def test_a_preset_draws_once_and_is_lit_only_while_it_holds():
    explorer = make(presets={"odd": {"power": 7, "marked": True}, "plain": {"power": 2, "marked": False}})
    assert explorer.preset.value == "plain"
    sent = messages(explorer)
    explorer.preset.value = "odd"
    assert (explorer.values, len(sent)) == ({"power": 7, "marked": True}, 1)
    explorer.controls["power"].value = 6
    assert explorer.preset.value is None
    explorer.preset.value = "plain"
    np.testing.assert_allclose(explorer.figure.data[1].y, X**2)


def test_an_error_in_draw_reaches_the_caller_and_the_explorer_recovers():
    explorer = make(lambda power, marked: draw(power, marked).update_layout(width=-1 if power == 3 else None))
    with pytest.raises(ValueError, match="width"):
        explorer.controls["power"].value = 3
    explorer.controls["power"].value = 4
    np.testing.assert_allclose(explorer.figure.data[1].y, X**4)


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


def test_the_grid_holds_every_combination_and_each_array_once():
    page = content(make().static_html())
    assert [control["texts"] for control in page["controls"]] == [["1", "2", "4", "7"], ["off", "on"]]
    assert (page["start"], page["presets"]) == ([1, 0], [["odd", [3, 1]]])
    settings = [(power, marked) for power in (1, 2, 4, 7) for marked in (False, True)]
    for (power, marked), figure in zip(settings, page["figures"], strict=True):
        np.testing.assert_allclose(array(figure["data"][1]["y"]), X**power, atol=1e-7)
        assert ("annotations" in figure["layout"]) == marked
    assert sum(isinstance(value, str) and len(value) > 2000 for value in page["pool"]) == 4


def test_text_stays_text():
    text = "</script><b>```"
    explorer = make(caption=text, presets={text: {}})
    markup = explorer.static_html()
    assert (markup.count("<"), markup.count("`"), content(markup)["caption"]) == (4, 0, text)
    assert "<" not in explorer.widget.children[-1].value


def test_it_is_a_widget_in_jupyter_a_grid_on_the_site_and_one_figure_for_a_still(monkeypatch, displayed):
    (explorer := make())._ipython_display_()
    assert displayed == [explorer.widget]
    for mode, count in ("1", 8), ("still", 1):
        monkeypatch.setenv("GEOLIP_STATIC_FIGURES", mode)
        make()._ipython_display_()
        assert len(content(displayed[-1]["text/html"])["figures"]) == count


def test_show_carries_frames_to_the_site(monkeypatch, displayed):
    monkeypatch.setenv("GEOLIP_STATIC_FIGURES", "1")
    show(draw(1, False).update(frames=[{"name": "next", "data": [{"type": "scatter", "y": [3, 4]}]}]))
    assert content(displayed[0]["text/html"])["figures"][0]["frames"][0]["data"][0]["y"] == [3, 4]
