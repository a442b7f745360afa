"""Figures under a reader's hands, with a mouse on a desktop and with a finger on a phone. These need no built site."""

import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from browsing import DRAWN, EYES, SCREENS, SMALLEST_TEXT, change, chromium, drag, drawn, middle, served, watched_page

from geolip.viz.globe import BALL, dots, from_degrees, globe
from geolip.viz.interactive import Control, Explorer, chart, compose, grid, line, page_script, spans

pytestmark = pytest.mark.slow

TEXT = "</script><b id='markup'>bold</b>"
PANELS = ".gl-container canvas, .nsewdrag"
VIEW = """plot => [plot._fullLayout.xaxis.range, plot._fullLayout.yaxis.range,
    plot._fullLayout.scene._scene.glplot.getAspectratio()]"""


def draw_globes(longitude):
    globes = [globe(title, BALL, dots(from_degrees(longitude, 0)[None], "point")) for title in ("left", "right")]
    panels = [*globes, chart("chart", [line([0, longitude], "curve", "black")], "x", "y")]
    places = [(panel, x, [0, 1]) for panel, x in zip(panels, spans([1, 1, 1], 0.07), strict=True)]
    return compose(places, height=360, margin={"l": 10, "r": 10, "t": 60, "b": 50})


def draw_power(power, points, kind):
    return grid([chart("", [line(np.arange(points) ** power, "curve", "black")], "x", "y")])


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figures")
    shutil.copy(Path(__file__).parent.parent / "nbs/site/explorer.js", folder)
    (folder / "figures.js").write_text(page_script(), encoding="utf-8")
    globes = Explorer(draw_globes, {"longitude": Control("longitude", [0, 30, 60], play=True)}, caption="")
    controls = {"power": Control("power", range(1, 9), static=[2]), "points": Control("points", [3, 4, 5], static=[4])}
    controls["kind"] = Control(TEXT, [TEXT, "plain"])
    flat = Explorer(draw_power, controls, caption=TEXT, presets={TEXT: {"power": 7, "points": 5}})
    head = '<!doctype html><meta charset=utf-8><meta name=viewport content="width=device-width">'
    head += "<link rel=icon href=data:,><script defer src=explorer.js></script>"
    head += "<style>figure {max-width: 800px; margin: 900px auto}</style>"
    (folder / "globes.html").write_text(head + globes.static_html(), encoding="utf-8")
    (folder / "flat.html").write_text(head + flat.static_html() * 2, encoding="utf-8")
    with served(folder) as origin:
        yield origin


@pytest.fixture(scope="module", params=SCREENS)
def page(origin, request):
    with chromium() as browser, watched_page(browser, origin, **SCREENS[request.param]) as (page, faults):
        yield page
    assert faults == []


def opened(page, name):
    page.goto(name)
    figure = page.locator("figure").first
    return figure, drawn(figure)


def on_phone(page):
    return page.viewport_size["width"] < 500


def test_the_wheel_and_a_swipe_scroll_the_page_and_leave_the_view(page):
    _, plot = opened(page, "globes.html")
    before = plot.evaluate(VIEW), plot.evaluate(EYES)
    for panel in plot.locator("canvas").first, plot.locator(".nsewdrag"):
        start, top = middle(panel), page.evaluate("scrollY")
        if on_phone(page):
            drag(page, start, 15, -200)
        else:
            page.mouse.move(*start)
            page.mouse.wheel(0, 200)
        page.wait_for_function("top => scrollY > top + 150", arg=top)
    if on_phone(page):
        drag(page, middle(plot.locator(".nsewdrag")), 100, 20)
    assert plot.evaluate(VIEW) == before[0]
    np.testing.assert_allclose(plot.evaluate(EYES), before[1], atol=1e-6)


def test_globes_turn_together_and_stay_turned_when_the_drag_ends_outside(page):
    figure, plot = opened(page, "globes.html")
    (x, y, z), _ = plot.evaluate(EYES)
    canvas = plot.locator("canvas").first
    start = middle(canvas)
    drag(page, start, -190, 0)
    assert start[0] - 190 < canvas.bounding_box()["x"]
    change(figure, lambda: figure.get_by_label("longitude").press("End"))
    longitude, level = math.atan2(y, x) + 190 / 130, math.hypot(x, y)
    turned = [[level * math.cos(longitude), level * math.sin(longitude), z]] * 2
    np.testing.assert_allclose(plot.evaluate(EYES), turned, atol=0.02)
    assert plot.evaluate(DRAWN)[1]["x"] == pytest.approx([0.5])

    page.mouse.move(*middle(canvas))  # the button is up, so this turns nothing
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.wait_for_function(f"plot => ({VIEW})(plot)[2].x > 2.2", arg=plot.element_handle())
    np.testing.assert_allclose(plot.evaluate(EYES), turned, atol=0.02)
    page.mouse.dblclick(*middle(canvas))
    page.wait_for_function(f"plot => Math.abs(({EYES})(plot)[1][0] - {x}) < 0.01", arg=plot.element_handle())


def test_panels_stack_on_a_phone_under_their_titles_in_readable_text(page):
    _, plot = opened(page, "globes.html")
    boxes = [panel.bounding_box() for panel in plot.locator(PANELS).all()]
    boxes.sort(key=lambda box: (round(box["y"] / 50), box["x"]))
    start, size = ("y", "height") if on_phone(page) else ("x", "width")
    assert len(boxes) == 3 and all(a[start] + a[size] <= b[start] for a, b in itertools.pairwise(boxes))
    assert min(box["width"] for box in boxes) > (280 if on_phone(page) else 200)
    for name, box in zip(["left", "right", "chart"], boxes, strict=True):
        title = plot.get_by_text(name, exact=True).bounding_box()
        assert 0 < box["y"] - title["y"] < 30 and box["x"] < title["x"] < box["x"] + box["width"]
    assert plot.evaluate(SMALLEST_TEXT) >= 11


def test_play_runs_to_the_end_and_starts_again(page):
    figure, _ = opened(page, "globes.html")
    figure.evaluate("""root => new MutationObserver(() => (window.rows ??= []).push(root.dataset.row))
        .observe(root, {attributeFilter: ["data-row"]})""")
    for count in 2, 5:
        figure.get_by_role("button", name="play").click()
        page.wait_for_function("count => window.rows?.length === count", arg=count)
    figure.get_by_role("button", name="play").wait_for()
    assert page.evaluate("rows") == ["1", "2", "0", "1", "2"]


def test_controls_show_the_right_data_move_no_other_and_keep_text_as_text(page):
    figure, plot = opened(page, "flat.html")

    def expect(power, points, lit):
        assert figure.locator("label b").all_text_contents() == [str(power), str(points)]
        assert plot.evaluate(DRAWN)[0]["y"] == [i**power for i in range(points)]
        assert figure.locator("[aria-pressed=true]").count() == lit

    expect(1, 3, lit=0)
    change(figure, figure.locator(".presets button").click)
    expect(7, 5, lit=1)
    change(figure, lambda: figure.get_by_label("points").press("ArrowLeft"))
    expect(7, 4, lit=0)
    slider = figure.get_by_label("power")
    change(figure, slider.tap if on_phone(page) else slider.click)  # in its middle
    expect(2, 4, lit=0)
    assert drawn(page.locator("figure").last).evaluate(DRAWN)[0]["y"] == [0, 1, 2]  # the page's other explorer
    for part in "figcaption", "button", "label:has(select) span", "option":
        assert figure.locator(part).first.text_content() == TEXT
    assert page.locator("#markup").count() == 0
