import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris, load_wine
from torch import nn
from torch.utils.data import TensorDataset

import geolip
from geolip.train.recipes import RECIPES
from geolip.train.trainer import Trainer

QUICK = {"progress": False, "device": "cpu"}


def test_a_run_learns_and_records_every_epoch(stripes, tmp_path):
    geolip.fit(stripes, tmp_path, head="geolip", epochs=6, batch_size=8, **QUICK)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4, 5, 6]
    last = lines[-1]
    assert last["accuracy"] == last["knn_accuracy"] == 1
    assert last["loss"] == pytest.approx(last["external"] + last["geometric"] + last["internal"])
    assert last["cv"] > 0 and 3 <= last["anchors_in_use"] <= 12
    assert last["val_loss"] < lines[0]["val_loss"] and last["lr"] < lines[0]["lr"] / 100
    assert lines[0]["lr"] == pytest.approx(3e-3 * (1 + np.cos(np.pi * 3 / 34)) / 2)  # step 5 of 36, after 2 of warm-up
    files = {path.name for path in tmp_path.iterdir()} - {".lock"}
    assert files == {"config.json", "model.safetensors", "metrics.jsonl", "curves.png", "seen.safetensors"}


def test_metrics_are_on_disk_as_each_epoch_ends(stripes, tmp_path):
    seen = []
    geolip.fit(
        stripes, tmp_path, epochs=2, on_epoch=lambda _: seen.append((tmp_path / "metrics.jsonl").read_text()), **QUICK
    )
    assert [text.count("\n") for text in seen] == [1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recipe": "published"},
        {"head": "linear", "recipe": "published"},
        {"gate": "tether"},
        {"head": "geolip", "recipe": replace(RECIPES["tuned"], push="gru", push_every=2, core={"flow_steps": 2})},
    ],
)
def test_a_loaded_run_predicts_exactly_what_was_trained(stripes, tmp_path, options):
    run = geolip.fit(stripes, tmp_path, epochs=2, batch_size=16, **options, **QUICK)
    loaded = geolip.load(tmp_path, device="cpu")
    assert loaded.predict(stripes[0]) == run.predict(stripes[0])
    assert (loaded.history, loaded.gate_history) == (run.history, run.gate_history)
    assert bool(run.gate_history) == ("gate" in options)


def test_the_push_runs_and_reaches_magnitude_flow(stripes):
    for push in ("momentum", None):
        run = geolip.fit(
            stripes,
            head="geolip",
            epochs=2,
            batch_size=16,
            recipe=replace(RECIPES["tuned"], push=push, push_every=2),
            **QUICK,
        )
        assert bool(run.model.head.magnitude.bias.any()) == (push is not None)


def test_tethered_relays_wake_up_within_the_run(stripes):
    for history in geolip.fit(stripes, epochs=4, batch_size=8, gate="tether", **QUICK).gate_history.values():
        assert history["floor"][0] == 1 and history["floor"][-1] < 0.1
        assert 0.2 < history["opening"][-1] < 0.8


def test_the_seed_alone_decides_and_the_callers_random_state_is_kept(stripes):
    weights = []
    for outside, seed in [(1, 0), (2, 0), (1, 1)]:
        state = torch.manual_seed(outside).get_state()
        weights.append(geolip.fit(stripes, head="geolip", epochs=1, seed=seed, **QUICK).model.head.bridge.weight)
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])


@pytest.mark.parametrize(("n", "batch_size"), [(17, 16), (5, 64), (3, 2)])
@pytest.mark.parametrize("head", ["anchors", "geolip", "linear"])
def test_a_last_batch_of_one_and_data_smaller_than_a_batch(stripes, n, batch_size, head):
    x, y = stripes
    data = {"train_x": x[:n], "train_y": y[:n], "test_x": x[:1], "test_y": y[:1]}
    (epoch,) = geolip.fit(data, epochs=1, batch_size=batch_size, head=head, **QUICK).history
    assert epoch["skipped"] == 0 and epoch["loss"] > 0 and epoch["knn_accuracy"] is None


def test_a_run_of_five_steps_is_not_undone_by_stale_batch_norm_statistics():
    sample = geolip.load_data().val
    x, y = (a[np.isin(sample.y, [1, 8])] for a in (sample.x, sample.y))
    data = {"train_x": x[:50], "train_y": y[:50], "test_x": x[50:150], "test_y": y[50:150]}
    assert geolip.fit(data, epochs=5, **QUICK).history[-1]["accuracy"] > 0.9


def test_a_dataset_trains_like_its_arrays(stripes):
    x, y = stripes[0], np.arange(60) % 3
    dataset = TensorDataset(torch.tensor(x[:, None] / 255).float(), torch.tensor(y))
    first, second = (geolip.fit(data, epochs=1, **QUICK).predict(x) for data in (dataset, (x, y)))
    assert first == second


