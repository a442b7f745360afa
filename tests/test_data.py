import hashlib
import json
import os
import struct
import sys
import zipfile
from dataclasses import asdict, replace
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from geolip.data.loading import load_data, load_labelled
from geolip.data.preprocessing import Normalize, Preprocessing
from geolip.data.sources import read_inputs
from geolip.data.splits import Split, sample_hashes, stratified_split
from geolip.data.store import LazyArray, lazy_rows

RNG = np.random.default_rng(0)
X, ROWS, Y = RNG.integers(0, 256, (30, 10, 12, 3), np.uint8), RNG.normal(size=(30, 5)), np.arange(30) % 3
BACKBONE = Preprocessing((32, 32, 3), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), crop=0.875)


def standardised(data):
    return Normalize(data.preprocessing)(torch.from_numpy(data.train.x[:]))


class Items(Dataset):
    def __init__(self, samples, labels=Y):
        self.items = list(zip(samples, labels, strict=True))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, k):
        return self.items[k]


def test_bundled_sample():
    data = load_data()
    assert (data.train.x.shape, data.val.x.shape) == ((10_000, 28, 28, 1), (2_000, 28, 28, 1))
    assert (data.classes[0], data.classes[6], data.classes[9]) == ("T-shirt/top", "Shirt", "Ankle boot")
    assert data.preprocessing.mean + data.preprocessing.std == pytest.approx((0.286, 0.353), abs=0.005)
    assert not {x.tobytes() for x in data.train.x} & {x.tobytes() for x in data.val.x}


@given(st.lists(st.integers(1, 60), min_size=2, max_size=8).filter(lambda counts: max(counts) > 1), st.integers(0, 9))
def test_split_is_a_stratified_partition(counts, seed):
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    kept, held = stratified_split(y, seed)
    assert sorted([*kept, *held]) == list(range(len(y)))
    for label, count in enumerate(counts):
        n = (y[held] == label).sum()
        assert abs(n - count / 5) < 1 and n < count and (n > 0 or count == 1)


