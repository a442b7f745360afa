import base64
import html
import io
import json
import os
from dataclasses import asdict
from html.parser import HTMLParser
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, confusion_matrix
from sklearn.model_selection import cross_val_predict

from geolip.report.diagnosis import judge, judge_answers, measure_embedding
from geolip.report.page import Report, inspect
from geolip.train.fit import fit
from geolip.train.runs import load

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


def test_general_embeddings_are_not_called_a_classifiers():
    for labels in Y, None:
        report = inspect(classes(256), labels=labels)
        assert "classifier" not in " ".join([report.verdict, *report.notes])


# Labels to check


def flipped(labels, share=0.1):
    rng, size = np.random.default_rng(0), labels.max() + 1
    return np.where(rng.random(len(labels)) < share, (labels + rng.integers(1, size, len(labels))) % size, labels)


def ranks(entries):
    return np.argsort([entry["row"] for entry in entries])


def test_flipped_labels_of_real_images_are_found_as_well_as_by_a_regression():
    sample = np.load(resources.files("geolip") / "assets" / "fashion_mnist_sample.npz")
    x, truth = sample["train_x"][:1500, ::2, ::2].reshape(1500, -1) / 255, sample["train_y"][:1500].astype(int)
    labels, state = flipped(truth), torch.get_rng_state()
    report = inspect(x, labels=labels)
    assert torch.equal(state, torch.get_rng_state())
    p = cross_val_predict(LogisticRegression(C=0.1, max_iter=500), x, labels, method="predict_proba")
    baseline = average_precision_score(labels != truth, -p[range(1500), labels])
    assert average_precision_score(labels != truth, -ranks(report.labels_to_check)) > baseline > 0.7


@pytest.mark.parametrize(
    "change",
    [lambda x: x, lambda x: np.c_[x, 1e6 * normal(600)], lambda x: np.c_[x, np.ones(600)], lambda x: np.tile(x, 70)],
    ids=["plain", "a column of another scale", "a constant column", "wide"],
)
def test_wrong_labels_and_a_stray_row_come_first(change):
    x, labels = classes(16, noise=0.3), flipped(Y, 0.03)
    x[5] = 3 * normal(16, seed=9)
    report, wrong = inspect(change(x), labels=labels), {*np.flatnonzero(labels != Y), 5}
    first = report.labels_to_check[: len(wrong) - 1]
    assert {entry["row"] for entry in first} < wrong
    assert all(entry["answer"] == Y[entry["row"]] for entry in first if entry["row"] != 5)
    assert report.least_familiar[0]["path"] == "x[5]"


def test_copies_do_not_vouch_for_each_other():
    x, labels = np.repeat(normal(200, 64), 3, axis=0), np.repeat(Y[:200] % 2, 3)
    labels[301] = 1 - labels[301]
    report = inspect(x, labels=labels)
    assert np.mean([score["accuracy"] for score in report.per_class]) < 0.62
    assert len(report.copies) == 200 and [entry["row"] for entry in report.copies[0]] == [300, 301, 302]
    assert "1 under two labels" in report.html()


@pytest.mark.parametrize("dim", [8, 130])
def test_past_the_rows_that_are_fitted_every_row_is_checked_and_a_rare_class_is_kept(dim):
    truth = np.where(np.arange(21_000) < 20_990, np.arange(21_000) % 2, 2)
    labels = truth.copy()
    labels[[7, 20_000]] = 1 - labels[[7, 20_000]]
    report = inspect(classes(dim, truth), labels=labels)
    assert {entry["row"] for entry in report.labels_to_check if entry["answer"] != entry["label"]} == {7, 20_000}


# Runs


