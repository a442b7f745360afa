import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import geolip
from geolip.train import export as deploy


def logits(run, samples):
    return run.model(torch.tensor(samples))["logits"].detach().numpy()


def test_a_pt2_file_runs_without_geolip(stripes, stripes_run, tmp_path):
    run, samples = geolip.load(stripes_run, device="cpu"), stripes[0][..., None]
    geolip.export(stripes_run, tmp_path / "model.pt2")
    np.save(tmp_path / "x.npy", samples)
    script = """
import sys, numpy, torch
sys.modules["geolip"] = None
model, x = torch.export.load("model.pt2").module(), torch.tensor(numpy.load("x.npy"))
numpy.save("y.npy", torch.cat([model(x[:1]), model(x[1:])]).detach())
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), logits(run, samples), atol=1e-4)
    assert str(Path(geolip.__file__).parent).encode() not in (tmp_path / "model.pt2").read_bytes()
    with pytest.raises(FileExistsError):
        geolip.export(run, tmp_path / "model.pt2")


@pytest.mark.parametrize("kind", ["images", pytest.param("tethered rows", marks=pytest.mark.slow), "linear"])
def test_onnxruntime_agrees(stripes, stripes_run, tmp_path, kind):
    if kind == "images":
        run, samples = geolip.load(stripes_run, device="cpu"), stripes[0][..., None]
    else:
        samples = 1e9 + stripes[0].reshape(60, -1).astype(float)
        options = {"head": "linear"} if kind == "linear" else {"gate": "tether"}
        run = geolip.fit((samples, stripes[1]), epochs=10, progress=False, device="cpu", **options)
    geolip.export(run, tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert str(Path(geolip.__file__).parent).encode() not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["geolip.json"])["classes"] == run.classes
    for n in (1, 60):
        np.testing.assert_allclose(
            session.run(["logits"], {"samples": samples[:n]})[0], logits(run, samples[:n]), atol=1e-3
        )


def test_a_file_that_disagrees_is_not_written(stripes, tmp_path, monkeypatch):
    def faulty(program, path, notes):
        exported = deploy._write_pt2(program, path, notes)
        return lambda samples: exported(samples) + 0.1

    monkeypatch.setitem(deploy._WRITERS, ".pt2", faulty)
    with pytest.raises(ValueError, match="differ"):
        geolip.export(geolip.fit(stripes, head="linear", epochs=1, progress=False), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())
