import json
import pickle
import shutil

import numpy as np
import pytest
import torch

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
    grown = np.concatenate([x[::-1], x[:5] + 1]), np.concatenate([y[::-1], y[:5]])
    assert run.evaluate(grown)["count"] == 12 + 5 and not caplog.text
    assert run.evaluate((x[:20], y[:20]))["count"] == 20
    assert "of these 20 samples" in caplog.text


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


def test_many_samples_get_the_answers_of_few_although_batch_norm_is_folded(stripes):
    run = geolip.fit(stripes, recipe="published", epochs=2, batch_size=8, device="cpu", progress=False)
    many, calls = np.tile(stripes[0], (5, 1, 1))[:256], []
    run.model.backbone.blocks[1].register_forward_hook(lambda *_: calls.append(1))
    folded = run.embed(many)
    assert not calls
    torch.testing.assert_close(folded[:60], run.embed(stripes[0]), atol=1e-5, rtol=0)
    assert calls