def test_split_follows_the_seed_and_statistics_ignore_the_held_out_part():
    a, b, c = (load_data((ROWS, Y), seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(a.val.x, b.val.x) and not np.array_equal(a.val.x, c.val.x)
    np.testing.assert_allclose(a.preprocessing.mean, a.train.x.mean(0))
    np.testing.assert_allclose(a.preprocessing.std, a.train.x.std(0))
    data = load_data({"train_x": X, "train_y": Y, "test_x": X // 2, "test_y": Y})
    np.testing.assert_allclose(data.preprocessing.mean, X.mean((0, 1, 2)) / 255)
    np.testing.assert_allclose(data.preprocessing.std, X.std((0, 1, 2)) / 255)


def test_one_sample_of_each_class_trains_with_a_warning(caplog):
    data = load_data((X[:3], Y[:3]))
    assert len(data.train) == len(data.val) == 3 and "none is held out" in caplog.text


IMAGES = {
    "uint8": X,
    "int64": X.astype(np.int64),
    "to 1": X / 255,
    "to 255": X.astype(np.float32),
    "16 bits": X.astype(np.uint16) * 257,
    "12 bits": X.astype(np.uint16) * 16,
    "standardised": (X - 120.0) / 70,
    "signed": X.astype(np.int16) - 128,
    "faint": X / 255e3,
    "to 3": X / 85,
}


@pytest.mark.parametrize("trained", IMAGES)
def test_any_scale_trains_alike_and_another_is_right_or_refused(trained):
    data, clean = load_data((IMAGES[trained], Y)), load_data((X, Y))
    torch.testing.assert_close(standardised(data), standardised(clean))
    expected = Normalize(clean.preprocessing)(torch.from_numpy(X))
    for later in {trained, "uint8", "to 1", "standardised"}:
        try:
            stored = data.preprocessing.conform(IMAGES[later])
        except ValueError as error:
            assert later != trained and "another scale" in str(error)
        else:
            torch.testing.assert_close(Normalize(data.preprocessing)(torch.from_numpy(stored)), expected)


def test_masks_and_small_counts():
    masks = load_data((X > 127, Y)).preprocessing
    np.testing.assert_array_equal(masks.conform((X > 127).astype(np.uint8)), (X > 127) * 255)
    counts = load_data((X // 16 * 1.0, Y)).preprocessing
    np.testing.assert_array_equal(counts.conform(X // 16), X // 16)


@pytest.mark.parametrize(
    "x",
    [
        ROWS * 1e-8,
        (ROWS * 1e-30).astype("f4"),
        (ROWS * 1e30).astype("f4"),
        ROWS * 1e-3 + 1e6,
        ROWS * [1e-8, 1, 1e8, 2, 3],
    ],
)
def test_features_of_any_scale(x):
    z = standardised(load_data((np.hstack([x, np.full_like(x[:, :1], 0.1)]), Y)))
    torch.testing.assert_close(z[:, :5], standardised(load_data((ROWS, Y))))
    assert not z[:, 5].any()


def test_rows_that_do_not_fit():
    to = load_data((ROWS, Y)).preprocessing
    for x, message in (ROWS * 1e4, "another scale"), (ROWS[:, :4], "rows of 5"), (X, "rows of 5"):
        with pytest.raises(ValueError, match=message):
            to.conform(x)
    with pytest.raises(ValueError, match="not image files"):
        read_inputs(Image.fromarray(X[0]), to)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.array([-1, 2, 10])[Y], ["-1", "2", "10"]),
        (torch.tensor(Y)[:, None].float(), ["0", "1", "2"]),
        (np.array([b"a", b"b", "ü".encode()])[Y], ["a", "b", "ü"]),
        (np.array(["a", "b", "c"], object)[Y], ["a", "b", "c"]),
    ],
)
def test_labels(labels, classes):
    data = load_data((ROWS, labels))
    assert data.classes == classes and data.train.y.dtype == np.int64
    np.testing.assert_array_equal(data.train.y, Y[stratified_split(Y)[0]])
    np.testing.assert_array_equal(
        load_labelled((ROWS, labels), classes, data.preprocessing, numbered=data.numbered).y, Y
    )


@pytest.mark.parametrize("y", [Y, np.array(["eng", "nan", "yue"])[Y]])
def test_a_class_may_be_called_nan_if_it_is_listed(y):
    data = load_data({"x": ROWS, "y": y, "classes": ["eng", "nan", "yue"]}, holdout=0)
    assert (data.classes[1], data.train.y.tolist()) == ("nan", Y.tolist())
    with pytest.raises(ValueError, match="missing"):
        load_data({"x": ROWS, "y": Y, "classes": ["eng", None, "yue"]})


def test_integer_labels_when_evaluating():
    def positions(labels, run, numbered=False, **more):
        source = {"x": ROWS[:2], "y": labels, **more}
        return load_labelled(source, run, Preprocessing((5,)), numbered=numbered).y.tolist()

    assert positions([2, 0], ["z", "y", "x"]) == [2, 0]
    assert positions([2, 10], ["1", "10", "2"], numbered=True) == [2, 1]
    assert positions([2, 0], ["z", "y", "x"], classes=["x", "unused", "y"]) == [1, 2]
    assert positions([9, 4], ["4", "9"], classes=[4, 9]) == [1, 0]
    for run, numbered in (["z", "y"], False), (["0", "7", "9"], True):
        with pytest.raises(ValueError, match="unknown class 2"):
            positions([2, 0], run, numbered)


def test_npz(tmp_path):
    path = tmp_path / "a.npz"
    extra = np.array([{}], object)  # never opened
    np.savez(path, x_train=X, y_train=Y, x_test=~X[:4] / 255, y_test=Y[:4], classes=["c", "b", "a"], extra=extra)
    data = load_data(path)
    assert (data.classes, len(data.train), data.val.y.tolist()) == (["c", "b", "a"], 30, [0, 1, 2, 0])
    np.testing.assert_array_equal(data.val.x, ~X[:4])
    assert load_labelled(str(path), ["a", "b", "c"], data.preprocessing).y.tolist() == [2, 1, 0, 2]


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.savez(tmp_path / "a.npz", x=ROWS, y=np.array([Marker()] * 30))
    np.save(tmp_path / "a.npy", np.array([Marker()]))
    for name in "a.npz", "a.npy":
        with pytest.raises(ValueError, match="pickled"):
            load_data(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_bad_files(tmp_path):
    np.savez(tmp_path / "a.npz", x=ROWS, y=Y)
    whole = (tmp_path / "a.npz").read_bytes()
    for content in b"", b"x,y\n1,2\n", whole[:500], whole[:400] + bytes(50) + whole[450:]:
        (tmp_path / "a.npz").write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.npz is not a readable"):
            load_data(tmp_path / "a.npz")
    with pytest.raises(FileNotFoundError, match="cifar100"):
        load_data("cifar-10")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ((X, Y * 0), {}, "single class"),
        ((X, Y[:5]), {}, "30 samples but y has 5"),
        ((Y, Y), {}, r"shape \(30,\)"),
        ((X, Y / 2), {}, "whole numbers"),
        ((X, np.eye(3)[Y]), {}, "one-hot"),
        ((X, [None, "a"] * 15), {}, "missing"),
        ((X, [np.nan, "a", "b"] * 10), {}, "missing"),
        ((X, np.array([np.nan, "a", "b"] * 10)), {}, "missing"),
        ((X, [np.nan, 1, 2] * 10), {}, "missing"),
        ((np.where(Y[:, None] == 2, np.inf, ROWS), Y), {}, "first in sample 2"),
        ({"images": X, "masks": X, "labels": Y}, {}, "found 'images', 'masks', 'labels'"),
        ({"train_x": X, "train_y": Y, "test_x": X}, {}, "test_y"),
        ({"train_x": X, "train_y": Y, "test_x": X, "test_y": Y + 1}, {}, "unknown class 3"),
        ({"train_x": X, "train_y": Y, "test_x": ROWS, "test_y": Y}, {}, "takes images"),
        ({"x": X, "y": Y, "classes": ["a", "b"]}, {}, "2 class names"),
        ({"x": X, "y": Y - 1, "classes": ["a", "b", "c"]}, {}, "from -1"),
        ({"x": X, "y": Y, "classes": ["a", "b", "a"]}, {}, "repeated"),
        (X, {}, "got ndarray"),
        (([X[0], X[1, :8]], [0, 1]), {}, "differ in shape"),
        (([Image.fromarray(X[0]), X[1]], [0, 1]), {}, "all PIL images or all arrays"),
        (([Image.fromarray(X[0])], [0, 1]), {}, "1 samples but y has 2"),
        ({"x": X, "y": Y % 2 + 1, "classes": [1, 2, 3]}, {}, "positions"),
        ({"test_x": X, "test_y": Y}, {}, "no training part"),
        (TensorDataset(torch.zeros(3, 2)), {}, "pair"),
        (Items([], []), {}, "empty"),
        ((ROWS, Y), {"image_size": 16}, "image_size"),
        ((X, Y), {"image_size": 4}, "image_size"),
        ((X, Y), {"image_size": 16, "preprocessing": BACKBONE}, "image_size"),
        ((ROWS, Y), {"preprocessing": BACKBONE}, "takes images"),
        ((X, Y), {"preprocessing": Preprocessing((5,))}, "takes rows"),
        ((X, Y), {"data_root": "somewhere"}, "data_root"),
    ],
)
def test_mistakes_are_one_clear_line(source, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        load_data(source, **options)
    assert "\n" not in str(caught.value)


def test_fingerprint():
    changed = X.copy()
    changed[-1, -1, -1, -1] ^= 1
    sources = [(X, Y), (changed, Y), (X, Y[::-1]), {"x": X, "y": Y, "classes": ["a", "b", "c"]}]
    assert len({load_data(source).fingerprint for source in sources}) == 4
    assert load_data((torch.from_numpy(X), Y.tolist())).fingerprint == load_data((X, Y)).fingerprint


@pytest.mark.parametrize("to", [None, BACKBONE])
@pytest.mark.parametrize("form", [Image.fromarray, np.asarray, lambda x: torch.from_numpy(x).permute(2, 0, 1) / 255])
def test_dataset_equals_arrays(form, to):
    data, arrays = (load_data(source, preprocessing=to) for source in (Items(map(form, X)), (X, Y)))
    torch.testing.assert_close(standardised(data), standardised(arrays))
    np.testing.assert_array_equal(data.train.y, arrays.train.y)


@pytest.mark.parametrize("to", [None, BACKBONE])
def test_dataset_of_many_sizes_is_read_as_prediction_reads_it(to):
    images = [Image.fromarray(x).resize((70 + 3 * k, 90)) for k, x in enumerate(X)]
    for samples in images, [torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 for image in images]:
        data = load_data(Items(samples), preprocessing=to)
        expected = [data.preprocessing.read(images[k]) for k in stratified_split(Y)[1]]
        assert np.abs(data.val.x[:].astype(int) - expected).mean() < 1


def test_dataset_kinds():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((torch.randn(4), label) for label in torch.tensor(Y))

    state = torch.get_rng_state()
    first = load_data(Stream())
    assert torch.equal(state, torch.get_rng_state()) and first.train.x.shape == (24, 4)
    torch.manual_seed(1)
    assert load_data(Stream()).fingerprint == first.fingerprint
    named = Items(ROWS)
    named.classes = ["z", "y", "x"]
    assert load_data(Subset(named, range(12))).classes == named.classes


def test_pair_of_datasets_is_matched_by_name():
    train, held_out = Items(map(Image.fromarray, X)), Items(map(Image.fromarray, ~X[:2]), [0, 1])
    train.classes, held_out.classes = ["a", "b", "c"], ["b", "c"]
    data = load_data((train, held_out))
    assert (len(data.train), data.val.y.tolist()) == (30, [1, 2])
    np.testing.assert_array_equal(load_labelled((train, held_out), data.classes, data.preprocessing).x, ~X[:2])


def test_list_of_palette_images_is_read_by_colour():
    images = [Image.fromarray(x).quantize(8) for x in X]
    expected = load_data((np.stack([image.convert("RGB") for image in images]), Y))
    np.testing.assert_array_equal(load_data((images, Y)).train.x, expected.train.x)


def test_backbone_images_are_enlarged_a_batch_at_a_time():
    to, x = Preprocessing((224, 224, 3), crop=0.95), X[..., 0]
    data = load_data((x, Y), preprocessing=to)
    assert data.preprocessing == to and not isinstance(data.train.x, np.ndarray)
    np.testing.assert_array_equal(data.val.x[np.array([2])][0], to.read(Image.fromarray(x[stratified_split(Y)[1][2]])))


@pytest.mark.parametrize("scale", ["standardised", "faint"])
def test_a_backbone_sees_any_scale_as_it_sees_bytes(scale):
    to = replace(BACKBONE, shape=X.shape[1:], crop=None)
    data, clean = (load_data((x, Y), preprocessing=to) for x in (IMAGES[scale], X))
    torch.testing.assert_close(standardised(data), standardised(clean))
    floats = replace(BACKBONE, dtype="float32")  # its mean and deviation are in the data's own units
    ends = IMAGES[scale].min(), IMAGES[scale].max()
    assert load_data((IMAGES[scale], Y), preprocessing=floats).preprocessing == replace(floats, pixel_range=ends)


def test_tiny_images_and_many_channels():
    assert load_data((X[:, :4, :5, 0], Y)).train.x.shape == (24, 8, 10, 1)
    bands = np.concatenate([X, X], -1)
    six, three = (load_data((x, Y), image_size=8).train.x[:] for x in (bands, X))
    assert np.abs(six[..., 3:].astype(int) - three).mean() < 0.1


@pytest.mark.parametrize(("name", "attribute"), [("fashion-mnist", "FashionMNIST"), ("cifar100", "CIFAR100")])
def test_named_data_sets(name, attribute, tmp_path, monkeypatch):
    online = False

    def fetch(root, train, download=False):
        if download and not online:
            raise URLError("no route\nto host")
        if download:
            (root / "files").touch()
        if not (root / "files").exists():
            raise RuntimeError("Dataset not found.")
        n = 30 if train else 6
        return SimpleNamespace(data=X[:n] if train else ~X[:n], targets=Y[:n].tolist(), classes=["c", "b", "a"])

    monkeypatch.setitem(sys.modules, "torchvision", SimpleNamespace(datasets=SimpleNamespace(**{attribute: fetch})))
    with pytest.raises(OSError, match=f"could not download {name} .*no route to host"):
        load_data(name, data_root=tmp_path / "new")
    for online in True, False:  # noqa: B007
        data = load_data(name, data_root=tmp_path / "new")
        assert (data.classes, len(data.train), len(data.val)) == (["c", "b", "a"], 30, 6)


def test_read_inputs(tmp_path):
    to = Preprocessing(X.shape[1:])
    Image.fromarray(X[0]).save(tmp_path / "a.png")
    np.save(tmp_path / "b.npy", X[1:3])
    np.savez(tmp_path / "c.npz", x=X[3:5] / 255, y=Y[3:5])
    files = [tmp_path / "a.png", str(tmp_path / "b.npy"), tmp_path / "c.npz"]
    inputs = [*files, Image.fromarray(X[5]), X[6], torch.from_numpy(X[7]).permute(2, 0, 1), X[8:]]
    names, batches, _ = zip(*read_inputs(inputs, to, 16), strict=True)
    np.testing.assert_array_equal(np.concatenate(batches), X)
    assert [os.path.basename(name) for name in names[0][:4]] == ["a.png", "b.npy[0]", "b.npy[1]", "c.npz[0]"]
    assert len({*names[0], *names[1]}) == 30
    with pytest.raises(FileNotFoundError, match="missing"):
        read_inputs(tmp_path / "missing.png", to)
    [(_, _, errors)] = read_inputs([tmp_path / "missing.png", files[0]], to)
    assert errors == ["No such file or directory", None]
    with pytest.raises(ValueError, match="not rows"):
        list(read_inputs(X.reshape(30, -1), to))


def test_read_inputs_takes_one_sample_or_many():
    rows, grey = load_data((ROWS, Y)).preprocessing, Preprocessing((10, 12, 1))
    for inputs, n in (ROWS, 30), (ROWS[0], 1), (ROWS[0].tolist(), 1), (ROWS[:2].tolist(), 2), (list(ROWS[:2]), 2):
        np.testing.assert_array_equal(next(read_inputs(inputs, rows))[1], ROWS[:n])
    for inputs, n in (X[0, ..., 0], 1), (X[0, ..., :1], 1), (X[:3, ..., 0], 3):
        np.testing.assert_array_equal(next(read_inputs(inputs, grey))[1], X[:n, ..., :1])


def test_read_inputs_refuses_what_is_unclear():
    to, three = Preprocessing(X.shape[1:]), X[:3, ..., 0]
    for inputs, message in (three, "one image or 3 grey"), ([], "no inputs"), ([[1, 2], [3]], "differ in shape"):
        with pytest.raises(ValueError, match=message):
            list(read_inputs(inputs, to))
    for inputs, n in (three[None], 1), (three[..., None], 3), (torch.from_numpy(three), 1), (X[:4, ..., 0], 4):
        assert len(next(read_inputs(inputs, to))[1]) == n


def test_archives_that_are_not_npz(tmp_path):
    torch.save({"x": torch.zeros(2, 2)}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        file.writestr("cats/1.png", "")
    for name, message in ("a.pt", "PyTorch file"), ("a.zip", "unpack it"):
        with pytest.raises(ValueError, match=message):
            load_data(tmp_path / name)


def test_one_line_says_that_val_arrays_are_preferred(caplog):
    data = load_data({"x": ROWS, "y": Y, "val_x": -ROWS[:3], "val_y": Y[:3], "test_x": ROWS, "test_y": Y})
    assert len(data.val) == 3 and caplog.messages == ["val_x is used, and test_x is not"]


def test_position_or_value_is_decided_over_all_parts():
    source = {"train_x": ROWS, "train_y": Y + 1, "test_x": -ROWS[:2], "test_y": [1, 2], "classes": [1, 2, 3]}
    data = load_data(source)
    assert data.numbered and data.val.y.tolist() == [0, 1]
    for numbered in False, True:
        assert load_labelled(source, data.classes, data.preprocessing, numbered=numbered).y.tolist() == [0, 1]


@pytest.mark.parametrize("classes", [["2", "1", "0"], ["10", "20", "30"]])
def test_names_that_look_like_numbers_are_still_indexed(classes):
    data = load_data({"x": ROWS, "y": Y, "classes": classes})
    assert data.classes == classes and not data.numbered
    np.testing.assert_array_equal(load_labelled((ROWS, Y), classes, data.preprocessing).y, Y)


def test_sample_hashes_never_change():
    def expected(data):
        return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)

    assert sample_hashes(np.frombuffer(b"abc", np.uint8)[None]).tolist() == [-0x1530FE7040E98746]  # ba7816bf8f01cfea
    for dtype, code in ("<f4", "<2f"), (">f4", "<2f"), ("f8", "<2d"):
        assert sample_hashes(np.array([[1.5, -0.0]], dtype)).tolist() == [expected(struct.pack(code, 1.5, 0))]
    for x in X, np.asfortranarray(X), lazy_rows(X, np.arange(30)):
        np.testing.assert_array_equal(sample_hashes(x), [expected(sample.tobytes()) for sample in X], strict=True)


@pytest.mark.parametrize("rows", [[4, 1], Y == 2, slice(3, 9), []])
def test_take(rows):
    names = np.arange(30).astype(str)
    for x in X, lazy_rows(X, np.arange(30)):
        part = Split(x, Y, names.tolist()).take(rows)
        assert isinstance(part.x, LazyArray) == isinstance(x, LazyArray)
        assert (part.y.tolist(), part.names) == (Y[rows].tolist(), names[rows].tolist())
        np.testing.assert_array_equal(part.x[:], X[rows])


@pytest.mark.parametrize("x", [ROWS, X, X / 255])
def test_copies_stay_on_one_side(x, caplog):
    jitter = 1e-5 if x.ndim == 4 and x.dtype.kind == "f" else 0  # equal only once stored
    source = np.concatenate([x, x + jitter]), np.tile(Y, 2)
    first, again, other = (load_data(source, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first.val.x, again.val.x) and not np.array_equal(first.val.x, other.val.x)
    for data in first, other:
        assert not {x.tobytes() for x in data.train.x} & {x.tobytes() for x in data.val.x}
        assert np.bincount(data.val.y).tolist() == [4, 4, 4] and not caplog.text


def test_data_that_is_all_copies_trains_with_a_warning(caplog):
    x = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (25, 1))
    data = load_data((x, x.sum(1) % 2))
    assert np.bincount(data.val.y).tolist() == [10, 10] and len(np.unique(data.train.x, axis=0)) == 4
    assert "identical" in caplog.text
    data = load_data((np.where(Y[:, None] == 2, 0, ROWS), Y))
    assert data.val.y.max() == 1 and "1 class(es) have too few distinct" in caplog.text


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=5, max_size=60), st.integers(0, 9))
def test_any_grouping_leaves_every_class_in_training_and_something_held_out(pairs, seed):
    y, groups = np.array(pairs).T
    kept, held = stratified_split(y, seed, groups)
    assert sorted([*kept, *held]) == list(range(len(y))) and len(held) and set(y[kept]) == set(y)
    if set(groups[kept]) & set(groups[held]):  # only by falling back on a split row by row
        np.testing.assert_array_equal(held, stratified_split(y, seed)[1])


def pictures(size, mode="RGB"):
    return [Image.fromarray(x).resize(size(k)).convert(mode) for k, x in enumerate(X)]


def folder(root, images, parts=("",)):
    for k, image in enumerate(images):
        path = root / parts[k // 3 % len(parts)] / "abc"[k % 3] / f"{k}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    return root


def nearly_grey():
    images = [image.convert("RGB") for image in pictures(lambda k: (200, 200), "L")]
    for image in images:
        r, g, b = image.getpixel((100, 100))
        image.putpixel((100, 100), (min(r + 3, 255), g, b))
    return images


SOURCES = {
    **{name: lambda _, x=x: (x, Y) for name, x in IMAGES.items()},
    "rows": lambda _: (ROWS, Y),
    "masks": lambda _: (X > 127, Y),
    "noise": lambda _: (np.random.default_rng(0).integers(0, 256, (30, 160, 160), np.uint8), Y),
    "tiny arrays": lambda _: (X[:, :6, :6], Y),
    "two parts": lambda _: {"x": X, "y": Y, "test_x": X[:5, :8] / 255, "test_y": Y[:5]},
    "tiny PIL": lambda _: (pictures(lambda k: (6, 6)), Y),
    "grey PIL": lambda _: (pictures(lambda k: (20, 14), "L"), Y),
    "large PIL": lambda _: (pictures(lambda k: (80, 70)), Y),
    "mixed PIL": lambda _: Items(pictures(lambda k: (5 + k, 7))),
    "mixed floats": lambda _: Items(np.asarray(image) / 50 - 2 for image in pictures(lambda k: (20 + k, 20))),
    "two Datasets": lambda _: (Items(pictures(lambda k: (6, 6))), Items(pictures(lambda k: (70 + k, 70)))),
    "folder": lambda root: folder(root, pictures(lambda k: (6, 6))),
    "grey train": lambda root: folder(root, pictures(lambda k: (20 + k, 30), "LA"), ("train", "val")),
    "nearly grey": lambda root: folder(root, nearly_grey()),
}


@pytest.mark.parametrize("name", SOURCES)
def test_loading_again_with_the_saved_preprocessing_changes_nothing(name, tmp_path):
    source = SOURCES[name](tmp_path)
    backbone = replace(BACKBONE, dtype="float32") if name in ("mixed floats", *list(IMAGES)[5:]) else BACKBONE
    for options in [{}] if name == "rows" else [{}, {"image_size": 8}, {"preprocessing": backbone}]:
        first = load_data(source, seed=3, **options)
        saved = Preprocessing(**json.loads(json.dumps(asdict(first.preprocessing))))
        again = load_data(source, seed=3, preprocessing=saved)
        for field in "preprocessing", "fingerprint", "classes", "numbered":
            assert getattr(again, field) == getattr(first, field)
        for one, other in (first.train, again.train), (first.val, again.val):
            np.testing.assert_array_equal(one.x[:], other.x[:], strict=True)
            assert (one.y.tolist(), one.names) == (other.y.tolist(), other.names)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": ROWS, "y": Y[:5]}, "x has 30 samples but y has 5"),
        ({"train_x": ROWS, "train_y": Y, "test_x": ROWS[:, :4], "test_y": Y}, "differ in shape"),
        ({"train_x": X, "train_y": Y, "test_x": ROWS, "test_y": Y}, "differ in shape"),
    ],
)
def test_mismatched_shapes_are_refused_from_the_headers(arrays, message, tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    monkeypatch.setattr(np.lib.npyio.NpzFile, "__getitem__", lambda *_: pytest.fail("unpacked"))
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path / "a.npz")


def test_a_truncated_download_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.FashionMNIST.mirrors", [])
    (raw := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    for part, count in ("train", 60_000), ("t10k", 10_000):
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">II", 2049, count) + bytes(count))
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, count, 28, 28) + bytes(100))
    with pytest.raises(OSError, match="images-idx3-ubyte is incomplete: delete it"):
        load_data("fashion-mnist", data_root=tmp_path)