@pytest.mark.parametrize(("load", "scale", "offset"), [(load_iris, 1e-8, 0), (load_wine, 1e6, 1e12)])
@pytest.mark.parametrize("options", [{}, {"head": "geolip", "epochs": 30}])
def test_rows_of_any_scale_with_gaps_in_their_labels(load, scale, offset, options):
    x, y = load(return_X_y=True)
    x, y = x * scale + offset, np.array([3, 70, 11])[y]
    run = geolip.fit((x, y), **options, **QUICK)
    assert run.history[-1]["accuracy"] >= 0.9
    assert np.mean([answer["label"] for answer in run.predict(x)] == y) > 0.9


def poison(monkeypatch, when, value=torch.nan):
    learn = Trainer.learn
    monkeypatch.setattr(Trainer, "learn", lambda self, x, y: learn(self, x * value if when(self.step) else x, y))


@pytest.mark.parametrize("value", [torch.nan, 1e30])  # the second overflows BatchNorm's variance but not the loss
def test_one_bad_batch_is_skipped_and_counted(stripes, monkeypatch, value):
    poison(monkeypatch, lambda step: step == 3, value)
    recipe = replace(RECIPES["tuned"], push_every=2)
    run = geolip.fit(stripes, epochs=2, batch_size=8, gate="tether", recipe=recipe, **QUICK)
    assert [epoch["skipped"] for epoch in run.history] == [1, 0]
    assert all(t.isfinite().all() for t in run.model.state_dict().values())


def test_a_run_that_keeps_diverging_stops_with_its_last_good_state(stripes, tmp_path, monkeypatch):
    poison(monkeypatch, lambda step: step >= 24)
    good = []
    with pytest.raises(FloatingPointError, match=r"diverged.*last good state"):
        geolip.fit(
            stripes,
            tmp_path,
            epochs=5,
            batch_size=2,
            on_epoch=lambda run: good.append(run.predict(stripes[0])),
            **QUICK,
        )
    assert geolip.load(tmp_path, device="cpu").predict(stripes[0]) == good[0]


def test_an_absurd_learning_rate_leaves_a_model_that_answers(stripes, tmp_path):
    with pytest.raises(FloatingPointError, match="lower lr"):
        geolip.fit(stripes, tmp_path, epochs=30, lr=1e12, **QUICK)
    assert len(geolip.load(tmp_path).predict(stripes[0])) == 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"recipe": "fast"}, "'tuned', 'published'"),
        ({"head": "linear", "gate": "tether"}, "no relays"),
        ({"fine_tune": True}, "needs a backbone"),
        ({"backbone": nn.Flatten(), "flip": True, "head": "geolip"}, "nothing to mirror"),
        ({"backbone": nn.Conv2d(1, 4, 3).requires_grad_(False), "fine_tune": True}, "trainable parameters"),
        ({"flip": "no"}, "flip must be"),
        ({"backbone": 3}, "timm model's name"),
        ({"device": "gpu"}, "device must be one of cpu"),
        ({"holdout": 0}, "frozen backbone"),
        ({"head": "anchors", "gate": "tether"}, "no relays"),
        ({"head": "linear", "class_weight": "balanced"}, "for the anchors head"),
        ({"class_weight": {"cat": 2}}, "'across'"),
        ({"learning_rate": 0.1}, "'lr'"),
    ],
)
def test_a_mistake_leaves_no_run_behind(stripes, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        geolip.fit(stripes, tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run" / "config.json").exists()


def test_a_folder_in_use_is_refused(stripes, tmp_path):
    def intrude(run):
        if len(run.history) == 1:
            with pytest.raises(FileExistsError, match="another process"):
                geolip.fit(stripes, tmp_path, resume=True, **QUICK)

    geolip.fit(stripes, tmp_path, epochs=2, on_epoch=intrude, **QUICK)
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="--resume"):
        geolip.fit(stripes, tmp_path, **QUICK)
    assert (tmp_path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("base", RECIPES)
def test_one_loss_option_leaves_the_rest(stripes, base):
    changed = replace(RECIPES[base], loss={"label_smoothing": 0.3})
    first, second = (
        geolip.fit(stripes, head="geolip", recipe=recipe, epochs=1, **QUICK).history[0] for recipe in (base, changed)
    )  # a single step, from the same start
    assert first["external"] != second["external"]
    assert (first["geometric"], first["internal"]) == (second["geometric"], second["internal"])


def test_running_out_of_device_memory_is_one_line(stripes, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")

    monkeypatch.setattr(Trainer, "learn", exhausted)
    with pytest.raises(MemoryError, match=r"^the device is out of memory.*smaller --batch-size.*$"):
        geolip.fit(stripes, **QUICK)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_run_trained_on_cuda_loads_on_the_cpu(stripes, tmp_path):
    run = geolip.fit(stripes, tmp_path, epochs=12, batch_size=8, gate="tether", progress=False)
    assert run.model.device.type == "cuda"
    assert geolip.load(tmp_path, device="cpu").evaluate(stripes)["accuracy"] == 1
