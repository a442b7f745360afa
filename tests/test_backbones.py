import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import geolip
from geolip.train.backbones import DEFAULT_BACKBONE, DEFAULT_SIZE
from geolip.train.evaluation import extract

QUICK = {"epochs": 3, "batch_size": 8, "progress": False, "device": "cpu"}
WHOLE_FRAME = {"crop_pct": 1.0, "crop_mode": "squash"}
FLOWERS = sorted(Path(__file__).parents[1].glob("nbs/guides/flowers/*/0[0-5].jpg"))


def convnet():
    return nn.Sequential(nn.Conv2d(1, 12, 3), nn.BatchNorm2d(12), nn.ReLU())


@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_module_of_ones_own(stripes, tmp_path, fine_tune):
    mine, rows = convnet(), []
    original = {name: value.clone() for name, value in mine.state_dict().items()}
    mine.register_forward_hook(lambda _, inputs, out: rows.append(len(out)))
    run = geolip.fit(stripes, tmp_path, backbone=mine, fine_tune=fine_tune, **QUICK)
    assert fine_tune or sum(rows) == 2 + 60  # two to measure its width, then each image once
    assert run.history[-1]["accuracy"] == run.evaluate(stripes)["accuracy"] == 1

    torch.testing.assert_close(mine.state_dict(), original, rtol=0, atol=0)
    for name in ("0.weight", "1.running_mean"):
        assert torch.equal(run.model.backbone.state_dict()[name], original[name]) != fine_tune

    assert geolip.load(tmp_path, backbone=convnet(), device="cpu").predict(stripes[0]) == run.predict(stripes[0])
    with pytest.raises(ValueError, match="pass backbone="):
        geolip.load(tmp_path)
    with pytest.raises(ValueError, match="does not fit"):
        geolip.load(tmp_path, backbone=nn.Conv2d(1, 12, 3))


@pytest.mark.slow
def test_resnet18_has_timms_features_and_loads_offline(tmp_path):
    sample = geolip.load_data()
    for k in np.flatnonzero(np.isin(sample.val.y, [1, 8]))[:40]:
        folder = tmp_path / "photos" / sample.classes[sample.val.y[k]]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(sample.val.x[k, ..., 0]).resize((300, 260)).save(photo := folder / f"{k}.png")
    run = geolip.fit(tmp_path / "photos", tmp_path / "run", backbone="resnet18.a1_in1k", **QUICK)
    assert run.history[-1]["accuracy"] == 1

    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet) | WHOLE_FRAME)
    expected = resnet(transform(Image.open(photo).convert("RGB"))[None])
    ours = run.model.features(torch.tensor(run.model.preprocessing.read(photo)[None]))
    assert torch.cosine_similarity(ours, expected) > 0.999

    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "geolip", "predict", tmp_path / "run", photo, "--json", "--device", "cpu"]
    answer = json.loads(subprocess.run(command, env=offline, capture_output=True, check=True).stdout)
    assert answer["probability"] == pytest.approx(run.predict(photo)[0]["probability"], abs=1e-5)


def test_photos_get_the_default_backbone_unless_told_otherwise():
    data = FLOWERS, [path.parent.name for path in FLOWERS]
    run = geolip.fit(data, progress=False, device="cpu")
    assert (run.model.config.backbone, run.model.preprocessing.shape[:2]) == (DEFAULT_BACKBONE, DEFAULT_SIZE)
    others = [path.with_name(f"2{path.name[1:]}") for path in FLOWERS]
    answers = run.predict(others)
    assert np.mean([answer["label"] for answer in answers] == np.array(data[1])) >= 0.8
    assert run.predict(others[3])[0]["probability"] == pytest.approx(answers[3]["probability"], abs=5e-3)
    assert not geolip.fit(data, backbone="none", **QUICK).model.config.pretrained


def test_photos_saved_with_16_bits_give_the_same_run(tmp_path):
    paths, runs = FLOWERS[:3] + FLOWERS[-3:], []
    for scale in np.uint8(1), np.uint16(257):
        files = [tmp_path / f"{scale}-{k}.png" for k in range(6)]
        for path, file in zip(paths, files, strict=True):
            dim = np.asarray(Image.open(path).convert("L").resize((128, 128))) // 2 + 20
            Image.fromarray(dim * scale).save(file)
        runs.append(geolip.fit((files, [path.parent.name for path in paths]), progress=False, device="cpu"))
    assert runs[1].model.config.backbone == DEFAULT_BACKBONE
    np.testing.assert_array_equal(runs[0].features[0].x, runs[1].features[0].x)


