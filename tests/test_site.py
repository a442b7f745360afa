"""The built site, in a browser. Run `make docs` first."""

import json
import math
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import cache, partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from browsing import chromium, watched_page

import geolip

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "_docs"
NOTEBOOKS = {re.sub(r"^\d+_", "", path.stem) + ".html": path for path in sorted(ROOT.glob("nbs/*.ipynb"))}
PAGES = [*NOTEBOOKS, "api.html"]

# What the page draws: typed arrays come back as lists.
DRAWN = """plot => plot._fullData.map(trace => Object.fromEntries(
    ["x", "y", "z"].map(axis => [axis, Array.from(trace[axis] ?? [])])))"""
FIGURE = "plot => JSON.stringify([plot.data, plot.layout.annotations, plot.layout.shapes])"
PROSE = """() => {
    const main = document.querySelector("main").cloneNode(true);
    main.querySelectorAll("pre, code, math, script, style, figure.explorer").forEach(node => node.remove());
    return main.textContent;
}"""


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Markup(HTMLParser):
    "The ids in a page, and the addresses that it refers to."

    def __init__(self, text):
        super().__init__()
        self.ids, self.links = set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.ids |= {value for key, value in attrs if key == "id"}
        self.links |= {value for key, value in attrs if key in ("href", "src") and value}


@cache
def markup(path):
    return Markup(path.read_text(encoding="utf-8"))


def broken_links(path):
    broken = []
    for link in sorted(markup(path).links):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = (path.parent / unquote(url.path)).resolve() if url.path else path
        target = target / "index.html" if target.is_dir() else target
        present = target.is_file() and target.is_relative_to(path.parent.resolve()) and target.suffix != ".ipynb"
        if not present or (url.fragment and unquote(url.fragment) not in markup(target).ids):
            broken.append(link)
    return broken


def code_cells(name):
    cells = json.loads(NOTEBOOKS[name].read_text(encoding="utf-8"))["cells"] if name in NOTEBOOKS else []
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def visit(page, name):
    page.goto(name)
    page.wait_for_function("!document.querySelector('figure.explorer:not([data-row])')")


def change(figure, action):
    "Do `action`, and wait until `figure` has drawn another setting."
    row = figure.get_attribute("data-row")
    action()
    figure.page.wait_for_function("([root, row]) => root.dataset.row !== row", arg=[figure.element_handle(), row])


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def origin():
    if not (DOCS / "api.html").exists():
        pytest.fail("there is no site to test: run `make docs`")
    with served(DOCS) as origin:
        yield origin


@pytest.fixture(scope="module")
def tab(browser, origin):
    "One tab for all the pages: a new one would start a renderer and compile plotly again for each."
    with watched_page(browser, origin) as (page, faults):
        yield page, faults
    assert faults == []


@pytest.fixture
def page(tab):
    page, faults = tab
    page.set_viewport_size({"width": 1400, "height": 900})
    yield page
    found, faults[:] = faults[:], []
    assert found == []


@pytest.mark.parametrize("name", PAGES)
def test_page(page, name):
    visit(page, name)
    assert page.locator("#quarto-sidebar a.active").count() == 1
    assert not re.findall(r"\$[^$\s][^$]*\$|\\[a-zA-Z]{2,}|:::", page.evaluate(PROSE)), "unrendered maths or markup"
    assert page.locator("merror, span.math").count() == 0

    shown = "\n".join(page.locator("main pre code").all_text_contents())
    for source in code_cells(name):
        if re.match(r"#\| *export\b", source):
            assert source.partition("\n")[2].strip() in shown, "exported source is missing"

    printed = page.locator(".cell-output pre").all_text_contents()
    assert not [text for text in printed if re.match(r"(Figure|FigureWidget|[HV]Box)\(", text)], "a figure is only text"
    for figure in page.locator("figure.explorer").all():
        plot, controls = figure.locator(".plot"), figure.locator("input, select")
        assert plot.evaluate("plot => plot._fullData.length") > 0
        if controls.count():
            before, control = plot.evaluate(FIGURE), controls.first
            at_start = control.evaluate("c => c.type === 'range' ? c.value === '0' : c.selectedIndex === 0")
            change(figure, partial(control.press, "End" if at_start else "Home"))
            assert plot.evaluate(FIGURE) != before, "the first control changes nothing"

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 390", timeout=10_000)


@pytest.mark.parametrize("name", PAGES)
def test_links(origin, name):
    assert broken_links(DOCS / name) == []
    assert not [link for link in markup(DOCS / name).links if re.search(r"github\.com/geolip|geolip\.github", link)]


def test_equations_are_mathml(page):
    visit(page, "sphere.html")
    assert page.locator("math[display=block] mfrac").first.bounding_box()["height"] > 25  # stacked, not in a line


def test_a_slider_shows_the_right_data_and_a_preset_its_exact_settings(page):
    visit(page, "interactive.html")
    figure = page.locator("figure.explorer").first

    def expect_arc(degrees, points):
        assert figure.locator("label b").all_text_contents() == [str(degrees), str(points)]
        expected = [math.cos(math.radians(degrees) * i / (points - 1)) for i in range(points)]
        assert figure.locator(".plot").evaluate(DRAWN)[0]["x"] == pytest.approx(expected, abs=1e-5)

    expect_arc(120, 9)
    change(figure, lambda: figure.get_by_label("angle (degrees)").press("ArrowLeft"))
    expect_arc(90, 9)
    change(figure, figure.get_by_role("button", name="nearly opposite").click)
    expect_arc(175, 12)  # neither value is on the grid
    change(figure, lambda: figure.get_by_label("points").press("End"))
    expect_arc(175, 17)
    change(figure, lambda: figure.get_by_label("angle (degrees)").press("ArrowLeft"))
    expect_arc(150, 17)
    assert figure.locator("[aria-pressed=true]").count() == 0