@pytest.mark.parametrize(
    ("labels", "answers", "status"),
    [
        (Y, Y, "healthy"),
        (Y, flipped(Y, 0.7), "doubtful"),
        (Y, np.minimum(Y, 7), "doubtful"),
        (Y, np.random.default_rng(0).permutation(Y), "guessing"),
        (Y // 9, 0 * Y, "guessing"),
        (0 * Y, 0 * Y, "healthy"),
        (Y[:4] % 2, Y[:4] % 2, "unknown"),
    ],
)
def test_the_verdict_on_answers(labels, answers, status):
    verdict = judge_answers(labels, answers, list("abcdefghij"), "held-out")
    assert verdict.status == status and f"{np.mean(labels == answers):.1%}" in verdict.line
    assert judge_answers(labels, answers, list("abcdefghij"), "training").status != "healthy"


def test_a_run_at_chance_is_not_healthy():
    x, shuffled = classes(32, noise=1), np.random.default_rng(0).permutation(Y[:300])
    data = {"train_x": x[:300], "train_y": shuffled, "test_x": x[300:], "test_y": Y[300:]}
    report = inspect(fit(data, progress=False), data)
    assert report.status in ("guessing", "doubtful") and "healthy" not in report.verdict


@pytest.mark.parametrize("head", ["anchors", "geolip", "linear"])
def test_a_run_on_rows_of_features(head):
    data = x, y = classes(16, Y % 5, noise=1.3).astype(np.float32), np.array(NAMES)[Y % 5]
    run = fit(data, head=head, epochs=4, progress=False)
    with pytest.raises(ValueError, match="give DATA"):
        inspect(run)
    with pytest.raises(ValueError, match="only to embeddings"):
        inspect(run, data, labels=Y)
    report, scores, split = inspect(run, data), run.evaluate(data), run.held_out(data)
    assert (report.status, report.notes) == ("healthy", [])
    assert (report.run["accuracy"], report.measures.knn_accuracy) == (scores["accuracy"], scores["knn_accuracy"])
    assert {c["label"]: c["accuracy"] for c in report.per_class} == {
        name: score["accuracy"] for name, score in scores["per_class"].items()
    }
    said = run.predict(x)
    expected = confusion_matrix(
        split.y, [run.classes.index(said[row]["label"]) for row in split.rows], normalize="true"
    )
    np.testing.assert_allclose(report.figures["confusions"]["data"][0]["z"], expected)
    wrong = {f"x[{row}]": (y[row], said[row]["label"]) for row in split.rows if said[row]["label"] != y[row]}
    assert wrong and {entry["path"]: (entry["label"], entry["answer"]) for entry in report.mistakes} == wrong
    assert sorted(entry["row"] for entry in report.labels_to_check) == list(range(600))
    page = report.html()
    assert all(f"<bdi>{path}</bdi>" in page for path in wrong) and "backbone was trained" not in page
    if head == "anchors":
        assert not any(name.startswith("curve") for name in report.figures)
    else:
        assert report.figures["curve loss"]["data"][0]["y"] == [epoch["loss"] for epoch in run.history]
    assert ("anchor use" in report.figures) == ("<h2>Anchors" in page) == (head != "linear")
    for card in report.run["anchors"]:
        members = [row for row in range(600) if said[row]["anchor"] == card["anchor"]]
        assert [entry["row"] for entry in card["members"]] == sorted(members, key=lambda row: said[row]["angle"])[:6]
        assert card["count"] == len(members) and card["share"] == np.mean(y[members] == card["label"])
    tags = elements(page)
    if head == "anchors":
        assert len(report.run["anchors"]) > 128 and sum(a.get("class") == "card" for _, a in tags) == 3 * 5
    assert [tag for tag, _ in tags].count("script") == 3 and "img" not in dict(tags)
    assert not any("<img" in json.dumps(figure) or "$" in json.dumps(figure) for figure in report.figures.values())


def test_scores_on_training_samples_say_so_and_new_samples_get_the_runs_own_familiarity():
    x = classes(16, noise=1).astype(np.float32)
    run = fit((x[:400], Y[:400]), holdout=0, progress=False)
    report = inspect(run)
    assert report.run["accuracy"] == run.history[-1]["accuracy"] and "cross-validated samples" in report.verdict
    report = inspect(run, (x[:200], Y[:200]))
    assert report.status == "unknown" and "training samples" in report.verdict
    assert "was trained on all of these samples" in report.html()
    report = inspect(run, (x[350:], Y[350:]))
    assert "200 held-out samples" in report.verdict and "copies of training samples: 50" in report.notes[0]
    least, answers = inspect(run, (x[400:], Y[400:])).least_familiar, run.predict(x[400:])
    assert [entry["familiarity"] for entry in least] == pytest.approx(sorted(a["familiarity"] for a in answers))


def test_an_updated_run_is_inspected_without_its_data():
    x = classes(16).astype(np.float32)
    report = inspect(fit((x[Y < 8], Y[Y < 8]), progress=False).update((x[Y >= 8], Y[Y >= 8])))
    assert (report.status, len(report.per_class), len(report.labels_to_check), report.copies) == (
        "healthy",
        10,
        600,
        [],
    )


def test_rows_are_numbered_as_in_the_users_file_and_kept_features_follow_their_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, labels = classes(16).astype(np.float32), Y.copy()
    labels[[43, 543]] = 0
    np.savez("e.npz", train_x=x[:500], train_y=labels[:500], test_x=x[500:], test_y=labels[500:])
    fit("e.npz", "runs/shop/1", progress=False)
    report = inspect("runs/shop/1")
    assert (report.title, inspect(tmp_path / "runs/shop/1").title) == (str(Path("runs/shop/1")), str(Path("shop/1")))
    assert [(entry["path"], entry["row"]) for entry in report.mistakes] == [("test_x[43]", 43)]
    assert {entry["path"] for entry in report.labels_to_check[:2]} == {"train_x[43]", "test_x[43]"}
    extra = np.r_[x[499::-1], classes(16, noise=0.2)[:1].astype(np.float32)], np.r_[Y[499::-1], 4]
    assert inspect("runs/shop/1", extra).labels_to_check[0]["path"] == "x[500]"


@pytest.mark.parametrize(("name", "trained"), [("images", True), ("unfinished_rows", False)])
def test_runs_of_format_1(name, trained):
    fixtures = Path(__file__).parent / "fixtures" / "format_1"
    run, expected = load(fixtures / name), np.load(fixtures / "expected.npz")
    report = inspect(run, data := (expected[name], expected["y"]))
    assert report.run["accuracy"] == run.evaluate(data)["accuracy"]
    assert ("The backbone was trained on" in report.html()) == trained


def test_photos_are_shown_by_short_names_with_their_near_copies(tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "private"
    for k, name in enumerate(name.replace("/", "") for name in NAMES):
        (folder / name).mkdir(parents=True)
        for i in range(10):
            picture = Image.fromarray(rng.integers(30 * k, 30 * k + 130, (4, 4, 3), np.uint8)).resize((300, 200))
            picture.save(folder / name / f"{name}{i}.png")
    picture.resize((240, 160)).save(copy := folder / NAMES[0] / "copy.jpg")
    fit(folder, tmp_path / "run", backbone="none", image_size=16, epochs=1, progress=False)
    report = inspect(tmp_path / "run")
    [same] = report.copies
    assert {entry["path"] for entry in same} == {str(copy), str(folder / name / f"{name}9.png")}
    page = report.html()
    images = {image["alt"]: image for tag, image in elements(page) if tag == "img"}
    assert all(set(image) <= {"src", "alt", "title"} and (folder / alt).is_file() for alt, image in images.items())
    assert report.mistakes and html.escape(str(tmp_path)) not in page
    for entry in report.mistakes:
        address = report._shown["large"][entry["path"]]
        assert address in page and Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))).width == 200
    folder.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="give DATA"):
        inspect(tmp_path / "run")
    assert inspect(tmp_path / "run", tmp_path / "moved").measures.rows == report.measures.rows


@pytest.mark.slow
def test_a_trained_classifier_is_healthy_despite_its_low_rank_and_high_cv():
    run = fit(head="geolip", epochs=2, progress=False)
    report = inspect(run)
    assert report.run["accuracy"] > 0.8 and report.measures.centred_rank < 20 and report.measures.cv[5] > 0.5
    assert report.status == "healthy"
    images = np.load(resources.files("geolip") / "assets" / "fashion_mnist_sample.npz")["test_x"]
    assert inspect(run.embed(images)).status == "healthy"
