import errno
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import geolip
from geolip.train.recipes import RECIPES
from geolip.train.trainer import Trainer

BUSY = replace(RECIPES["tuned"], push_every=2, push_buffer=40, shift=0.2)
OPTIONS = {
    "epochs": 2,
    "batch_size": 16,
    "gate": "tether",
    "flip": True,
    "recipe": BUSY,
    "progress": False,
    "device": "cpu",
}


class Killed(BaseException):
    pass


def assert_same_run(a, b):
    first, second = (load_file(folder / "model.safetensors") for folder in (a, b))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not (b / "checkpoint.safetensors").exists() and (b / "curves.png").exists()
    assert not list(b.glob(".partial*"))


def timeless(run):
    return [epoch | {"seconds": 0} for epoch in run.history], run.gate_history


def interrupt_at(patch, step):
    advance = Trainer.advance

    def advance_and_interrupt(self):
        if self.step == step:
            signal.raise_signal(signal.SIGINT)
        advance(self)

    patch.setattr(Trainer, "advance", advance_and_interrupt)


@pytest.fixture(scope="module")
def unbroken(stripes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    geolip.fit(stripes, folder, **OPTIONS)
    return folder


@pytest.mark.parametrize("step", [0, 2, 3])
def test_ctrl_c_saves_and_the_rest_is_bit_identical(stripes, unbroken, tmp_path, monkeypatch, step):
    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"step {step + 1} of 6.*--resume"):
        interrupt_at(patch, step)
        geolip.fit(stripes, tmp_path, **OPTIONS)
    assert signal.getsignal(signal.SIGINT) is handler
    run = geolip.fit(stripes, tmp_path, resume=True, progress=False, device="cpu")
    assert_same_run(unbroken, tmp_path)
    assert timeless(run) == timeless(geolip.load(unbroken))


@pytest.mark.parametrize(
    "name", ["config.json", "checkpoint.safetensors", "model.safetensors", "metrics.jsonl", "curves.png"]
)
@pytest.mark.parametrize("late", [False, True])
def test_death_in_the_middle_of_any_save(stripes, unbroken, tmp_path, monkeypatch, name, late):
    rename, epochs = Path.replace, []

    def die(scratch, target):
        if target.name == name and (epochs or not late or name == "config.json"):
            raise Killed
        return rename(scratch, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", die)
        geolip.fit(stripes, tmp_path, on_epoch=epochs.append, **OPTIONS)
    (tmp_path / f".partial-{name}").write_bytes(b"half a file")  # what a real kill leaves
    run = geolip.fit(stripes, tmp_path, resume=True, **OPTIONS)
    assert_same_run(unbroken, tmp_path)
    assert timeless(run) == timeless(geolip.load(tmp_path)) == timeless(geolip.load(unbroken))


@pytest.mark.parametrize("name", ["features.npz", "similar.json", "model.safetensors", "curves.png"])
@pytest.mark.parametrize("rows", [False, True])
def test_death_while_a_solved_head_is_saved(stripes, tmp_path, monkeypatch, name, rows):
    data = (stripes[0].reshape(60, -1), stripes[1]) if rows else stripes
    options = {"progress": False, "device": "cpu"} | ({} if rows else {"epochs": 2, "batch_size": 16})
    whole, rename, solved, solve = geolip.fit(data, tmp_path / "a", **options), Path.replace, [], geolip.Run.solve

    def die(scratch, target):
        if target.name == name and solved:
            raise Killed
        return rename(scratch, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", die)
        patch.setattr(geolip.Run, "solve", lambda *args: solved.append(1) or solve(*args))
        geolip.fit(data, tmp_path / "b", **options)
    for _ in range(2):  # the second time it is finished
        run = geolip.fit(data, tmp_path / "b", resume=True, **options)
        assert_same_run(tmp_path / "a", tmp_path / "b")
        assert timeless(run) == timeless(whole) and run.predict(data[0]) == whole.predict(data[0])


def test_a_full_disk_names_the_file_and_the_way_on(stripes, unbroken, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"checkpoint.safetensors: No space.*--resume"):
        geolip.fit(stripes, tmp_path, on_epoch=lambda _: patch.setattr(os, "fsync", full), **OPTIONS)
    geolip.fit(stripes, tmp_path, resume=True, **OPTIONS)
    assert_same_run(unbroken, tmp_path)


@pytest.mark.parametrize(("fine_tune", "head"), [(False, "geolip"), (True, "geolip"), (True, "anchors")])
def test_resuming_with_a_backbone_of_ones_own(stripes, tmp_path, monkeypatch, fine_tune, head):
    def backbone():
        return nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(0.1))

    options = {
        "backbone": backbone(),
        "fine_tune": fine_tune,
        "head": head,
        "epochs": 2,
        "batch_size": 16,
        "progress": False,
        "device": "cpu",
    }
    geolip.fit(stripes, tmp_path / "a", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 3)
        geolip.fit(stripes, tmp_path / "b", **options)
    geolip.fit(stripes, tmp_path / "b", resume=True, **options | {"backbone": backbone()})
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 3}, "epochs is 3 but was 2"),
        ({"seed": 1, "gate": "cold"}, "seed is 1 but was 0"),
        ({"recipe": replace(BUSY, weight_decay=0.5)}, "weight_decay is 0.5 but was"),
        ({"backbone": "resnet18"}, "backbone is 'resnet18' but was 'quick'"),
    ],
)
def test_other_settings_are_refused(stripes, unbroken, change, message):
    with pytest.raises(ValueError, match=message):
        geolip.fit(stripes, unbroken, resume=True, **change)


