from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from geolip.augment import augment


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("flip", [False, True])
def test_each_image_is_one_of_its_own_variants_and_all_variants_occur(channels, flip):
    x = torch.randn(300, channels, 5, 7)
    out, padded = augment(x, shift=1, flip=flip), F.pad(x, (1, 1, 1, 1), mode="replicate")
    windows = [padded[..., i : i + 5, j : j + 7] for i, j in product(range(3), repeat=2)]
    windows += [window.flip(3) for window in windows] if flip else []
    matches = torch.stack([(window == out).flatten(1).all(1) for window in windows])
    assert (matches.sum(0) == 1).all() and matches.any(1).all()


def test_jitter_and_erase():
    x = torch.tensor([0.0, 1.0]).expand(200, 3, 4, 2)
    out = augment(x, shift=0, flip=False, jitter=0.3)
    for change in out[..., 0], out[..., 1] - out[..., 0] - 1:
        assert -0.3001 < change.min() < -0.25 and 0.25 < change.max() < 0.3001
    x = torch.ones(200, 3, 8, 12)
    blank = augment(x, erase=0.25) == 0
    assert (blank.sum((2, 3)) == 2 * 3).all() and blank.any(0).all() and x.all()


@pytest.mark.parametrize("device", ["cpu", "meta", "cuda"])  # meta has no values, so any host sync would fail
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_keeps_device_type_and_layout(device, dtype):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    out = augment(torch.zeros(1, 3, 8, 9, device=device, dtype=dtype), shift=20, jitter=0.1, erase=0.2)
    assert (out.device.type, out.dtype, out.shape) == (device, dtype, (1, 3, 8, 9))
    assert out.is_contiguous(memory_format=torch.channels_last)


def test_follows_the_global_generator_also_when_compiled():
    x, eager = torch.randn(8, 3, 8, 8), partial(augment, jitter=0.2, erase=0.3)
    results = []
    for function in eager, torch.compile(eager, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(1)
        results.append(function(x))
    torch.testing.assert_close(*results)
    assert not torch.equal(eager(x), results[0])


@pytest.mark.parametrize("options", [{"shift": 0.5}, {"jitter": -1}, {"erase": 1}])
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        augment(torch.zeros(1, 1, 8, 8), **options)
