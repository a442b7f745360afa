import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import geolip


@pytest.fixture
def folder(stripes_run, tmp_path):
    return shutil.copytree(stripes_run, tmp_path / "run")


def test_loading_unpickles_nothing_and_draws_no_random_numbers(folder, stripes, monkeypatch):
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.setattr(module, name, None)
    state = torch.get_rng_state()
    for extra in ("metrics.jsonl", "curves.png"):
        (folder / extra).unlink()
    assert [answer["label"] for answer in geolip.load(folder).predict(stripes[0])] == stripes[1].tolist()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_config_saved_by_a_windows_editor_opens(folder):
    path = folder / "config.json"
    path.write_text(path.read_text().replace("across", "poprzeczne żółte"), encoding="utf-8-sig", newline="\r\n")
    assert geolip.load(folder).classes[0] == "poprzeczne żółte"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format version 99.*upgrade"),
        ({"classes": ["one"]}, "names 1 classes"),
        ({"model": {}}, "damaged"),
        ({"training": 3}, "damaged"),
        ({"classes": None}, "damaged"),
        ({"preprocessing": {"shape": "8"}}, "damaged"),
        ({"training": {"settings": {"size": "vast"}}}, "damaged"),
    ],
)
def test_a_changed_config_is_refused(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        geolip.load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        geolip.load(folder)


def test_evaluation_does_not_pass_training_samples_off_as_held_out(stripes, stripes_run, caplog):
    (x, y), run = stripes, geolip.load(stripes_run, device="cpu")
    assert run.evaluate()["count"] == 12 and run.evaluate()["cv"] == run.history[-1]["cv"]
    fresh = np.random.default_rng(1).integers(256, size=(5, 8, 8), dtype=np.uint8)
    grown = np.concatenate([x[::-1], fresh]), np.concatenate([y[::-1], y[:5]])
    assert run.evaluate(grown)["count"] == 12 + 5
    held = np.count_nonzero(run.held_out().rows < 20)
    scores = run.evaluate((x[:20], y[:20]))
    assert (scores["count"], scores["copies_left_out"]) == (held, 20 - held)
    assert f"left {20 - held} of 20 samples out" in caplog.text


def test_a_tilde_is_the_home_folder(stripes_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    geolip.load(stripes_run).save("~/copy")
    assert (tmp_path / "copy" / "config.json").exists() and geolip.load("~/copy").evaluate()["count"] == 12


def test_someone_elses_config_is_kept(stripes_run, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="would overwrite"):
        geolip.load(stripes_run).save(tmp_path)


def test_embeddings_are_unit_rows_in_input_order(stripes_run, stripes):
    run = geolip.load(stripes_run)
    emb = run.embed(stripes[0])
    torch.testing.assert_close(emb.norm(dim=1), torch.ones(60))
    torch.testing.assert_close(run.embed(stripes[0][7]), emb[7:8], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["metrics.jsonl", "seen.safetensors", "similar.json", "features.npz", "gates.json"])
@pytest.mark.parametrize("content", [b'{"epo', b"3", b""])
def test_a_damaged_optional_file_does_not_stop_prediction(folder, stripes, name, content):
    (folder / name).write_bytes(content)
    assert [answer["label"] for answer in geolip.load(folder).predict(stripes[0])] == stripes[1].tolist()


def test_a_run_holds_no_absolute_path_and_moves_with_its_data(stripes, tmp_path):
    for k, (image, name) in enumerate(zip(*stripes, strict=True)):
        (tmp_path / "old" / "data" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "old" / "data" / name / f"{k}.png")
    geolip.fit(tmp_path / "old" / "data", tmp_path / "old" / "run", epochs=3, batch_size=8, progress=False)
    for path in (tmp_path / "old" / "run").iterdir():
        assert not any(tmp_path.name.encode(code) in path.read_bytes() for code in ("utf-8", "utf-32-le")), path
    run = geolip.load((tmp_path / "old").rename(tmp_path / "new") / "run")
    assert run.evaluate()["count"] == 12
    for answer in run.predict(stripes[0][:3]):
        assert answer["similar"] and all(Path(name).is_file() for name in answer["similar"])
        assert {Path(name).parent.name for name in answer["similar"]} == {answer["label"]}


def test_every_input_gets_an_answer_in_its_place(stripes, stripes_run, tmp_path):
    paths = [tmp_path / name for name in ("a.png", "broken.png", "missing.png", "b.png")]
    Image.fromarray(stripes[0][0]).save(paths[0])
    Image.fromarray(stripes[0][1]).save(paths[3])
    paths[1].write_bytes(paths[0].read_bytes()[:60])
    answers = geolip.load(stripes_run).predict(paths)
    assert [(a["path"], a["label"]) for a in answers] == list(
        zip(map(str, paths), ["across", None, None, "down"], strict=True)
    )
    assert [bool(answer["error"]) for answer in answers] == [False, True, True, False]
    assert all(answer.keys() == answers[0].keys() for answer in answers)


@pytest.mark.parametrize("labels", [[7, -1], ["7", "-1"], [True, False], [2.0, 5.0]])
def test_labels_come_back_in_the_type_they_were_given_in(tmp_path, labels):
    x, y = np.random.default_rng(0).normal(size=(40, 2)) + 9 * np.eye(2)[np.arange(40) % 2], labels * 20
    geolip.fit((x, y), tmp_path, progress=False)
    assert repr([answer["label"] for answer in geolip.load(tmp_path).predict(x)]) == repr(y)


def test_mistakes_are_listed_by_the_users_own_rows(stripes, stripes_run):
    noise, y = np.random.default_rng(1).integers(100, size=(9, 8, 8)), stripes[1][:9].copy()
    x = (np.where(stripes[0][:9] > 120, 150, 0) + noise).astype(np.uint8)
    y[4] = "plain"
    (mistake,) = geolip.load(stripes_run).evaluate((x, y), mistakes=True)["mistakes"]
    assert (mistake["path"], mistake["label"], mistake["answer"]) == ("x[4]", "plain", "down")
