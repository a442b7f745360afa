import html
import json
import os
import shutil
from dataclasses import asdict
from html.parser import HTMLParser
from importlib import resources

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix

from geolip.report.diagnosis import judge, measure_embedding
from geolip.report.page import Report, inspect
from geolip.train.fit import fit

NAMES = ["<img src=x onerror=window.ran=1>", "</script><b>b", "$x$ %{y} &amp;", "猫 ねこ", "قطة \"'{{7*7}}"]
Y = np.arange(600) % 10


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def classes(dim, labels=Y, noise=0.1):
    return normal(labels.max() + 1, dim, seed=1)[labels] + noise * normal(len(labels), dim)


def speck():
    shell = normal(600, 14)
    return 1 + 0.2 * (shell / np.linalg.norm(shell, axis=1, keepdims=True)) @ np.eye(14, 64)


def low_rank(rank, dim=64):
    return normal(600, rank) @ normal(rank, dim)


def elements(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


CASES = {
    "uniform": (normal(600, 64), None, "healthy"),
    "uniform, random labels": (normal(600, 64), Y, "healthy"),
    "circle": (normal(600, 2), None, "healthy"),
    "positive quadrant": (abs(normal(600, 2)), None, "healthy"),
    "sphere": (normal(600, 3), None, "healthy"),
    "fewer rows than dimensions": (normal(20, 256), None, "healthy"),
    "classifier": (classes(256), Y, "healthy"),
    "classifier, no labels": (classes(256), None, "healthy"),
    "classifier, classes exactly at points": (classes(64, noise=0), Y, "healthy"),
    "two classes": (classes(64, Y % 2, 0.05), Y % 2, "healthy"),
    "two classes, 90 to 10": (classes(64, Y // 9, 0.05), Y // 9, "healthy"),
    "two classes that overlap": (
        (Y % 2 - 0.5 + 0.6 * normal(600))[:, None] * normal(64) + 0.1 * normal(600, 64),
        Y % 2,
        "healthy",
    ),
    "classifier in 64 dimensions, six classes, no labels": (classes(64, Y % 6), None, "healthy"),
    "5 of 64 directions": (low_rank(5), None, "doubtful"),
    "ReLU features": (np.maximum(classes(64, noise=1) + 1, 0), Y, "healthy"),
    "ReLU features, no labels": (np.maximum(classes(64, noise=1) + 1, 0), None, "healthy"),
    "narrow cone": (5 + normal(600, 64), None, "healthy"),
    "tiny values": (1e-30 * normal(600, 64), None, "healthy"),
    "speck that keeps its classes": (100 + classes(64), Y, "doubtful"),
    "ten classes on a circle": (classes(2, noise=0.01) @ normal(2, 64), Y, "doubtful"),
    "6 of 256 directions": (low_rank(6, 256), None, "doubtful"),
    "speck": (speck(), None, "collapsed"),
    "speck, random labels": (speck(), Y, "collapsed"),
    "rank 1": (low_rank(1), None, "collapsed"),
    "rank 2": (low_rank(2), Y, "collapsed"),
    "rank 2 and noise": (low_rank(2) + 0.05 * normal(600, 64), None, "collapsed"),
    "a line in the plane": (low_rank(1, 2), None, "collapsed"),
    "ten points, repeated": (classes(64, noise=0), None, "collapsed"),
    "most rows at one point": (np.where(Y[:, None] < 7, 1, normal(600, 64)), None, "collapsed"),
    "most rows zero": (np.where(Y[:, None] < 7, 0, normal(600, 64)), None, "collapsed"),
    "five rows": (normal(5, 64), None, "unknown"),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict(case):
    emb, labels, status = CASES[case]
    verdict = judge(measure_embedding(emb, labels))
    assert verdict.status == status, verdict.line
    assert ("collapsed" in verdict.line) == (status == "collapsed") and "\n" not in verdict.line


def test_a_cv_in_the_published_band_does_not_save_a_speck():
    measures = measure_embedding(speck())
    assert 0.20 <= measures.cv[5] <= 0.24
    assert any("published band" in note for note in judge(measures).notes)


@pytest.mark.parametrize("shape", [(300, 20), (20, 50)])
def test_measures_match_plain_forms(shape):
    emb, labels = 1 + normal(*shape) * np.linspace(0.1, 2, shape[1]), Y[: shape[0]] % 3
    state, measures = torch.get_rng_state(), measure_embedding(emb, labels)
    assert torch.equal(state, torch.get_rng_state()) and measures == measure_embedding(emb, labels)
    unit = emb / np.linalg.norm(emb, axis=1, keepdims=True)
    cos, others = unit @ unit.T, ~np.eye(len(emb), dtype=bool)
    np.testing.assert_allclose(measures.spectrum, PCA().fit(unit).explained_variance_ratio_, atol=1e-9)
    assert measures.mean_angle == pytest.approx(np.degrees(np.arccos(cos[others])).mean(), abs=0.3)
    assert measures.knn_accuracy == np.mean(labels[np.where(others, cos, -2).argmax(1)] == labels)
    assert measures.knn_chance == pytest.approx((labels == labels[:, None])[others].mean())


def test_sampled_knn_searches_all_rows_but_never_itself_and_says_so():
    twins = np.repeat(normal(10_001, 8), 2, axis=0)
    same = np.arange(10_001) < 7000  # sorted, so that taking the first rows would read 100%
    report = inspect(twins, labels=np.stack([np.zeros(10_001, int), ~same], 1).ravel())
    assert report.measures.knn_accuracy == pytest.approx(0.7, abs=0.015)
    assert "a random sample of 10,000 rows" in report.html()
    assert "2,000 of 20,002 rows" in json.dumps(report.figures["sphere"]["layout"])


@pytest.mark.parametrize(
    ("emb", "labels", "status", "words"),
    [
        (np.zeros((50, 8)), Y[:50], "collapsed", "50 of the 50 rows are zero"),
        (np.ones((50, 8), np.uint8), Y[:50], "collapsed", "exactly the same direction"),
        (normal(1, 8), [3], "unknown", "at least 10 rows"),
        (normal(2, 8).tolist(), ["a", "b"], "unknown", "one with two rows"),
        (torch.from_numpy(normal(50, 2)).bfloat16().requires_grad_(), None, "healthy", "no labels"),
        (normal(50, 8) * (Y[:50, None] > 0), Y[:50], "healthy", "left out: 5 of 50"),
        (np.tile(normal(25, 8), (2, 1)), Y[:50], "healthy", "repeat another row: 25 of 50"),
        (classes(16, np.arange(2000) % 1000), np.arange(2000) % 1000, "healthy", "1,000 classes"),
    ],
)
def test_odd_embeddings_get_a_page(emb, labels, status, words):
    report = inspect(emb, labels=labels)
    assert report.status == status and words in report.html()
    json.dumps([report.figures, asdict(report.measures)], allow_nan=False)


X, OTHER = classes(8, Y[:40] % 2), normal(30, 8)


@pytest.mark.parametrize(
    ("arrays", "n_classes"),
    [
        ({"anything": X}, None),
        ({"x": X}, None),
        ({"X": X, "y": Y[:40] % 2, "classes": ["a", "b"]}, 2),
        ({"x": X, "labels": Y[:40] % 2}, 2),
        ({"embeddings": X, "labels": np.array(["a", "b"] * 20), "ids": np.arange(40)}, 2),
        ({"features": X, "labels": Y[:40] % 2}, 2),
        ({"train_x": OTHER, "train_y": Y[:30], "test_x": X, "test_y": Y[:40] % 2}, 2),
        ({"train_x": OTHER, "test_x": X}, None),
    ],
)
def test_npz_layouts(tmp_path, arrays, n_classes):
    np.savez(tmp_path / "e.npz", **arrays)
    measures = inspect(tmp_path / "e.npz").measures
    assert (measures.rows, measures.classes, measures.knn_accuracy) == (40, n_classes, n_classes and 1)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (np.where(np.eye(9, 4), np.nan, 1), {}, "NaN or infinite values in 4 of 9 rows"),
        (np.zeros((9, 28, 28), np.uint8), {}, "looks like images"),
        (np.zeros((0, 8)), {}, "not be empty"),
        (np.ones(8), {}, r"shape \(rows, dim\)"),
        (np.ones((8, 1)), {}, "at least 2 columns"),
        (np.array([["a", "b"]]), {}, "real numbers"),
        (None, {}, "source must be"),
        (X, {"labels": Y}, "40 samples but y has 600 labels"),
        (X, {"labels": X[:, 0]}, "strings or whole numbers"),
        (X, {"classes": ["a"]}, "needs labels"),
        (X, {"data": "photos"}, "only to a run"),
        (X, {"device": "cpu"}, "only to a run's folder"),
    ],
)
def test_bad_input(source, options, words):
    with pytest.raises(ValueError, match=words) as error:
        inspect(source, **options)
    assert "\n" not in str(error.value)


def test_bad_files(tmp_path):
    np.savez(tmp_path / "two.npz", a=X, b=X)
    np.savez(tmp_path / "pickled.npz", embeddings=X, labels=np.array([None] * 40))
    (tmp_path / "text.npy").write_text("1, 2, 3")
    expected = {"two.npz": "called embeddings", "pickled.npz": "pickled", "text.npy": "not a readable"}
    for name, words in (expected | {"gone.npy": "no such file", "": "not a run folder"}).items():
        with pytest.raises((ValueError, FileNotFoundError), match=words):
            inspect(tmp_path / name)


def test_save_replaces_only_a_report_and_only_whole(tmp_path, monkeypatch):
    np.save(tmp_path / "e.npy", X)
    report, page = inspect(tmp_path / "e.npy"), tmp_path / "new" / "report.html"
    report.save(page)
    report.title = "second \udcff"
    saved = report.save(page).read_bytes()
    assert b"second ?" in saved
    (tmp_path / "mine.html").write_text("<!doctype html><p>mine")
    for name in "e.npy", "mine.html", "new":
        with pytest.raises(FileExistsError, match="not a geolip report"):
            report.save(tmp_path / name)
    assert (np.load(tmp_path / "e.npy") == X).all()
    monkeypatch.setattr(Report, "html", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        report.save(page)
    assert page.read_bytes() == saved and os.listdir(page.parent) == ["report.html"]


def test_a_notebook_gets_the_page_in_a_sandbox():
    report = inspect(X)
    [(tag, attributes)] = elements(report._repr_html_())
    assert (tag, attributes["sandbox"]) == ("iframe", "allow-scripts")
    assert attributes["srcdoc"].startswith(report.html()[:20_000])


@pytest.mark.parametrize("head", ["geolip", "linear"])
def test_a_run_on_rows_of_features(head):
    data = classes(16, Y % 5, noise=1).astype(np.float32), np.array(NAMES)[Y % 5]
    run = fit(data, head=head, epochs=4, progress=False)
    with pytest.raises(ValueError, match="give DATA"):
        inspect(run)
    with pytest.raises(ValueError, match="only to embeddings"):
        inspect(run, data, labels=Y)
    report, scores, split = inspect(run, data), run.evaluate(data), run.held_out(data)
    assert report.status == "healthy"
    assert (report.run["accuracy"], report.measures.knn_accuracy) == (scores["accuracy"], scores["knn_accuracy"])
    answers = [run.classes.index(answer["label"]) for answer in run.predict(split.x)]
    expected = confusion_matrix(split.y, answers, normalize="true")
    np.testing.assert_allclose(report.figures["confusions"]["data"][0]["z"], expected)
    assert report.figures["curve loss"]["data"][0]["y"] == [epoch["loss"] for epoch in run.history]
    assert ("anchor use" in report.figures) == ("<h2>Anchors" in report.html()) == (head == "geolip")
    if head == "geolip":
        assert sum(card["count"] > 0 for card in report.run["anchors"]) == scores["anchors_in_use"]
        closeness = run.model.head.constellation.anchors @ run.embed(split.x).T
        assert all(card["rows"][0] == closeness[card["anchor"]].argmax() for card in report.run["anchors"])
    tags = elements(report.html())
    assert [tag for tag, _ in tags].count("script") == 3 and "img" not in dict(tags)
    assert not any("<img" in json.dumps(figure) or "$" in json.dumps(figure) for figure in report.figures.values())


@pytest.fixture
def photo_run(tmp_path):
    "A run on a folder whose classes and files have awkward names. No file's name can hold a slash."
    rng = np.random.default_rng(0)
    for k, name in enumerate(name.replace("/", "") for name in NAMES):
        (folder := tmp_path / "private" / name).mkdir(parents=True)
        for i in range(10):
            Image.fromarray(rng.integers(40 * k, 40 * k + 60, (8, 8, 3), np.uint8)).save(folder / f"{name}{i}.png")
    fit(tmp_path / "private", tmp_path / "run", epochs=1, progress=False)
    return tmp_path / "run"


def test_a_run_folder_shows_images_by_short_names_and_asks_for_lost_data(photo_run, tmp_path):
    page = inspect(photo_run).html()
    images = [attributes for tag, attributes in elements(page) if tag == "img"]
    assert images and all(set(image) == {"src", "alt", "title"} for image in images)
    assert all(image["src"].startswith("data:image/jpeg") for image in images)
    assert all(image["title"].startswith(image["alt"] + os.sep + image["alt"]) for image in images)
    assert html.escape(str(tmp_path)) not in page
    (tmp_path / "private").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="give DATA"):
        inspect(photo_run)
    assert inspect(photo_run, tmp_path / "moved").measures.rows == 10


@pytest.mark.slow
def test_a_trained_classifier_is_healthy_despite_its_low_rank_and_high_cv():
    run = fit(epochs=2, progress=False)
    report = inspect(run)
    assert report.run["accuracy"] > 0.8 and report.measures.centred_rank < 20 and report.measures.cv[5] > 0.5
    assert report.status == "healthy"
    images = np.load(resources.files("geolip") / "assets" / "fashion_mnist_sample.npz")["test_x"]
    assert inspect(run.embed(images)).status == "healthy"


@pytest.mark.slow
def test_in_a_browser_names_stay_text_and_nothing_is_fetched(photo_run, tmp_path):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    embeddings = inspect(classes(16, Y % 5), labels=Y % 5, classes=NAMES, title=NAMES[0] + NAMES[1])
    run = inspect(photo_run)
    (tmp_path / "notebook.html").write_text('<meta charset="utf-8">' + embeddings._repr_html_(), encoding="utf-8")
    pages = [
        (embeddings.save(tmp_path / "embeddings.html"), embeddings, NAMES),
        (tmp_path / "notebook.html", embeddings, NAMES),
        (run.save(tmp_path / "run.html"), run, run.run["classes"]),
    ]
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        errors, requests = [], []
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.set_default_timeout(120_000)
        for path, report, names in pages:
            page.goto(path.as_uri())
            frame = page.frames[-1]
            frame.wait_for_selector(f"body[data-drawn='{len(report.figures)}']")
            assert frame.locator("h1").text_content() == report.title
            assert set(names) <= set(frame.locator("[data-figure=sphere] .legendtext").all_text_contents())
            assert frame.evaluate("window.ran") is None
        for k, name in enumerate(names):
            page.evaluate(
                "k => Plotly.Fx.hover(document.querySelector('[data-figure=confusions]'), k)", {"xval": k, "yval": k}
            )
            page.locator("[data-figure=confusions] .hovertext").filter(has_text=f"{name} → {name}").wait_for()
        assert names[0] in page.locator("[data-figure=confusions] .ytick").all_text_contents()
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0) && !window.ran")
    assert errors == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [p.as_uri() for p, *_ in pages]