def test_other_data_is_refused(stripes, unbroken, tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        interrupt_at(monkeypatch, 1)
        geolip.fit(stripes, tmp_path, **OPTIONS)
    x, y = stripes
    touched = x.copy()
    touched[7, 3, 3] ^= 1
    for folder in (unbroken, tmp_path):
        for data, message in [((touched, y), "have changed"), ((x[:50], y[:50]), "50 samples but had 60")]:
            with pytest.raises(ValueError, match=message):
                geolip.fit(data, folder, resume=True)
    with pytest.raises(ValueError, match="pass the data"):
        geolip.fit(None, tmp_path, resume=True)


@pytest.mark.parametrize("with_data", [True, False])
def test_resuming_a_finished_run_changes_nothing(stripes, unbroken, with_data):
    stamp = (unbroken / "model.safetensors").stat().st_mtime_ns
    assert len(geolip.fit(stripes if with_data else None, unbroken, resume=True, **OPTIONS).history) == 2
    assert (unbroken / "model.safetensors").stat().st_mtime_ns == stamp


def test_a_finished_run_resumes_when_its_data_and_transform_are_gone(stripes, tmp_path):
    np.savez(path := tmp_path / "data.npz", x=stripes[0], y=stripes[1])
    run = geolip.fit(path, tmp_path / "run", epochs=1, transform=lambda image: image, progress=False)
    path.unlink()
    assert geolip.fit(out=tmp_path / "run", resume=True).predict(stripes[0]) == run.predict(stripes[0])


def test_a_trained_run_that_was_never_solved_is_not_finished(stripes, tmp_path, monkeypatch):
    def die(*_):
        raise Killed

    monkeypatch.setattr(geolip.Run, "solve", die)
    with pytest.raises(Killed):
        geolip.fit(stripes, tmp_path, epochs=1, progress=False)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="is unfinished"):
        geolip.fit(out=tmp_path, resume=True)


def test_a_lost_or_damaged_checkpoint_is_named(stripes, tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        interrupt_at(monkeypatch, 1)
        geolip.fit(stripes, tmp_path, **OPTIONS)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"half a file")
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        geolip.fit(stripes, tmp_path, resume=True)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="is unfinished"):
        geolip.fit(stripes, tmp_path, resume=True)


@pytest.mark.slow
def test_a_real_process_interrupted_and_then_killed(stripes_file, tmp_path):
    def start(folder, *more):
        command = [sys.executable, "-u", "-m", "geolip", "train", "--out", tmp_path / folder, "--device", "cpu", *more]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def stop_after_two_epochs(process, number):
        for _ in range(4):
            process.stdout.readline()
        os.kill(process.pid, number)
        return process.communicate()[1], process.returncode

    options = [stripes_file, "--epochs", "20", "--batch-size", "8"]
    start("a", *options).communicate()
    errors, status = stop_after_two_epochs(start("b", *options), signal.SIGINT)
    assert status == 130 and errors.count("\n") == 1 and "--resume" in errors
    assert stop_after_two_epochs(start("b", "--resume"), signal.SIGKILL)[1] == -signal.SIGKILL
    assert "resumed at step" in start("b", "--resume").communicate()[0]
    assert_same_run(tmp_path / "a", tmp_path / "b")
