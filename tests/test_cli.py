import csv
import io
import json
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

import geolip
from geolip.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


def save_folder(root, stripes):
    for k, (image, name) in enumerate(zip(*stripes, strict=True)):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name / f"{k:02}.png")


def test_train_gives_the_run_that_fit_gives(cli, stripes, stripes_file, stripes_run):
    status, out, _ = cli("train", stripes_file, "--out", "run", "--epochs", 6, "--batch-size", 8, "--device", "cpu")
    assert status == 0 and out.count("\nepoch ") == 6
    assert geolip.load("run").predict(stripes[0]) == geolip.load(stripes_run).predict(stripes[0])


def test_a_folder_from_training_to_prediction(cli, stripes, tmp_path):
    save_folder(tmp_path / "my photos", stripes)
    (tmp_path / "my photos" / "down" / "torn.jpg").write_bytes(b"\xff\xd8 not much of a JPEG")
    assert "part of the data" in cli("train", "my photos", "--out", "my photos/down")[2]
    status, _, err = cli("train", "my photos", "--out", "run", "--epochs", 6, "--batch-size", 8)
    assert status == 0 and "torn.jpg" in err

    for data in ([], ["my photos"]):  # the training folder is scored on what was held out, named or not
        scores = json.loads(cli("evaluate", "run", *data, "--json")[1])
        assert (scores["count"], scores["accuracy"], scores["knn_accuracy"]) == (12, 1, 1)
        assert scores["per_class"]["down"] == {"count": 4, "accuracy": 1, "precision": 1}

    status, out, err = cli("predict", "run", "my photos", "--json", "--top", 2)
    answers = [json.loads(line) for line in out.splitlines()]
    assert status == 1 and "torn.jpg" in err and len(answers) == 61
    torn = answers.pop(40)
    assert torn["path"].endswith("torn.jpg") and torn["error"] and torn["label"] is None
    for answer in answers:
        assert f"{answer['label']}/" in answer["path"]
        assert answer["probability"] == answer["top"][0]["probability"] > answer["top"][1]["probability"]
        assert 0 <= answer["anchor"] < 48 and 0 <= answer["angle"] < np.pi / 2


def test_integer_labels_index_the_runs_classes(cli, stripes, stripes_run):
    np.savez("ints.npz", x=stripes[0][1:3, ::-1, ::-1].copy(), y=[1, 2])
    np.savez("names.npz", x=stripes[0][1:3, ::-1, ::-1].copy(), y=["down", "plain"])
    scores = json.loads(cli("evaluate", stripes_run, "ints.npz", "--json")[1])
    assert [row["count"] for row in scores["per_class"].values()] == [0, 1, 1]
    assert scores == json.loads(cli("evaluate", stripes_run, "names.npz", "--json")[1])


def test_a_spreadsheet_from_training_to_an_update_and_back(cli, stripes, tmp_path):
    (tmp_path / "train").mkdir()
    for k, image in enumerate(stripes[0]):
        Image.fromarray(image).save(f"train/={k}.png")
    for name, wanted in [("train.csv", ["across", "down"]), ("more.csv", ["plain"])]:
        rows = [f"={k};{label};{k % 2}" for k, label in enumerate(stripes[1]) if label in wanted]
        (tmp_path / name).write_text("\n".join(["Picture;Kind;Batch", *rows]))
    columns = ["--file-column", "Picture", "--label-column", "Kind"]
    assert cli("train", "train.csv", "--out", "run", "--epochs", 6, "--batch-size", 8, *columns)[0] == 0
    assert json.loads(cli("evaluate", "run", "--json")[1])["count"] == 8

    status, out, _ = cli("update", "run", "more.csv", "--data-root", "train", "--out", "new", *columns)
    assert status == 0 and "added 16 training and 4 held-out samples; new classes: 'plain'" in out
    assert json.loads(cli("evaluate", "new", "--json")[1])["count"] == 12

    shutil.copy("train/=2.png", "=2.png")
    assert cli("predict", "new", "=2.png", "--csv", "answers.csv")[0] == 0
    with open("answers.csv", encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["path"], row["label"], row["error"]) == ("'=2.png", "plain", "")
    assert "exists already" in cli("predict", "new", "=2.png", "--csv", "train.csv")[2]


def test_image_size_takes_height_and_width(cli, stripes_file):
    assert cli("train", stripes_file, "--out", "run", "--epochs", 1, "--image-size", "8x16")[0] == 0
    assert geolip.load("run").model.preprocessing.shape == (8, 16, 1)


def test_a_windows_code_page_does_not_end_training(cli, stripes, tmp_path):
    save_folder(tmp_path / "data", (stripes[0], np.char.replace(stripes[1], "down", "kočka")))
    (tmp_path / "data" / "plain" / "bad\x1b[2J.jpg").write_bytes(b"x")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as terminal:
        status, _, err = cli("train", "data", "--out", "kočka", "--epochs", 1)
        assert status == cli("evaluate", "kočka", "--mistakes")[0] == 0
    terminal.seek(0)
    assert "ko\\u010dka" in terminal.read() and "bad\\x1b[2J" in err and "\x1b" not in err


def test_inspect_takes_a_run_or_embeddings(cli, stripes_run, tmp_path):
    assert cli("inspect", stripes_run, "--out", "run.html")[0] == 0
    assert "across" in (tmp_path / "run.html").read_text(encoding="utf-8")
    np.save("flat.npy", 1 + 1e-4 * np.random.default_rng(0).normal(size=(200, 32)))
    status, out, _ = cli("inspect", "flat.npy")
    assert status == 0 and "collapsed" in out.lower() and (tmp_path / "report.html").exists()