def test_a_module_gets_the_size_that_suits_it(tmp_path, caplog):
    data = FLOWERS, [path.parent.name for path in FLOWERS]
    vit = timm.create_model("vit_tiny_patch16_224", img_size=96, depth=1)
    for size, shape in [(None, (96, 96, 3)), ((32, 70), (32, 64, 3))]:
        run = geolip.fit(data, folder := tmp_path / str(shape[0]), backbone=vit, image_size=size, **QUICK)
        assert (run.model.preprocessing.shape, run.model.config.width) == (shape, 192)
        assert geolip.load(folder, backbone=vit, device="cpu").predict(FLOWERS[:2]) == run.predict(FLOWERS[:2])
    assert geolip.fit(data, backbone=nn.Conv2d(3, 8, 16, 16), **QUICK).model.preprocessing.shape == (224, 224, 3)
    assert "does not state its input size" in caplog.text


class Counted(nn.Sequential):
    "A backbone that counts the pictures it is given, and is interrupted after `limit` of them."

    seen, limit = 0, math.inf

    def forward(self, x):
        if Counted.seen >= Counted.limit:
            raise KeyboardInterrupt
        Counted.seen += len(x)
        return super().forward(x)


def counted(seed=0, activation=nn.ReLU):
    torch.manual_seed(seed)
    return Counted(nn.Conv2d(1, 6, 8, 8), activation())


@pytest.fixture
def interrupted(stripes, tmp_path, monkeypatch):
    "Start a run on 48 + 12 pictures, in batches of 16, and stop it before the held-out ones."

    def start(head="anchors"):
        options = {"image_size": 80, "head": head, **QUICK}
        monkeypatch.setattr(Counted, "seen", 0)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Counted, "limit", 2 + 48)
            geolip.fit(stripes, tmp_path, backbone=counted(), **options)
        Counted.seen = 0
        return options

    return start


@pytest.mark.parametrize("head", ["anchors", "linear"])
@pytest.mark.parametrize("cut", [0, 1])
def test_a_resumed_run_keeps_the_features_that_it_had(head, cut, stripes, interrupted, tmp_path):
    options = interrupted(head)
    for path in list(tmp_path.glob(".extracted/*"))[:cut]:
        path.write_bytes(path.read_bytes()[:-40])
    run = geolip.fit(stripes, tmp_path, backbone=counted(), resume=True, **options)
    assert Counted.seen == 16 + 16 * cut + 12  # the first batch is always computed
    assert not (tmp_path / ".extracted").exists()
    (tmp_path / ".extracted").mkdir()  # as a kill in the last moment leaves it
    geolip.fit(stripes, tmp_path, backbone=counted(), resume=True, **options)
    assert not (tmp_path / ".extracted").exists()
    unbroken = geolip.fit(stripes, backbone=counted(), **options)
    if head == "anchors":
        np.testing.assert_array_equal(run.features[0].x, unbroken.features[0].x)
    torch.testing.assert_close(run.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("change", [{"seed": 1}, {"activation": nn.GELU}])
def test_kept_features_are_not_used_for_another_backbone(change, stripes, interrupted, tmp_path):
    options = interrupted()
    run = geolip.fit(stripes, tmp_path, backbone=counted(**change), resume=True, **options)
    expected = geolip.fit(stripes, backbone=counted(**change), **options)
    np.testing.assert_array_equal(run.features[0].x, expected.features[0].x)


def test_kept_features_are_not_used_for_other_samples(stripes, tmp_path):
    model = geolip.fit(stripes, backbone=counted(), image_size=80, **QUICK).model
    x = np.random.default_rng(0).integers(0, 256, (40, 80, 80, 1), np.uint8)
    extract(model, x, keep=tmp_path)
    x[20] //= 2
    np.testing.assert_array_equal(extract(model, x, keep=tmp_path), extract(model, x))
