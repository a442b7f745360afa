import os
import socket
import subprocess
import sys

import pytest
import timm
import torch
import torchvision
from torch import nn

from geolip.train import backbones
from geolip.train.backbones import (
    DEFAULT_BACKBONE,
    DEFAULT_SIZE,
    for_inference,
    has_bf16,
    hub_config,
    input_size,
    make_backbone,
)


def tiny_vit(**options):
    return timm.create_model("vit_tiny_patch16_224", depth=1, **options)


def test_the_default_loads_at_its_size():
    module, preprocessing = make_backbone(DEFAULT_BACKBONE)
    assert preprocessing.shape == (*DEFAULT_SIZE, 3)
    timms = timm.create_model(DEFAULT_BACKBONE, pretrained=True, num_classes=0, img_size=DEFAULT_SIZE).eval()
    x = torch.randn(1, 3, *DEFAULT_SIZE)
    torch.testing.assert_close(module.eval()(x), timms(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "asked", "size"),
    [
        ("vit_tiny_patch16_224", (100, 60), (96, 64)),
        ("swin_tiny_patch4_window7_224", (128, 128), (128, 128)),
        ("mixer_s32_224", (64, 64), (64, 64)),  # has to be built again
        ("resnet10t", (50, 70), (50, 70)),
    ],
)
def test_another_size_can_be_built_again_from_the_stored_one(name, asked, size):
    module, preprocessing = make_backbone(name, asked, pretrained=False)
    assert preprocessing.shape[:2] == size
    assert module.eval()(torch.randn(1, 3, *size)).ndim == 2
    make_backbone(name, size, pretrained=False)[0].load_state_dict(module.state_dict())


def test_a_module_keeps_its_size_and_loses_its_classifier():
    mine = tiny_vit(img_size=96, num_classes=7)
    module, preprocessing = make_backbone(mine)
    assert preprocessing.shape == (96, 96, 3)
    x = torch.randn(2, 3, 96, 96)
    torch.testing.assert_close(mine.head(module(x)), mine(x))
    assert make_backbone(mine, (64, 64))[0](x[..., :64, :64]).shape == (2, 192)
    assert make_backbone(mine, (96, 96), keep_classifier=True)[0](x).shape == (2, 7)  # as a run of geolip 0.2 has it


def test_modules_that_are_not_timms():
    mobilenet = torchvision.models.mobilenet_v3_small()
    module, preprocessing = make_backbone(mobilenet)
    assert module.eval()(torch.randn(1, 3, 32, 32)).shape == (1, 1024)
    assert list(preprocessing.mean) == torchvision.models.MobileNet_V3_Small_Weights.DEFAULT.transforms().mean
    assert make_backbone(mobilenet, keep_classifier=True)[0].state_dict().keys() == mobilenet.state_dict().keys()

    projection = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
    module, preprocessing = make_backbone(projection)
    assert preprocessing is None and input_size(module) is None and module(torch.ones(1, 4)).shape == (1, 3)

    vit = torchvision.models.VisionTransformer(32, 16, 1, 1, 8, 8)
    assert make_backbone(vit)[1].shape == (32, 32, 3)
    with pytest.raises(ValueError, match=r"its own size is \(32, 32\)"):
        make_backbone(vit, (64, 64))


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("facebook/dinov2-small", DEFAULT_BACKBONE),
        ("hf-hub:facebook/dinov2-small", DEFAULT_BACKBONE),
        ("resnet18.a1_in1", "resnet18.a1_in1k"),
        ("microsoft/resnet-50", "resnet50"),
        ("resnet19", "resnet18"),
    ],
)
def test_a_wrong_name_gets_the_nearest(name, nearest):
    with pytest.raises(ValueError, match=f"nearest names are .*{nearest}"):
        make_backbone(name)


def test_with_no_network_the_error_gives_the_way_out_and_a_stored_model_is_built(tmp_path):
    name = "hf-hub:timm/resnet18.a1_in1k"
    weights = timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight
    assert torch.equal(make_backbone(name)[0].conv1.weight, weights)
    script = f"""
import pytest, time
from geolip.train.backbones import DEFAULT_BACKBONE, make_backbone
time.sleep = lambda seconds: pytest.fail("it waits to try again")
for name in (DEFAULT_BACKBONE, {name!r}):
    with pytest.raises(OSError, match="--backbone none"):
        make_backbone(name)
assert make_backbone({name!r}, pretrained=False, hub={hub_config(name)!r})[0].num_features == 512
"""
    with socket.socket() as hub:  # bound, but it does not listen
        hub.bind(("127.0.0.1", 0))
        env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        subprocess.run([sys.executable, "-c", script], env=env, check=True)


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "vit_tiny_patch16_224"])
@pytest.mark.parametrize("bf16", [False, True])
def test_quick_features_are_the_modules_whatever_the_batch(name, bf16, monkeypatch):
    monkeypatch.setattr(backbones, "has_bf16", lambda device: bf16)
    module, x = make_backbone(name, (64, 64), pretrained=False)[0], torch.randn(5, 3, 64, 64)
    module(x)
    before = {key: value.clone() for key, value in module.state_dict().items()}
    quick = for_inference(module, "cpu")
    got, alone = quick(x), torch.cat([quick(row) for row in x.split(1)])
    assert module.training and got.dtype == torch.float32
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    expected = module.eval()(x)
    assert (got - expected).norm() < (0.05 if bf16 else 1e-4) * expected.norm()
    assert (got - alone).norm() < (0.01 if bf16 else 1e-4) * expected.norm()


def test_a_change_that_alters_the_features_is_not_made(monkeypatch):
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
            self.norm.weight.data.fill_(3)

        def forward(self, x):
            y = self.conv(x + 1000)  # bfloat16 would lose x
            return self.norm(y) + y - 4 * self.conv(0 * x + 1000)  # and folding would change the second y

    monkeypatch.setattr(backbones, "has_bf16", lambda device: True)
    module, x = Awkward().eval(), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(for_inference(module, "cpu")(x), module(x).mean((2, 3)), atol=1e-2, rtol=0)


def test_has_bf16_agrees_with_the_kernel():
    if not os.path.exists("/proc/cpuinfo"):
        pytest.skip("needs Linux")
    with open("/proc/cpuinfo") as info:
        assert has_bf16(torch.device("cpu")) == ("avx512_bf16" in info.read())
