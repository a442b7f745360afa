"""Runs written in each format version. Every release must open them: change the code, never the fixtures."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import geolip

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
EXPECTED = dict(np.load(FIXTURES / "expected.npz"))


@pytest.mark.parametrize(("name", "epochs", "gates"), [("images", 4, 0), ("unfinished_rows", 3, 2)])
def test_it_opens_whole_and_gives_the_same_answers(name, epochs, gates):
    run = geolip.load(FIXTURES / name, device="cpu")
    assert (run.classes, len(run.history), len(run.gate_history)) == (["across", "down", "plain"], epochs, gates)
    logits = run.model(torch.tensor(run.model.preprocessing.conform(EXPECTED[name])))["logits"]
    np.testing.assert_allclose(logits.detach(), EXPECTED[f"{name}_logits"], atol=1e-4)
    scores = run.evaluate((EXPECTED[name], EXPECTED["y"]))
    assert (scores["count"], scores["accuracy"]) == (6, run.history[-1]["accuracy"])


def test_its_checkpoint_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "unfinished_rows", tmp_path / "run")
    before = geolip.load(folder).history
    run = geolip.fit((EXPECTED["unfinished_rows"], EXPECTED["y"]), folder, resume=True, progress=False)
    assert run.history[:3] == before and len(run.history) == 4
    assert run.history[-1]["loss"] < before[0]["loss"]


def test_version_2_opens_and_resumes(tmp_path):
    data = dict(np.load(FIXTURES.with_name("format_2") / "expected.npz"))
    expected = data.pop("logits")
    folder = shutil.copytree(FIXTURES.with_name("format_2") / "unfinished_images", tmp_path / "run")
    run = geolip.load(folder, device="cpu")
    logits = run.model(torch.tensor(run.model.preprocessing.conform(data["test_x"])))["logits"]
    np.testing.assert_allclose(logits.detach(), expected, atol=1e-4)
    resumed = geolip.fit(data, folder, resume=True, progress=False)
    assert resumed.history[:3] == run.history and resumed.history[3]["loss"] < run.history[0]["loss"]


def test_an_interrupted_published_run_ends_where_its_own_release_ended_it(tmp_path):
    expected = np.load(FIXTURES.with_name("format_2") / "expected_published.npz")
    folder = shutil.copytree(FIXTURES.with_name("format_2") / "unfinished_published", tmp_path / "run")
    samples = torch.tensor(expected["x"][..., None])
    logits = geolip.load(folder, device="cpu").model(samples)["logits"]
    np.testing.assert_allclose(logits.detach(), expected["logits"], atol=1e-4)
    run = geolip.fit((expected["x"], expected["y"]), folder, resume=True, progress=False, device="cpu")
    np.testing.assert_allclose([epoch["loss"] for epoch in run.history], expected["resumed_losses"], rtol=1e-3)
    np.testing.assert_allclose(run.model(samples)["logits"].detach(), expected["resumed_logits"], atol=1e-3)


def test_version_3_answers_as_it_did_and_takes_an_update():
    expected = np.load(FIXTURES.with_name("format_3") / "expected.npz")
    run = geolip.load(FIXTURES.with_name("format_3") / "solved_images", device="cpu")
    answers = run.predict(expected["x"])
    assert [answer["label"] for answer in answers] == expected["labels"].tolist()
    assert [answer["similar"][0] for answer in answers] == expected["similar"].tolist()
    for key in ("probability", "familiarity", "unfamiliar"):
        np.testing.assert_allclose([float(answer[key]) for answer in answers], expected[key], atol=1e-3)
    assert run.evaluate((expected["x"], expected["y"]))["count"] == 12
    run.update((255 - expected["x"][:10] // 8, [99] * 10))
    assert [answer["label"] for answer in run.predict(255 - expected["x"][10:13] // 8)] == [99] * 3


def test_version_3_resumes_and_is_solved(tmp_path):
    expected = np.load(FIXTURES.with_name("format_3") / "expected.npz")
    folder = shutil.copytree(FIXTURES.with_name("format_3") / "unfinished_images", tmp_path / "run")
    run = geolip.fit((expected["x"], expected["y"]), folder, resume=True, progress=False, device="cpu")
    np.testing.assert_allclose([epoch["loss"] for epoch in run.history], expected["losses"], rtol=1e-3)
    assert isinstance(run.model.head, geolip.AnchorHead) and run.history[-1]["accuracy"] == 1


def test_version_4_resumes_through_its_change_of_image_size(tmp_path):
    expected = np.load(FIXTURES.with_name("format_4") / "expected.npz")
    folder = shutil.copytree(FIXTURES.with_name("format_4") / "unfinished_long", tmp_path / "run")
    run = geolip.fit((expected["x"], expected["y"]), folder, resume=True, progress=False, device="cpu")
    np.testing.assert_allclose([epoch["loss"] for epoch in run.history], expected["losses"], rtol=1e-3)
