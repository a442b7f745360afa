import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.export.passes import move_to_device_pass

import geolip
from geolip.train import export as deploy

GUIDES = Path(__file__).parents[1] / "nbs" / "guides"


def outputs(run, samples, name="logits"):
    return run.model(torch.tensor(samples))[name].detach().numpy()


def test_a_pt2_file_runs_without_geolip(stripes, stripes_run, tmp_path):
    run, samples = geolip.load(stripes_run, device="cpu"), stripes[0][..., None]
    geolip.export(stripes_run, tmp_path / "model.pt2")
    np.save(tmp_path / "x.npy", samples)
    script = """
import sys, numpy, torch
sys.modules["geolip"] = None
model, x = torch.export.load("model.pt2").module(), torch.tensor(numpy.load("x.npy"))
numpy.save("y.npy", torch.cat([model(x[:1])[0], model(x[1:])[0]]).detach())
numpy.save("familiarity.npy", model(x)[1].detach())
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), outputs(run, samples), atol=1e-4)
    np.testing.assert_allclose(np.load(tmp_path / "familiarity.npy"), outputs(run, samples, "familiarity"), atol=1e-4)
    assert str(Path(geolip.__file__).parent).encode() not in (tmp_path / "model.pt2").read_bytes()
    with pytest.raises(FileExistsError):
        geolip.export(run, tmp_path / "model.pt2")


@pytest.mark.parametrize("kind", ["images", pytest.param("tethered rows", marks=pytest.mark.slow), "linear", "anchors"])
def test_onnxruntime_agrees(stripes, stripes_run, tmp_path, kind):
    if kind == "images":
        run, samples = geolip.load(stripes_run, device="cpu"), stripes[0][..., None]
    else:
        samples = 1e9 + stripes[0].reshape(60, -1).astype(float)
        options = {"gate": "tether"} if kind == "tethered rows" else {"head": kind}
        run = geolip.fit((samples, stripes[1]), epochs=10, progress=False, device="cpu", **options)
    geolip.export(run, tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert str(Path(geolip.__file__).parent).encode() not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    notes = json.loads(session.get_modelmeta().custom_metadata_map["geolip.json"])
    assert notes["classes"] == run.classes and geolip.Preprocessing(**notes["preprocessing"]) == run.model.preprocessing
    logits, familiarity = session.run(None, {"samples": samples})
    answers = run.predict(samples)
    np.testing.assert_allclose(torch.tensor(logits).softmax(1).amax(1), [a["probability"] for a in answers], atol=1e-3)
    np.testing.assert_allclose(familiarity, [a["familiarity"] for a in answers], atol=1e-3)
    assert notes["threshold"] == run.model.threshold
    for n in (1, 60):
        np.testing.assert_allclose(
            session.run(["logits"], {"samples": samples[:n]})[0], outputs(run, samples[:n]), atol=1e-3
        )


@pytest.mark.parametrize("errors", [(0.1, 0), (0, 0.1)])
def test_a_file_that_disagrees_is_not_written(stripes, tmp_path, monkeypatch, errors):
    def faulty(program, path, notes):
        exported = deploy._write_pt2(program, path, notes)
        return lambda samples: [output + error for output, error in zip(exported(samples), errors, strict=True)]

    monkeypatch.setitem(deploy._WRITERS, ".pt2", faulty)
    with pytest.raises(ValueError, match="differ"):
        geolip.export(geolip.fit(stripes, head="linear", epochs=1, progress=False), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_weights_that_one_onnx_file_cannot_hold_are_refused(stripes_run, tmp_path):
    run = geolip.load(stripes_run, device="cpu")
    run.model.backbone.register_buffer("ballast", torch.zeros(1).expand(2**29))  # 2 GiB, in four bytes of memory
    with pytest.raises(ValueError, match=r"2\.1 GB.*\.pt2"):
        geolip.export(run, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_run_of_an_earlier_format_exports_and_can_be_moved(tmp_path):
    run = geolip.load(Path(__file__).parent / "fixtures" / "format_1" / "images", device="cpu")
    geolip.export(run, tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2", extra_files=(files := {"geolip.json": ""}))
    notes = json.loads(files["geolip.json"])
    assert notes["threshold"] is None and "size" not in notes  # it crops, so a plain resize would be wrong
    samples = torch.zeros(2, *notes["preprocessing"]["shape"], dtype=torch.uint8, device="meta")
    assert move_to_device_pass(program, "meta").module()(samples)[0].is_meta


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_guides_snippet_gives_our_answers_without_geolip(tmp_path, mode):
    for k, path in enumerate(sorted(GUIDES.glob("flowers/*/0[0-5].jpg"))):
        (folder := tmp_path / "photos" / path.parent.name).mkdir(parents=True, exist_ok=True)
        (exif := Image.Exif())[0x0112] = 6 if k % 2 else 1  # every other one is stored on its side
        Image.open(path).convert(mode).save(folder / f"private_{k}.jpg", exif=exif)
    paths = sorted(tmp_path.glob("photos/*/*.jpg"))
    labels = [len(path.parent.name) for path in paths]
    options = {"backbone": torch.nn.Conv2d(len(mode), 16, 8, 8), "image_size": (24, 40), "progress": False}
    run = geolip.fit((paths, labels), tmp_path / "run", device="cpu", **options)
    geolip.export(run, tmp_path / "flowers.onnx")
    written = (tmp_path / "flowers.onnx").read_bytes()
    assert b"private_" not in written and run.features[0].x[0].tobytes() not in written

    cells = ["".join(cell["source"]) for cell in json.loads((GUIDES / "06_shipping.ipynb").read_bytes())["cells"]]
    imports, snippet = (next(c for c in cells if mark in c) for mark in ("import onnxruntime", "InferenceSession("))
    assert len([line for line in f"{imports}\n{snippet}".splitlines() if line]) <= 10
    script = f"""
import shutil, sys
sys.modules["geolip"] = sys.modules["torch"] = None
for path in sys.argv[1:]:
    shutil.copy(path, "photo.jpg")
    exec({imports!r})
    exec({snippet!r})
    print(familiarity[0])
"""
    done = subprocess.run([sys.executable, "-c", script, *paths], cwd=tmp_path, check=True, capture_output=True)
    lines, answers = done.stdout.decode().splitlines(), run.predict(paths)
    assert lines[::2] == [f"{answer['label']} {answer['unfamiliar']}" for answer in answers]
    np.testing.assert_allclose(np.array(lines[1::2], float), [answer["familiarity"] for answer in answers], atol=1e-3)
