"""The built site, in a browser, on a desktop and on a phone. Run `make docs` first."""

import json
import os
import re
import subprocess
import sys
from functools import cache, partial
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from browsing import DRAWN, SCREENS, SMALLEST_TEXT, change, chromium, drawn, served, watched_page

import geolip

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "_docs"
NOTEBOOKS = {
    re.sub(r"/\d+_", "/", path.relative_to(ROOT / "nbs").with_suffix(".html").as_posix()): path
    for path in sorted(ROOT.glob("nbs/**/*.ipynb"))
    if ".ipynb_checkpoints" not in path.parts
}
PAGES = [*NOTEBOOKS, "api.html"]
NAMES = [*geolip.__all__, "gate_lora", "GateCallback", "load_gated_lora", "save_plain_lora"]

OVERFLOWING = """selector => [...document.querySelectorAll(selector)].filter(node => node.checkVisibility())
    .filter(node => node.scrollWidth > node.clientWidth + 1 || node.getBoundingClientRect().right > innerWidth)
    .map(node => (node.querySelector("annotation") ?? node).textContent.trim().slice(0, 100))"""
WRAPS = "nodes => nodes.filter(node => getComputedStyle(node).whiteSpace !== 'pre').length"
FIGURE = "plot => JSON.stringify([plot.data, plot.layout.annotations, plot.layout.shapes])"
PROSE = """() => {
    const main = document.querySelector("main").cloneNode(true);
    main.querySelectorAll("pre, code, math, script, style, figure.explorer").forEach(node => node.remove());
    return main.textContent;
}"""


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


def broken_links(path, site):
    broken = []
    for link in sorted(markup(path).links):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = (path.parent / unquote(url.path)).resolve() if url.path else path
        target = target / "index.html" if target.is_dir() else target
        present = target.is_file() and target.is_relative_to(site.resolve()) and target.suffix != ".ipynb"
        if not present or (url.fragment and unquote(url.fragment) not in markup(target).ids):
            broken.append(link)
    return broken


def code_cells(name):
    cells = json.loads(NOTEBOOKS[name].read_text(encoding="utf-8"))["cells"] if name in NOTEBOOKS else []
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def visit(page, name):
    page.goto(name)
    page.locator("main[data-fitted]").wait_for()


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


@pytest.fixture(scope="module", params=SCREENS)
def tab(browser, origin, request):
    "One tab for all the pages: a new one would start a renderer and compile plotly again for each."
    with watched_page(browser, origin, **SCREENS[request.param]) as (page, faults):
        yield page, faults
    assert faults == []


@pytest.fixture
def page(tab):
    page, faults = tab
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
        plot, controls = drawn(figure), figure.locator("input, select")
        assert plot.evaluate("plot => plot._fullData.length") > 0
        assert plot.evaluate(SMALLEST_TEXT) >= 10.99
        if controls.count():
            before, control = plot.evaluate(FIGURE), controls.first
            at_start = control.evaluate("c => c.type === 'range' ? c.value === '0' : c.selectedIndex === 0")
            change(figure, partial(control.press, "End" if at_start else "Home"))
            assert plot.evaluate(FIGURE) != before, "the first control changes nothing"

    assert page.evaluate(OVERFLOWING, "main math, main table") == []
    assert page.locator("main pre code").evaluate_all(WRAPS) == 0
    assert page.locator("main img:not([alt]), main img[alt='']").count() == 0, "a picture has no alt text"
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    if name.startswith(("index", "tutorial", "guides")) and page.viewport_size["width"] > 1000:
        assert page.evaluate(OVERFLOWING, "main div.sourceCode, main pre.sourceCode") == []


@pytest.mark.parametrize("name", PAGES)
def test_links(origin, name):
    assert broken_links(DOCS / name, DOCS) == []
    assert not [link for link in markup(DOCS / name).links if re.search(r"github\.com/geolip|geolip\.github", link)]


def test_equations_are_mathml(page):
    visit(page, "tutorial/sphere.html")
    assert page.locator("math[display=block] mfrac").first.bounding_box()["height"] > 25  # stacked, not in a line


def test_the_first_screen_leads_to_lesson_one_and_to_the_gate_explorer(page):
    visit(page, "index.html")
    for target in "tutorial/sphere.html", "guides/explorers.html#play":
        assert page.locator(f"main a[href$='{target}']").first.bounding_box()["y"] < 780
    assert "guides/explorers.html#play" in " ".join(markup(DOCS / "tutorial/tethergate.html").links)


def test_the_sidebar_follows_the_folders(page):
    visit(page, "index.html")
    sections = "#quarto-sidebar .sidebar-menu-container > ul > .sidebar-item-section"
    hrefs = "all => all.map(section => [...section.querySelectorAll('a[href]')].map(a => a.pathname.slice(1)))"
    folders = ["tutorial", "guides", "evidence", "internals"]
    for folder, listed in zip(folders, page.locator(sections).evaluate_all(hrefs), strict=True):
        expected = [name for name in NOTEBOOKS if name.startswith(folder)]
        assert listed == expected or (folder == "internals" and sorted(listed) == sorted(expected))


