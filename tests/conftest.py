import numpy as np
import pytest
import torch
from hypothesis import settings

import geolip

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def stripes():
    """Sixty noisy 8x8 images in three classes: stripes across, stripes down, and none."""
    names, rows = np.array(["across", "down", "plain"] * 20), np.tile(np.arange(8) % 2, (8, 1))
    patterns = np.stack([rows.T, rows, 0 * rows] * 20)
    return (150 * patterns + np.random.default_rng(0).integers(100, size=(60, 8, 8))).astype(np.uint8), names


@pytest.fixture(scope="session")
def stripes_file(stripes, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    np.savez(path, x=stripes[0], y=stripes[1])
    return path


@pytest.fixture(scope="session")
def stripes_run(stripes_file, tmp_path_factory):
    """The folder of a finished run. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("runs") / "stripes"
    geolip.fit(stripes_file, folder, epochs=6, batch_size=8, progress=False, device="cpu")
    return folder