def test_names_cannot_drive_the_terminal(cli, stripes, stripes_run):
    Image.fromarray(stripes[0][0]).save("\x1b[2J\n衣.png")
    status, out, _ = cli("predict", stripes_run, ".")
    assert status == 0 and "\\x1b[2J\\n衣.png: across" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train missing.npz --out run", "no such file"),
        ("train one.npz --out run", "single class"),
        ("train flat.npz --out run", "shape"),
        ("train note.txt --out run", "note.txt"),
        ("train --out run --size huge", "'small', 'medium', 'base'"),
        ("train --out run --epochs two", "invalid int"),
        ("train --out run --backbone resnet19", "no model"),
        ("train --out done", "--resume"),
        ("train --out done --resume --seed 4", "seed is 4 but was 0"),
        ("train --out run --resume", "no run to resume"),
        ("train --out note.txt", "note.txt"),
        ("train", "--out"),
        ("train --out run --image-size 8by8", "height and width"),
        ("train --out run --class-weight even", "'balanced'"),
        ("update done one.npz --out done", "already holds a run"),
        ("evaluate nowhere", "not a run folder"),
        ("evaluate done one.npz", "'cat'"),
        ("predict done missing.png", "missing.png"),
        ("predict done flat.npz", "shape"),
        ("predict done one.npz --top 0", "top must be"),
        ("export done --out model.pkl", "'.pt2', '.onnx'"),
        ("inspect done --out note.txt", "note.txt"),
        ("inspect one.npz", "shape"),
        ("", "COMMAND"),
    ],
)
def test_a_mistake_is_one_line(cli, stripes, stripes_run, tmp_path, words, message):
    np.savez("one.npz", x=stripes[0], y=["cat"] * 60)
    np.savez("flat.npz", x=np.arange(60), y=stripes[1])
    (tmp_path / "note.txt").write_text("hello")
    shutil.copytree(stripes_run, "done")
    status, out, err = cli(*words.split())
    assert status in (1, 2) and not out
    assert err.startswith("geolip: error: ") and err.count("\n") == 1 and message in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("step", ["fit.new_run", "fit.extract_features", "runs.solve_head"])
def test_ctrl_c_offers_resume_once_there_is_a_run(cli, step):
    np.savez("rows.npz", x=np.random.default_rng(0).normal(size=(20, 4)), y=[0, 1] * 10)
    with patch(f"geolip.train.{step}", side_effect=KeyboardInterrupt):
        status, _, err = cli("train", "rows.npz", "--out", "run")
    resumes = cli("train", "--out", "run", "--resume")[0] == 0
    assert status == 130 and ("--resume" in err) == resumes == (step != "fit.new_run")


@pytest.mark.parametrize("keys", [("embeddings", "labels", "ids"), ("features", "Labels"), ("X", "labels", "ids")])
def test_every_command_reads_the_same_keys(cli, keys):
    x, y = np.repeat(np.eye(2), 10, 0) + np.arange(20)[:, None] / 99, np.repeat(["a", "b"], 10)
    np.savez("e.npz", **dict(zip(keys, (x, y, np.arange(20)), strict=False)))
    assert cli("train", "e.npz", "--out", "run")[0] == cli("evaluate", "run", "e.npz")[0] == 0
    assert [json.loads(line)["label"] for line in cli("predict", "run", "e.npz", "--json")[1].splitlines()] == list(y)
    assert geolip.inspect("e.npz").measures.classes == 2


def test_evaluate_says_what_it_leaves_out(cli, stripes, stripes_file, stripes_run):
    assert "left 48 of 60 samples out of the score, as the run trained" in cli("evaluate", stripes_run, stripes_file)[2]
    assert not cli("evaluate", stripes_run)[2]
    np.savez("parts.npz", x=stripes[0], y=stripes[1], test_x=stripes[0][:, ::-1, ::-1], test_y=stripes[1])
    assert "training part, which is left out" in cli("evaluate", stripes_run, "parts.npz")[2]


def test_the_wrong_folder_gets_the_right_path(cli, stripes, stripes_run, tmp_path):
    save_folder(tmp_path / "more", (stripes[0][:4], ["tulips"] * 4))
    assert "give its parent, 'more'" in cli("update", stripes_run, "more/tulips", "--out", "run")[2]
    assert "unknown class 'tulips' in the data to score" in cli("evaluate", stripes_run, "more")[2]
    for folder in "more", "more/tulips":
        (tmp_path / folder / "labels.csv").write_text("file,label")
        assert f"give that file: '{folder}/labels.csv'" in cli("train", folder, "--out", "run")[2]


def test_help_does_not_load_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "geolip", "train", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "--recipe" in done.stdout
    assert "torch" not in done.stderr


def test_a_run_with_no_mistakes_that_loses_its_metrics_and_then_its_data(cli, tmp_path):
    np.savez("rows.npz", x=np.repeat(np.eye(2), 10, 0) + np.arange(20)[:, None] / 99, y=np.repeat([0, 1], 10))
    assert cli("train", "rows.npz", "--out", "run")[0] == 0
    assert cli("evaluate", "run", "--csv")[1] == "path,label,answer,probability\n"
    assert "--resume" not in cli("update", "run", "rows.npz", "--out", "run")[2]
    (tmp_path / "run/metrics.jsonl").unlink()
    assert cli("train", "--out", "run", "--resume")[:2] == (0, "no recorded score; the run is in run\n")
    shutil.move("rows.npz", "moved.npz")
    assert "has moved, name the data" in cli("evaluate", "run")[2]
    assert cli("evaluate", "run", "moved.npz")[0] == 0
