import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import transforms
from torchvision.transforms import v2

import geolip
from geolip.data.augment import transformed
from geolip.train.recipes import Recipe

QUICK = {"progress": False, "device": "cpu"}


def pretrained():
    "A small network whose BatchNorm layers have seen data."
    torch.manual_seed(0)
    layers = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in [(1, 8), (8, 8), (8, 16)]]
    module = nn.Sequential(*sum(layers, ()))
    module(torch.randn(8, 1, 8, 8))
    return module


def stop_after_one_epoch(run):
    if len(run.history) == 1:
        signal.raise_signal(signal.SIGINT)


def test_it_starts_from_the_frozen_solution_and_spares_the_first_layers(stripes):
    before = pretrained().state_dict()
    run = geolip.fit(stripes, backbone=pretrained(), fine_tune=True, head="linear", **QUICK)
    assert len(run.history) == 15
    assert run.history[0]["train_accuracy"] > 0.9  # after two steps, where a new head would be guessing
    same = {name for name, value in run.model.backbone.state_dict().items() if torch.equal(value, before[name])}
    assert {"0.weight", "7.running_mean"} <= same and not {"3.weight", "6.weight"} & same


def test_a_layer_moves_in_proportion_to_its_size(stripes):
    def moved(scale):
        module = pretrained()
        module[6].weight.data *= scale
        module[7].running_var *= scale**2
        run = geolip.fit(stripes, backbone=module, fine_tune=True, epochs=1, batch_size=64, head="linear", **QUICK)
        return (run.model.backbone[6].weight - module[6].weight).abs().median().item()

    assert moved(10) / moved(1) == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize("options", [{"recipe": Recipe(fine_tune_from=None)}, {"recipe": "published"}, {}])
def test_plain_training_moves_everything(stripes, options):
    module = pretrained()
    for layer in module[1::3] if not options else ():
        layer.reset_running_stats()  # an untrained module
    run = geolip.fit(stripes, backbone=module, fine_tune=True, epochs=1, **options, **QUICK)
    for name in ("0.weight", "7.running_mean"):
        assert not torch.equal(run.model.backbone.state_dict()[name], module.state_dict()[name])


@pytest.mark.parametrize("transform", [None, transforms.RandomResizedCrop(40)])
def test_a_resumed_run_ends_on_the_same_bits(stripes, tmp_path, transform):
    options = {"backbone": pretrained(), "fine_tune": True, "epochs": 3, "image_size": 66, **QUICK}
    whole = geolip.fit(stripes, transform=transform, **options)
    with pytest.raises(KeyboardInterrupt):
        geolip.fit(stripes, tmp_path, transform=transform, on_epoch=stop_after_one_epoch, **options)
    with pytest.raises(ValueError, match="pass transform=" if transform else "began without"):
        geolip.fit(stripes, tmp_path, resume=True, transform=None if transform else v2.Identity(), **options)
    resumed = geolip.fit(stripes, tmp_path, resume=True, transform=transform, **options)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_transform_is_drawn_afresh_and_only_for_training(stripes):
    draws = []

    def blank(image):
        draws.append(torch.rand((), dtype=torch.float64).item())
        return image.point(lambda value: 0)

    run = geolip.fit(stripes, transform=blank, epochs=3, **QUICK)
    assert len(draws) == len(set(draws)) == 2 + 3 * 48  # two to try it, then each training image in each epoch
    assert run.history[-1]["train_accuracy"] < 0.5


def test_a_transform_that_cannot_be_used(stripes, tmp_path, caplog):
    with pytest.raises(ValueError, match="the transform fails"):
        geolip.fit(stripes, tmp_path / "run", transform=transforms.RandomCrop(99), **QUICK)
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match="--fine-tune"):
        geolip.fit(stripes, backbone=pretrained(), head="linear", transform=v2.Identity(), **QUICK)
    geolip.fit(stripes, backbone=pretrained(), transform=v2.Identity(), **QUICK)
    assert "transform not used" in caplog.text


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 1), ("uint8", 3), ("uint8", 6), ("float32", 3)])
def test_transforms_of_each_kind_of_sample(dtype, channels):
    x = np.random.default_rng(0).integers(256, size=(2, 5, 7, channels)).astype(dtype)
    to, flip = geolip.Preprocessing(x.shape[1:], dtype=dtype, crop=0.5), v2.RandomVerticalFlip(1)
    usual = v2.Compose([v2.ToImage(), flip, v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])])
    for transform in (flip, usual):
        np.testing.assert_array_equal(transformed(x, transform, to), x[:, ::-1])


def test_a_strided_pointwise_stem_does_not_corrupt_memory():
    "MobileOne, FastViT and RepVGG begin with a convolution whose channels-last backward pass ends the process."
    script = """
import geolip, numpy as np, timm
x = np.random.default_rng(0).integers(256, size=(20, 128, 128, 3), dtype="uint8")
options = {"fine_tune": True, "epochs": 2, "image_size": 128, "progress": False, "device": "cpu"}
for name in ("mobileone_s0", "fastvit_t8", "repvgg_a0"):
    model = timm.create_model(name, num_classes=0)
    model.stem.pretrained_cfg = model.pretrained_cfg
    geolip.fit((x, np.arange(20) % 2), backbone=model.stem, **options)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
