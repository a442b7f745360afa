from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from geolip.data.augment import augment


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("flip", [False, True])
def test_each_image_is_one_of_its_own_variants_and_all_variants_occur(channels, flip):
    x = torch.randn(300, channels, 5, 7)
    out, padded = augment(x, shift=1, flip=flip), F.pad(x, (1, 1, 1, 1), mode="replicate")
    windows = [padded[..., i : i + 5, j : j + 7] for i, j in product(range(3), repeat=2)]
    windows += [window.flip(3) for window in windows] if flip else []
    matches = torch.stack([(window == out).flatten(1).all(1) for window in windows])
    assert (matches.sum(0) == 1).all() and matches.any(1).all()


@pytest.mark.parametrize("device", ["cpu", "meta", "cuda"])  # meta has no values, so any host sync would fail
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_keeps_device_type_and_layout(device, dtype):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    out = augment(torch.zeros(1, 3, 8, 9, device=device, dtype=dtype), shift=20)
    assert (out.device.type, out.dtype, out.shape) == (device, dtype, (1, 3, 8, 9))
    assert out.is_contiguous(memory_format=torch.channels_last)


def test_follows_the_global_generator_also_when_compiled():
    x, eager = torch.randn(8, 3, 8, 8), partial(augment, shift=3)
    results = []
    for function in eager, torch.compile(eager, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(1)
        results.append(function(x))
    torch.testing.assert_close(*results)
    assert not torch.equal(eager(x), results[0])


@pytest.mark.parametrize("shift", [0.5, -1])
def test_bad_shift(shift):
    with pytest.raises(ValueError, match="shift"):
        augment(torch.zeros(1, 1, 8, 8), shift=shift)
