import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from geolip.data import reading, store
from geolip.data.labels import Part
from geolip.data.loading import load_data, load_labelled
from geolip.data.preprocessing import Preprocessing
from geolip.data.sources import holds_photos, read_inputs
from geolip.data.splits import SampleRecord
from geolip.data.store import LazyArray, store_array

COLOURS = {"ant": (200, 0, 0), "bee": (0, 200, 0), "cat": (0, 0, 200)}
RUN_CONFIG = '{"format_version": 1, "preprocessing": {}}'
# What geolip 0.2.0 gave: the fingerprint, the held-out files, and the hash of the first training sample.
RELEASED = [
    ("photos", "fe4c83b09561f0e3", ["06", "07"], 6298662895776579099),
    ("12 bits", "eb58b6471f5da7a8", ["06", "07"], 4428395039323404057),
]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("home") / "cache"
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: path)
    return path


def put(path, colour=(1, 2, 3), size=(12, 10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, "PNG")


def fill(root, classes=COLOURS, each=5):
    first = 0 if root.name.lower().startswith("train") else 20  # other parts are no copies of the training part
    for name in classes:
        for k in range(each):
            put(
                root / name / f"{k}.png",
                tuple(value + first + k for value in COLOURS.get(name, (9, len(name), ord(name[-1])))),
            )
    return root


def assert_labels_match_pictures(split, classes):
    assert [classes[k] for k in split.y] == [list(COLOURS)[k] for k in split.x[:][:, 0, 0].argmax(1)]
    assert [classes[k] for k in split.y] == [Path(name).parent.name for name in split.names]


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("Train", "val"),
        ("train", "Valid"),
        ("training_set", "test_set"),
        ("TrainSet", "TEST"),
        ("train2017", "val2017"),
    ],
)
def test_validation_folder_that_lacks_a_class(train, held_out, tmp_path):
    fill(tmp_path / train), fill(tmp_path / held_out, ["bee", "cat"], 2)
    data = load_data(tmp_path)
    assert (data.classes, len(data.train), data.val.y.tolist()) == (list(COLOURS), 15, [1, 1, 2, 2])
    for source in tmp_path, tmp_path / held_out:
        assert load_labelled(source, ["cat", "ant", "bee"], data.preprocessing).y.tolist() == [2, 2, 0, 0]


def test_unknown_class_is_named_before_decoding(tmp_path, monkeypatch):
    fill(tmp_path / "train"), fill(tmp_path / "val", ["ant", "yak"])
    monkeypatch.setattr(reading, "decode", None)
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
    for name in [
        "ant/._0.png",
        "ant/Thumbs.db",
        ".git/a.png",
        "__MACOSX/ant/a.png",
        "bee/@eaDir/a.png",
        "run/curves.png",
    ]:
        put(tmp_path / name)
    for name in ["README.md", "ant/0.xml", "run/model.safetensors"]:
        (tmp_path / name).write_text("text")
    (tmp_path / "run" / "config.json").write_text(RUN_CONFIG)
    (tmp_path / "ant" / "up").symlink_to(tmp_path)
    (tmp_path / "bee" / "here").symlink_to(tmp_path / "bee")
    assert load_data(tmp_path).fingerprint == clean.fingerprint
    assert not caplog.text


def test_any_name(tmp_path):
    names = ["train/cafe\u0301/a b.txt", "train/cafe\u0301/deep/none", "train/猫 [1]/ю.JPEG", "val/caf\xe9/a.png"]
    for k, name in enumerate(names):
        put(tmp_path / name, (k, 2, 3))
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

    caplog.clear()
    assert len(load_labelled(tmp_path, data.classes, data.preprocessing)) == 15
    assert caplog.messages == [f"skipped {path}: {reason}" for path, reason in data.skipped]

    batches = list(read_inputs(tmp_path, data.preprocessing, 4))
    assert [len(names) for names, _, _ in batches] == [4, 4, 4, 4, 3]
    answers = [answer for batch in batches for answer in zip(*batch, strict=True)]
    assert [(name, error) for name, _, error in answers if error] == data.skipped
    for name, sample, error in answers:
        np.testing.assert_array_equal(sample, 0 if error else data.preprocessing.read(name))


