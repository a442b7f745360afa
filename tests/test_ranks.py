import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import geolip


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
        for part in ("model", "moments", "pushing"):
            torch.testing.assert_close(other[part], first["state"][part], rtol=0, atol=0)

    run = geolip.load(tmp_path / "run", device="cpu")
    assert [epoch["skipped"] for epoch in run.history] == [1, 0, 0]
    scores = run.evaluate()
    assert 0 < scores["accuracy"] < 1
    for name in ("accuracy", "knn_accuracy", "effective_rank"):
        assert run.history[-1][name] == pytest.approx(scores[name], rel=1e-4)
    assert printed.count("epoch 1/3") == 1


@pytest.mark.slow
def test_the_command_line_under_torchrun(stripes_file, tmp_path):
    printed = torchrun(
        "-m", "geolip", "train", stripes_file, "--out", tmp_path, "--epochs=6", "--batch-size=8", "--device=cpu"
    )
    assert "2 x cpu" in printed and printed.count("held-out accuracy") == 1
    assert geolip.load(tmp_path).evaluate()["accuracy"] == 1
