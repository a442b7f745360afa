"""The report in Chromium, on a desktop and on a phone with touch."""

import numpy as np
import pytest
from browsing import chromium, watched_page
from PIL import Image

import geolip

pytestmark = pytest.mark.slow
NAMES = ["<img src=x onerror=window.ran=1>", "</script><b>b", "$x$ %{y} &amp;", "猫 ねこ", "قطة \"'{{7*7}}"]
GLOBE = "document.querySelector('[data-figure=sphere]')"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def intents():
    "A report on 77 overlapping classes of rows, some with awkward names."
    rng, y = np.random.default_rng(0), np.arange(77 * 15) % 77
    names = np.array(NAMES + [f"a_long_name_of_an_intent_with_no_space_in_it_{k}" for k in range(72)])
    data = (rng.normal(size=(77, 16))[y] + rng.normal(size=(len(y), 16))).astype(np.float32), names[y]
    return geolip.inspect(geolip.fit(data, progress=False), data, title=NAMES[0] + NAMES[1])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    "A report on pictures whose classes and files have awkward names. No file's name can hold a slash."
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("photos")
    for name in (name.replace("/", "") for name in NAMES):
        (folder / name).mkdir()
        for i in range(10):
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / name / f"{name}{i}.png")
    return geolip.inspect(geolip.fit(folder, epochs=1, progress=False))


@pytest.fixture(params=[1280, 390])
def visit(request, browser, tmp_path):
    "Opens a report from a file. Nothing may go wrong in the console, be fetched, be run, or stick out sideways."
    with watched_page(browser, tmp_path.as_uri(), request.param, touch=request.param == 390) as (page, faults):

        def open_report(report, in_notebook=False):
            frame = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">' + report._repr_html_()
            (tmp_path / "page.html").write_text(frame if in_notebook else report.html(), encoding="utf-8")
            page.goto((tmp_path / "page.html").as_uri())
            page.frames[-1].wait_for_selector(f"body[data-drawn='{len(report.figures)}']")
            assert page.frames[-1].locator("h1").text_content() == report.title
            return page.frames[-1]

        yield open_report
        assert page.frames[-1].evaluate("document.documentElement.scrollWidth") <= request.param
        assert page.frames[-1].evaluate("window.ran") is None and faults == []


def press(locator):
    return locator.tap() if locator.page.viewport_size["width"] == 390 else locator.click()


def visible_rows(frame, section):
    rows = frame.locator(f"#{section} tr[data-label]:visible")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def test_every_mistake_is_text_and_one_of_77_classes_can_be_picked_out(visit, intents):
    frame = visit(intents)
    mistakes = [[e["path"], e["label"], e["answer"], f"{e['probability']:.1%}"] for e in intents.mistakes]
    assert len(mistakes) > 60
    press(frame.locator("#mistakes summary"))
    assert visible_rows(frame, "mistakes") == mistakes
    frame.fill("#search", mistakes[-1][0])
    assert visible_rows(frame, "mistakes") == mistakes[-1:]
    frame.fill("#search", "")

    score = next(score for score in intents.per_class if score["label"] in NAMES and score["taken_for"])
    name, count = score["label"], score["count"]
    frame.select_option("#pick", str(score["number"]))
    frame.wait_for_function(f"() => {GLOBE}.data.at(-1).name === 'picked'")
    picked = frame.evaluate(f"{GLOBE}.data.at(-1).hovertext")
    assert len(picked) == count
    facing = "({x, y, z}, eye) => x.reduce((sum, _, i) => sum + x[i] * eye.x + y[i] * eye.y + z[i] * eye.z, 0)"
    assert frame.evaluate(f"({facing})({GLOBE}.data.at(-1), {GLOBE}.layout.scene.camera.eye)") > 0
    rows = {entry["path"] for entry in intents.labels_to_check if entry["label"] == name}
    assert {text.split(" ")[0] for text in picked} <= rows
    said = frame.text_content("#picked")
    assert said.startswith(f"{name}: {score['accuracy']:.0%} of {count} right") and score["taken_for"][0][0] in said
    assert visible_rows(frame, "mistakes") == [row for row in mistakes if name in row[1:3]]
    frame.select_option("#pick", "")
    frame.wait_for_function(f"() => {GLOBE}.data.at(-1).name !== 'picked'")


def test_pictures_are_large_names_stay_text_and_the_globe_names_its_files(visit, photos):
    frame, names = visit(photos), photos.run["classes"]
    page, images = frame.page, frame.locator("#mistakes img")
    assert images.count() == len(photos.mistakes) > 0
    assert images.evaluate_all("images => images.every(image => image.naturalWidth && image.clientWidth >= 150)")
    assert set(names) <= set(frame.locator("[data-figure=sphere] .legendtext").all_text_contents())
    for k, name in enumerate(names):
        frame.evaluate(
            "k => Plotly.Fx.hover(document.querySelector('[data-figure=confusions]'), k)", {"xval": k, "yval": k}
        )
        frame.locator("[data-figure=confusions] .hovertext").filter(has_text=f"{name} → {name}").wait_for()
    hover = frame.evaluate(f"{GLOBE}.data.filter(trace => trace.customdata).flatMap(trace => trace.hovertext)")
    assert len(hover) == photos.measures.rows and all(".png (" in text for text in hover)

    canvas = frame.locator("[data-figure=sphere] canvas").first
    canvas.hover()
    before = frame.evaluate("scrollY")
    page.mouse.wheel(0, 200)
    frame.wait_for_function(f"() => scrollY > {before}")


def test_in_a_notebook_the_links_stay_inside_the_frame(visit):
    y = np.arange(100) % 5
    report = geolip.inspect(np.eye(5)[y] + np.random.default_rng(0).normal(0, 0.1, (100, 5)), labels=y, classes=NAMES)
    frame = visit(report, in_notebook=True)
    assert set(NAMES) <= set(frame.locator("[data-figure=sphere] .legendtext").all_text_contents())
    press(frame.get_by_role("link", name="Least familiar"))
    assert frame.url == "about:srcdoc" and frame.evaluate("scrollY") > 500