def test_threads_decode_each_file_once_and_keep_the_order(tmp_path, monkeypatch):
    x = np.random.default_rng(0).integers(0, 256, (140, 24, 24, 3), np.uint8)
    files = [str(tmp_path / f"{k}.bmp") for k in range(len(x))]
    for pixels, path in zip(x, files, strict=True):
        Image.fromarray(pixels).save(path)
    threads, read = [], Preprocessing.read
    monkeypatch.setattr(Preprocessing, "read", lambda *args: threads.append(threading.get_ident()) or read(*args))
    part = reading.read_files(Part(files, np.zeros(len(x))), Preprocessing(x.shape[1:]), [])
    assert part.names == files and len(threads) == len(files) and threading.get_ident() not in threads
    np.testing.assert_array_equal(part.x, x)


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
        put(tmp_path / "photos" / str(k % 2) / f"{k}.png", (k, 2, 3), (200 + k, 100))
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
    monkeypatch.setattr(store, "_IN_MEMORY", 100)
    on_disk = load_data(tmp_path)
    assert isinstance(on_disk.train.x, LazyArray)
    assert (on_disk.fingerprint, on_disk.preprocessing) == (in_memory.fingerprint, in_memory.preprocessing)
    assert set(tmp_path.rglob("*")) == files
    shutil.rmtree(tmp_path / "ant")  # decoded once: the files are not needed again
    np.testing.assert_array_equal(on_disk.train.x, in_memory.train.x)
    assert os.name == "nt" or not list(cache.iterdir())


def test_store_indexes_like_an_array_from_many_threads(monkeypatch):
    monkeypatch.setattr(store, "_IN_MEMORY", 1000)
    x = np.random.default_rng(0).random((50, 3, 2))
    stored = store_array(np.array_split(x, 7))
    indices = [3, -1, slice(None), slice(45, 99), slice(40, 2, -3), slice(0, 0), [5, 6, 7, 7, 0, -2], np.array([49])]
    with ThreadPoolExecutor(4) as pool:
        for index, rows in zip(indices * 20, pool.map(stored.__getitem__, indices * 20), strict=True):
            np.testing.assert_array_equal(rows, x[index], strict=True)
    for index in 50, [0, -51], x[:, 0, 0] > 0.5, (0, 1):
        with pytest.raises(IndexError):
            stored[index]
    with pytest.raises(ValueError, match="expected float64 rows"):
        store_array([x, x.astype(np.float32)])


