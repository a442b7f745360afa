import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import geolip
from geolip.train.ranks import Ranks, pick_device


def torchrun(*args):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *launcher, "--local-addr=127.0.0.1", *args],
        env=env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes(stripes, tmp_path):
    x, y = stripes
    wrong = np.roll(y[:7], 1)  # an odd number of held-out images, some mislabelled: one counted twice would show
    np.savez(tmp_path / "data.npz", train_x=x[7:], train_y=y[7:], test_x=x[:7], test_y=[*y[:4], *wrong[4:]])
    printed = torchrun(Path(__file__).with_name("ranks_worker.py"), tmp_path, tmp_path / "data.npz")
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))

    for views in (1, 2):
        assert first[f"whole {views}"]["1.constellation.anchors"].norm() > 0.01
        for found in (first, second):
            torch.testing.assert_close(found[f"shared {views}"], found[f"whole {views}"], atol=2e-5, rtol=1e-3)

    assert first["state"]["model"]["head.magnitude.bias"].any()
    for other in (second["state"], first["resumed"], second["resumed"]):
        for part in ("model", "adam", "muon", "pushing"):
            torch.testing.assert_close(other[part], first["state"][part], rtol=0, atol=0)

    run = geolip.load(tmp_path / "run", device="cpu")
    assert [epoch["skipped"] for epoch in run.history] == [1, 0, 0]
    scores = run.evaluate()
    assert 0 < scores["accuracy"] < 1
    for name in ("accuracy", "knn_accuracy", "effective_rank"):
        assert run.history[-1][name] == pytest.approx(scores[name], rel=1e-4)
    assert printed.count("epoch 1/3") == 1

    for name, backbone in [("trained", None), ("frozen", torch.nn.Flatten())]:
        solved = geolip.load(tmp_path / name, backbone=backbone, device="cpu").model
        assert isinstance(solved.head, geolip.AnchorHead)
        for found in (first, second):
            torch.testing.assert_close(found[name], solved(torch.tensor(x[:7, ..., None]))["logits"])


@pytest.fixture
def accelerator(monkeypatch):
    """Have PyTorch report two devices of the kind that is asked for."""

    def pretend(kind):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)

    return pretend


@pytest.mark.parametrize(("kind", "default"), [("cuda", "cuda"), ("mps", "cpu"), ("xpu", "cpu")])
def test_any_accelerator_that_torch_reports_is_accepted(accelerator, kind, default):
    accelerator(kind)
    assert [str(pick_device(name)) for name in (None, kind, f"{kind}:1")] == [default, kind, f"{kind}:1"]
    with pytest.raises(ValueError, match=f"cpu, {kind}, {kind}:0, {kind}:1 on this machine"):
        pick_device(f"{kind}:2")


@pytest.mark.parametrize(("device", "local_rank"), [("cuda:1", "0"), ("cuda", "1")])
def test_a_ranks_device_is_current_before_the_group_is_made(accelerator, monkeypatch, device, local_rank):
    accelerator("cuda")
    calls = []
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "2", "LOCAL_RANK": local_rank})
    monkeypatch.setattr(torch.accelerator, "set_device_index", calls.append)
    for name, stand_in in {"init_process_group": calls.append, "get_rank": int, "get_world_size": int}.items():
        monkeypatch.setattr(torch.distributed, name, stand_in)
    Ranks.join(device)
    assert calls == [torch.device("cuda:1"), "nccl"]


def test_float64_rows_are_standardised_before_they_reach_the_device():
    x = 1e12 + np.random.default_rng(0).normal(size=(40, 4))
    model = geolip.fit((x, np.arange(40) % 2), device="cpu", progress=False).model.place(torch.device("meta"))
    assert not [name for name, t in model.state_dict().items() if t.is_meta and t.dtype == torch.float64]
    assert model.features(torch.tensor(x)).is_meta and model.features(torch.tensor(x)).dtype == torch.float32


@pytest.mark.slow
def test_the_command_line_under_torchrun(stripes_file, tmp_path):
    printed = torchrun(
        "-m", "geolip", "train", stripes_file, "--out", tmp_path, "--epochs=6", "--batch-size=8", "--device=cpu"
    )
    assert "2 x cpu" in printed and printed.count("held-out accuracy") == 1
    assert geolip.load(tmp_path).evaluate()["accuracy"] == 1
