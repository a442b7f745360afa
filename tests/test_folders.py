import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from geolip import folders
from geolip.data import load_data, load_labelled, read_inputs
from geolip.folders import LazyArray, store_array
from geolip.preprocessing import Preprocessing

COLOURS = {"ant": (200, 0, 0), "bee": (0, 200, 0), "cat": (0, 0, 200)}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("home") / "cache"
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: path)
    return path


def put(path, colour=(1, 2, 3), size=(12, 10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, "PNG")


def fill(root, classes=COLOURS, each=5):
    for name in classes:
        for k in range(each):
            put(root / name / f"{k}.png", tuple(value + k for value in COLOURS.get(name, (9, 9, 50))))
    return root


def assert_labels_match_pictures(split, classes):
    assert [classes[k] for k in split.y] == [list(COLOURS)[k] for k in split.x[:][:, 0, 0].argmax(1)]
    assert [classes[k] for k in split.y] == [Path(name).parent.name for name in split.names]


@pytest.mark.parametrize("held_out", ["val", "Valid", "TEST"])
def test_validation_folder_that_lacks_a_class(held_out, tmp_path):
    fill(tmp_path / "Train"), fill(tmp_path / held_out, ["bee", "cat"], 2)
    data = load_data(tmp_path)
    assert (data.classes, len(data.train), data.val.y.tolist()) == (list(COLOURS), 15, [1, 1, 2, 2])
    for source in tmp_path, tmp_path / held_out:
        assert load_labelled(source, ["cat", "ant", "bee"], data.preprocessing).y.tolist() == [2, 2, 0, 0]


def test_unknown_class_is_named_before_decoding(tmp_path, monkeypatch):
    fill(tmp_path / "train"), fill(tmp_path / "val", ["ant", "yak"])
    monkeypatch.setattr(folders, "decode", None)
    with pytest.raises(ValueError, match="unknown class 'yak'"):
        load_data(tmp_path)
    with pytest.raises(ValueError, match="unknown class 'yak'"):
        load_labelled(tmp_path, list(COLOURS), Preprocessing((8, 8, 3)))


def test_layouts(tmp_path, caplog):
    assert load_data(fill(tmp_path / "vehicles", ["bus", "test", "train"])).classes == ["bus", "test", "train"]
    fill(tmp_path / "three" / "train"), fill(tmp_path / "three" / "val", each=1), fill(tmp_path / "three" / "test")
    assert len(load_data(tmp_path / "three").val) == 3
    fill(tmp_path / "contest" / "train"), put(tmp_path / "contest" / "test" / "unlabelled.png")
    data = load_data(tmp_path / "contest")
    assert (data.classes, len(data.train), len(data.val)) == (list(COLOURS), 12, 3)
    assert f"left out {tmp_path / 'contest' / 'test'}" in caplog.text
    with pytest.raises(ValueError, match="no class folders"):
        load_data(fill(tmp_path / "flat", ["train", "test"]))
    with pytest.raises(ValueError, match="single class"):
        load_data(fill(tmp_path / "one", ["ant"]))


def test_litter_is_not_data(tmp_path, caplog):
    clean = load_data(fill(tmp_path))
    for name in ["ant/._0.png", "ant/Thumbs.db", ".git/a.png", "__MACOSX/ant/a.png", "bee/@eaDir/a.png", "run/a.png"]:
        put(tmp_path / name)
    for name in ["README.md", "ant/0.xml", "run/model.safetensors"]:
        (tmp_path / name).write_text("text")
    (tmp_path / "ant" / "up").symlink_to(tmp_path)
    (tmp_path / "bee" / "here").symlink_to(tmp_path / "bee")
    assert load_data(tmp_path).fingerprint == clean.fingerprint
    assert not caplog.text


def test_any_name(tmp_path):
    for name in ["train/cafe\u0301/a b.txt", "train/cafe\u0301/deep/none", "train/猫 [1]/ю.JPEG", "val/caf\xe9/a.png"]:
        put(tmp_path / name)
    data = load_data(tmp_path)
    assert (data.classes, data.train.y.tolist(), data.val.y.tolist()) == (["café", "猫 [1]"], [0, 0, 1], [0])


def test_unreadable_files_are_named_and_labels_stay_aligned(tmp_path, caplog):
    clean = load_data(fill(tmp_path))
    bad = [tmp_path / "ant" / name for name in ("0 cut.png", "0 empty.jpg", "1 dead.png", "2 phone.heic")]
    bad[0].write_bytes((tmp_path / "ant" / "0.png").read_bytes()[:50])
    bad[1].touch(), bad[2].symlink_to(tmp_path / "gone"), bad[3].write_text("?")
    data = load_data(tmp_path)
    assert [path for path, _ in data.skipped] == list(map(str, bad))
    assert all(str(path) in caplog.text for path in bad)
    assert data.fingerprint == clean.fingerprint
    assert_labels_match_pictures(data.train, data.classes)
    assert_labels_match_pictures(data.val, data.classes)

    skipped = []
    assert len(load_labelled(tmp_path, data.classes, data.preprocessing, skipped=skipped)) == 15
    assert skipped == data.skipped

    skipped = []
    batches = list(read_inputs(tmp_path, data.preprocessing, 4, skipped=skipped))
    assert [len(names) for names, _ in batches] == [4, 4, 4, 3] and skipped == data.skipped
    for names, batch in batches:
        np.testing.assert_array_equal(batch, [data.preprocessing.read(name) for name in names])


def test_threads_decode_each_file_once_and_keep_the_order(tmp_path, monkeypatch):
    x = np.random.default_rng(0).integers(0, 256, (140, 24, 24, 3), np.uint8)
    files = [str(tmp_path / f"{k}.bmp") for k in range(len(x))]
    for pixels, path in zip(x, files, strict=True):
        Image.fromarray(pixels).save(path)
    threads, read = [], Preprocessing.read
    monkeypatch.setattr(Preprocessing, "read", lambda *args: threads.append(threading.get_ident()) or read(*args))
    paths, stored = folders.read_files(files, None, [])
    assert paths == files and len(threads) == len(files) and threading.get_ident() not in threads
    np.testing.assert_array_equal(stored, x)


def test_nothing_readable(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir(), (tmp_path / name / "x.jpg").touch()
    with pytest.raises(ValueError, match="none of 2 file"):
        load_data(tmp_path)


def test_fingerprint_follows_content_only(tmp_path):
    before = load_data(fill(tmp_path / "a")).fingerprint
    moved = Path(shutil.move(tmp_path / "a", tmp_path / "b"))
    assert load_data(moved, seed=5).fingerprint == before
    put(moved / "ant" / "0.png")
    assert load_data(moved).fingerprint != before


def test_size_and_channels(tmp_path):
    for k in range(4):
        put(tmp_path / "small" / str(k % 2) / f"{k}.png", (k, k, k), (20, 28))
        put(tmp_path / "photos" / str(k % 2) / f"{k}.png", size=(200 + k, 100))
    assert load_data(tmp_path / "small").preprocessing.shape == (28, 20, 1)
    assert load_data(tmp_path / "photos").preprocessing.shape == (64, 64, 3)
    assert load_data(tmp_path / "photos", image_size=24).train.x.shape == (2, 24, 24, 3)
    given = Preprocessing((32, 32, 3), (0.5,), (0.2,), crop=0.9)
    data = load_data(tmp_path / "small", preprocessing=given)
    assert data.preprocessing == given
    np.testing.assert_array_equal(data.val.x[1], given.read(data.val.names[1]))


def test_folder_on_disk_equals_folder_in_memory(tmp_path, cache, monkeypatch):
    in_memory, files = load_data(fill(tmp_path)), set(tmp_path.rglob("*"))
    assert not cache.exists()
    monkeypatch.setattr(folders, "store_array", partial(store_array, in_memory=100))
    on_disk = load_data(tmp_path)
    assert isinstance(on_disk.train.x, LazyArray)
    assert (on_disk.fingerprint, on_disk.preprocessing) == (in_memory.fingerprint, in_memory.preprocessing)
    assert set(tmp_path.rglob("*")) == files
    shutil.rmtree(tmp_path / "ant")  # decoded once: the files are not needed again
    np.testing.assert_array_equal(on_disk.train.x, in_memory.train.x)
    assert os.name == "nt" or not list(cache.iterdir())


def test_store_indexes_like_an_array_from_many_threads():
    x = np.random.default_rng(0).random((50, 3, 2))
    stored = store_array(np.array_split(x, 7), in_memory=1000)
    indices = [3, -1, slice(None), slice(45, 99), slice(40, 2, -3), slice(0, 0), [5, 6, 7, 7, 0, -2], np.array([49])]
    with ThreadPoolExecutor(4) as pool:
        for index, rows in zip(indices * 20, pool.map(stored.__getitem__, indices * 20), strict=True):
            np.testing.assert_array_equal(rows, x[index], strict=True)
    for index in 50, [0, -51], x[:, 0, 0] > 0.5, (0, 1):
        with pytest.raises(IndexError):
            stored[index]
    with pytest.raises(ValueError, match="expected float64 rows"):
        store_array([x, x.astype(np.float32)])


def test_store_memory_is_bounded():
    tracemalloc.start()
    stored = store_array((np.full((10, 10_000), k, np.uint8) for k in range(200)), in_memory=1_000_000)
    assert stored[[1999, 10]][:, 0].tolist() == [199, 1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000  # of 20 MB stored