def test_store_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(store, "_IN_MEMORY", 1_000_000)
    tracemalloc.start()
    stored = store_array(np.full((10, 10_000), k, np.uint8) for k in range(200))
    assert stored[[1999, 10]][:, 0].tolist() == [199, 1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000  # of 20 MB stored


@pytest.mark.parametrize("tops", [("images", "val"), ("seg_train", "seg_test"), ("train", "holdout"), ("x", "y")])
def test_layout_with_two_readings_is_refused(tops, tmp_path):
    for top in tops:
        fill(tmp_path / "data" / "all" / top, each=1)
    with pytest.raises(ValueError, match=r"cannot tell the classes.*both hold a folder 'ant'"):
        load_data(tmp_path / "data" / "all")
    assert len(load_labelled(tmp_path / "data" / "all", tops, Preprocessing((8, 8, 3)))) == 6
    (tmp_path / "data" / "all").rename(tmp_path / "data" / "train")  # the way out that the message gives
    assert load_data(tmp_path / "data").classes == sorted(tops)
    assert load_labelled(tmp_path / "data", sorted(tops), Preprocessing((8, 8, 3))).y.tolist() == [0, 0, 0, 1, 1, 1]


def test_classes_that_only_look_like_parts(tmp_path):
    for k, names in enumerate([["testudo", "trains", "valley"], ["test1", "test2"]]):
        assert load_data(fill(tmp_path / str(k), names)).classes == names
    fill(tmp_path / "deep", ["trains/images", "valley/images"])
    assert load_data(tmp_path / "deep").classes == ["trains", "valley"]
    fill(tmp_path / "two" / "train"), fill(tmp_path / "two" / "train_extra")
    with pytest.raises(ValueError, match="two training folders"):
        load_data(tmp_path / "two")


def test_one_line_says_that_val_is_preferred_to_test(tmp_path, caplog):
    fill(tmp_path / "train"), fill(tmp_path / "val", each=1), fill(tmp_path / "test")
    load_data(tmp_path)
    assert caplog.messages == [f"{tmp_path / 'val'} is the held-out part; {tmp_path / 'test'} is not used"]


def test_photos_beside_weights_are_never_dropped_silently(tmp_path, caplog):
    fill(tmp_path / "train"), fill(tmp_path / "val", each=1)
    for folder in "train/ant", "val":
        (tmp_path / folder / "model.safetensors").write_text("weights")
        (tmp_path / folder / "config.json").write_text('{"architectures": []}')
    data = load_data(tmp_path)
    assert (data.classes, len(data.train), len(data.val), caplog.text) == (list(COLOURS), 15, 3, "")
    put(tmp_path / "train" / "run" / "curves.png"), put(tmp_path / "train" / "run" / "mine.png")
    (tmp_path / "train" / "run" / "config.json").write_text(RUN_CONFIG)
    assert load_data(tmp_path).fingerprint == data.fingerprint
    assert len(caplog.messages) == 1 and "saved run, but holds 1 image" in caplog.text


def test_a_lost_class_is_named(tmp_path, caplog):
    for path in (fill(tmp_path) / "bee").iterdir():
        path.write_text("?")
    assert load_data(tmp_path).classes == ["ant", "cat"] and "class 'bee' is lost" in caplog.text


def test_copies_of_a_file_stay_on_one_side(tmp_path):
    for path in list(fill(tmp_path).rglob("*.png")):
        with Image.open(path) as image:
            image.save(path.with_name(f"{path.stem} copy.bmp"))
    for seed in range(3):
        data = load_data(tmp_path, seed=seed)
        assert data.val.y.tolist() == [0, 0, 1, 1, 2, 2]
        assert not {x.tobytes() for x in data.train.x} & {x.tobytes() for x in data.val.x}


def test_folders_named_by_number_take_integer_labels(tmp_path):
    data = load_data(fill(tmp_path, [str(k) for k in range(1, 13)], 1))
    assert data.numbered and data.classes == [str(k) for k in range(1, 13)]
    split = load_labelled((data.val.x[:3], [2, 10, 12]), data.classes, data.preprocessing, numbered=data.numbered)
    assert [data.classes[k] for k in split.y] == ["2", "10", "12"]


def test_joined_image_folders_are_matched_by_name(tmp_path):
    from torchvision.datasets import ImageFolder

    data = load_data(fill(tmp_path / "all"))
    one, two = (ImageFolder(fill(tmp_path / str(k), names, 2)) for k, names in enumerate([["bee", "cat"], ["ant"]]))
    for source in ConcatDataset([one]), Subset(ConcatDataset([one, Subset(two, [1])]), [3, 4, 0]):
        split = load_labelled(source, data.classes, data.preprocessing)
        np.testing.assert_array_equal(split.y, split.x[:, 0, 0].argmax(1))
    assert sorted(load_data(ConcatDataset([one, two])).classes) == data.classes
    numbers = Subset(ImageFolder(fill(tmp_path / "numbers", "123", 1)), [1, 2])
    assert load_labelled(numbers, ["1", "2", "3"], data.preprocessing, numbered=True).y.tolist() == [1, 2]
    with pytest.raises(ValueError, match="some do not"):
        load_data(ConcatDataset([one, [(Image.new("RGB", (12, 10)), 0)]]))


def write(root, x, suffix="png"):
    for k, pixels in enumerate(x):
        (root / str(k % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / str(k % 2) / f"{k:02}.{suffix}")
    return root


@pytest.mark.parametrize("to", [None, Preprocessing((16, 16, 3), (0.5,), (0.25,))])
@pytest.mark.parametrize(("dtype", "suffix"), [("u2", "png"), ("f4", "tif"), ("i4", "tif")])
def test_deep_files_load_as_their_arrays_do(dtype, suffix, to, tmp_path):
    x = np.random.default_rng(0).normal(1100, 8, (10, 20, 24)).astype(dtype)
    order = [*range(0, 10, 2), *range(1, 10, 2)]
    files = load_data(write(tmp_path, x, suffix), preprocessing=to)
    arrays = load_data((x[order], [k % 2 for k in order]), preprocessing=to)
    assert files.preprocessing == arrays.preprocessing and files.preprocessing.pixel_range == (x.min(), x.max())
    np.testing.assert_array_equal(files.train.x[:], arrays.train.x[:])


@pytest.mark.parametrize(("dtype", "suffix"), [("u2", "png"), ("f4", "tif")])
def test_large_deep_files_are_photos(dtype, suffix, tmp_path):
    assert holds_photos(write(tmp_path, np.random.default_rng(0).normal(1100, 8, (4, 80, 80)).astype(dtype), suffix))


def test_blank_pictures_are_refused_with_the_cause(tmp_path):
    white_ink = np.full((4, 8, 8, 4), 255, np.uint8)
    white_ink[:, 2:5, :, 3] = 0
    with pytest.raises(ValueError, match=r"blank.*transparent"):
        load_data(write(tmp_path / "ink", white_ink))
    with pytest.raises(ValueError, match=r"blank.*every pixel"):
        load_data(write(tmp_path / "black", np.zeros((4, 8, 8), np.uint8)))


def test_the_edge_is_seen_unless_a_crop_is_asked_for(tmp_path):
    x = np.arange(4, dtype=np.uint8)[:, None, None].repeat(90, 1).repeat(160, 2)
    x[:, :, :20] = 200
    assert load_data(write(tmp_path, x)).train.x[:, :, 0].min() == 200
    assert load_data(tmp_path, crop=1).train.x.max() < 4
    assert load_data(tmp_path, image_size=(18, 32)).train.x.shape[1:] == (18, 32, 1)
    assert holds_photos(tmp_path) and not holds_photos(write(tmp_path, x[:, :64])) and not holds_photos((x, [0, 1] * 2))


@pytest.mark.parametrize(("link", "target"), [("all", "."), ("up", ".."), ("latest", "ant"), ("bee/more", "ant")])
def test_a_link_back_into_the_data_is_not_a_class(link, target, tmp_path):
    root = fill(tmp_path / "data")
    clean = load_data(root)
    (root / link).symlink_to(root / target)
    assert load_data(root).fingerprint == clean.fingerprint
    (root / "yak").symlink_to(fill(tmp_path / "elsewhere", ["yak"]) / "yak")
    assert load_data(root).classes == [*COLOURS, "yak"]


@pytest.mark.parametrize(("name", "fingerprint", "held", "first_hash"), RELEASED)
def test_runs_of_format_2_read_folders_as_their_release_did(name, fingerprint, held, first_hash, tmp_path):
    x = np.random.RandomState(0).randint(0, 256, (10, 30, 50, 3)).astype(np.uint8)
    write(tmp_path, x if name == "photos" else x[..., 0].astype(np.uint16) * 16)
    Image.fromarray(x[0]).save(tmp_path / "0" / "unread then.heic")
    to = Preprocessing(shape=[16, 16, 3], crop=0.875, white=255, limits=None, spread=0.0)
    data = load_data(tmp_path, preprocessing=to, record=SampleRecord())
    assert (data.fingerprint[:16], [Path(path).stem for path in data.val.names]) == (fingerprint, held)
    assert data.record.state_dict()["hashes"][0] == first_hash