def test_each_preset_of_the_gate_explorer_draws_another_picture(page):
    visit(page, "gate_explorer.html")
    figure = page.locator("figure.explorer").first
    pictures = set()
    for button in figure.locator(".presets button").all():
        if button.get_attribute("aria-pressed") == "false":
            change(figure, button.click)
        pictures.add(str(figure.locator(".plot").evaluate(DRAWN)))
    assert len(pictures) == figure.locator(".presets button").count() >= 4


def test_the_report_page_shows_a_real_report(page):
    visit(page, "report.html")
    page.locator("main iframe").scroll_into_view_if_needed()
    report = page.frame_locator("main iframe")
    report.locator(".js-plotly-plot .heatmaplayer image").wait_for(state="attached")
    assert report.locator("img").count() > 20


def test_search_finds_a_page(page):
    visit(page, "api.html")
    page.locator("#quarto-search input").press_sequentially("Spherical linear interpolation")
    page.locator(".aa-Panel a[href*='sphere.html']").first.click()
    page.wait_for_url(re.compile(r"sphere\.html"))


def test_the_api_has_every_name_with_its_docments_and_its_lesson(page):
    visit(page, "api.html")
    listed = page.locator("section.level3").evaluate_all("all => all.map(s => s.id)")
    assert sorted(listed) == sorted([*geolip.__all__, "gate_lora", "GateCallback", "load_gated_lora"])
    assert any("unit rows, reached at" in note for note in page.locator("#slerp dd").all_text_contents())
    page.locator("#slerp .taught a").click()
    page.wait_for_url(re.compile(r"sphere\.html#src-slerp"))


def test_explorers_share_a_page_keep_their_camera_and_keep_text_as_text(browser, origin, tmp_path):
    import plotly.graph_objects as go

    from geolip.viz.interactive import Control, Explorer

    text = "</script><b id='markup'>bold</b>"
    explorer = Explorer(
        lambda z, kind: go.Figure(go.Scatter3d(x=[0, 1], y=[0, 1], z=[0, z])),
        {"z": Control(text, [1, 2]), "kind": Control("kind", [text, "plain"])},
        caption=text,
        presets={text: {"z": 2}},
    )
    (tmp_path / "site").symlink_to(DOCS / "site")
    head = '<link rel="icon" href="site/icon.svg"><script defer src="site/explorer.js"></script>'
    (tmp_path / "two.html").write_text(f"<!doctype html><meta charset=utf-8>{head}{explorer.static_html() * 2}")
    with served(tmp_path) as address, watched_page(browser, address) as (page, faults):
        visit(page, "two.html")
        first, second = page.locator("figure.explorer").all()
        camera = "plot => Object.values(plot._fullLayout.scene._scene.getCamera().eye)"
        plot, box = first.locator(".plot"), first.locator(".plot").bounding_box()
        start = plot.evaluate(camera)
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 220)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2 + 150, box["y"] + 220, steps=5)
        page.wait_for_timeout(500)  # the view eases into place
        page.mouse.up()
        turned = plot.evaluate(camera)
        assert turned != pytest.approx(start, abs=0.1)

        change(first, lambda: first.locator("input").press("End"))
        assert plot.evaluate(camera) == pytest.approx(turned, abs=0.05)
        assert [f.locator(".plot").evaluate(DRAWN)[0]["z"] for f in (first, second)] == [[0, 2], [0, 1]]
        for part in ("figcaption", "button", "label span", "option"):
            assert first.locator(part).first.text_content() == text
        assert page.locator("#markup").count() == 0
    assert faults == []


def test_the_checks_notice_faults(browser, tmp_path):
    with served(tmp_path) as address, served(tmp_path) as elsewhere:
        links = '<p id="here"><a href="#here"></a><a href="#gone"></a><a href="gone.html"></a>'
        (tmp_path / "bad.html").write_text(f'{links}<img src="{elsewhere}/a.png"><script>console.error("no")</script>')
        with watched_page(browser, address) as (page, faults):
            page.goto("bad.html")
    assert {f"outside request: {elsewhere}/a.png", "console: no"} <= set(faults)
    assert broken_links(tmp_path / "bad.html") == ["#gone", "gone.html"]


def test_a_missing_quarto_is_explained(tmp_path):
    command = [sys.executable, ROOT / "scripts/build_docs.py"]
    result = subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "quarto.org" in result.stderr and "Traceback" not in result.stderr


def test_the_gate_explorer_comes_first_and_every_control_moves(page):
    visit(page, "gate_explorer.html")
    figure = page.locator("#play figure.explorer")
    assert figure.bounding_box()["y"] < 900
    assert figure.locator("input, select").count() == 13

    def reads(label):
        return figure.get_by_label(label, exact=True).get_attribute("aria-valuetext")

    change(figure, figure.get_by_role("button", name="a spring too weak").click)
    change(figure, lambda: figure.get_by_label("learning rate").press("End"))
    assert [reads("spring, wd"), reads("learning rate")] == ["2", "0.02"]
    change(figure, lambda: figure.get_by_label("signal spread").press("Home"))  # not computed together with that rate
    assert [reads("spring, wd"), reads("learning rate"), reads("signal spread")] == ["2", "0.01", "0"]