def test_each_preset_of_the_gate_explorer_draws_another_picture(page):
    visit(page, "guides/explorers.html")
    figure = page.locator("figure.explorer").first
    plot, pictures = drawn(figure), set()
    for button in figure.locator(".presets button").all():
        if button.get_attribute("aria-pressed") == "false":
            change(figure, button.click)
        pictures.add(str(plot.evaluate(DRAWN)))
    assert len(pictures) == figure.locator(".presets button").count() >= 4


def test_the_report_page_shows_a_real_report(page):
    visit(page, "guides/report.html")
    page.locator("main iframe").scroll_into_view_if_needed()
    report = page.frame_locator("main iframe")
    report.locator(".js-plotly-plot .heatmaplayer image").wait_for(state="attached")
    assert report.locator("img").count() > 20


def search(page, words):
    "Type `words` into the site's search, and return the links that it offers."
    if not page.locator("input.aa-Input").is_visible():  # a phone keeps it behind a button
        page.locator(".quarto-search-button").click()
    page.locator("input.aa-Input").fill(words)
    return page.locator(f".aa-Panel a[href*='q={words}']")


def test_search_finds_a_page(page):
    visit(page, "api.html")
    search(page, "Spherical linear interpolation").and_(page.locator("[href*='sphere.html']")).first.click()
    page.wait_for_url(re.compile(r"sphere\.html"))


def test_a_search_for_a_public_name_finds_its_entry_first(page):
    visit(page, "index.html")
    found = {}
    for name in NAMES:
        search(page, name)
        found[name] = page.locator(f".aa-Panel a:is([href*='q={name}#'], [href$='q={name}'])").first.get_attribute(
            "href"
        )
    assert {name: href for name, href in found.items() if not href.endswith(f"api.html?q={name}#{name}")} == {}


def test_the_api_has_every_name_with_its_docments_and_its_lesson(page):
    visit(page, "api.html")
    listed = page.locator("section.level3").evaluate_all("all => all.map(s => s.id)")
    assert sorted(listed) == sorted(NAMES)
    assert any("unit rows, reached at" in note for note in page.locator("#slerp dd").all_text_contents())
    assert page.locator("#fit a[href$='#Run']").count() and page.locator("#Run a[href$='#fit']").count()
    page.locator("#slerp .taught a").click()
    page.wait_for_url(re.compile(r"sphere\.html#src-slerp"))


def test_the_checks_notice_faults(browser, tmp_path):
    with served(tmp_path) as address, served(tmp_path) as elsewhere:
        links = '<p id="here"><a href="#here"></a><a href="#gone"></a><a href="gone.html"></a>'
        (tmp_path / "bad.html").write_text(f'{links}<img src="{elsewhere}/a.png"><script>console.error("no")</script>')
        with watched_page(browser, address) as (page, faults):
            page.goto("bad.html")
    assert {f"outside request: {elsewhere}/a.png", "console: no"} <= set(faults)
    assert broken_links(tmp_path / "bad.html", tmp_path) == ["#gone", "gone.html"]


def test_a_missing_quarto_is_explained(tmp_path):
    command = [sys.executable, ROOT / "scripts/build_docs.py"]
    result = subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "quarto.org" in result.stderr and "Traceback" not in result.stderr


def test_the_gate_explorer_opens_simply_and_no_control_moves_another(page):
    visit(page, "guides/explorers.html")
    figure = page.locator("#play figure.explorer")
    plot, controls = drawn(figure), figure.locator("input, select")
    assert figure.bounding_box()["y"] < 600 and controls.filter(visible=True).count() == 3

    def openings():
        return [trace["y"] for trace in plot.evaluate(DRAWN) if trace["name"] == "opening"]

    def settings():
        return controls.evaluate_all("all => all.map(control => control.value)")

    change(figure, partial(figure.get_by_label("closing push").press, "Home"))
    change(figure, partial(figure.get_by_label("signal drift").press, "End"))
    free, tethered = openings()
    for _ in range(3):
        change(figure, partial(figure.get_by_label("spring, wd").press, "ArrowLeft"))
        assert openings()[0] == free and openings()[1] != tethered
    assert figure.locator("label b").all_text_contents() == ["0", "0", "0"]

    figure.get_by_text("more", exact=True).click()
    for i, control in enumerate(controls.all()):
        before = settings()
        change(figure, partial(control.press, "End" if before[i] == "0" else "Home"))
        assert [k for k, value in enumerate(settings()) if value != before[k]] == [i]
    assert len(openings()) == 3
