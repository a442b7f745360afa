"""Held-out samples are no copies of training samples, and a run knows which they were."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from geolip.data.loading import load_data, load_labelled
from geolip.data.preprocessing import Preprocessing
from geolip.data.splits import SampleRecord, find_copies, mark, sample_hashes, stratified_split

RNG = np.random.default_rng(0)
PICTURES = np.stack([Image.fromarray(x).resize((48, 48)) for x in RNG.integers(0, 256, (60, 6, 6, 3), np.uint8)])
ROWS, Y = RNG.normal(size=(60, 8)), np.arange(60) % 2


def saved_again(pictures, side=48, quality=70):
    def one(picture):
        Image.fromarray(picture).resize((side, side)).save(file := BytesIO(), "JPEG", quality=quality)
        return Image.open(file).resize((48, 48))

    return np.stack([one(picture) for picture in pictures])


def scored(source, data, **options):
    record = SampleRecord.from_state_dict(data.record.state_dict())
    return load_labelled(source, data.classes, data.preprocessing, numbered=data.numbered, record=record, **options)


def test_near_copies_stay_on_one_side():
    x = np.concatenate([PICTURES, saved_again(PICTURES), saved_again(PICTURES, 32, 90)])
    data = load_data((x, np.tile(Y, 3)))
    assert len(data.val) == 36 and not set(data.train.rows % 60) & set(data.val.rows % 60)
    assert len(set(data.train.groups)) == len(set(zip(data.train.groups, data.train.rows % 60, strict=True))) == 48


def test_lookalike_clothes_are_not_merged():
    data = load_data()
    assert len(set(data.train.groups)) == 10_000 and (len(data.val), data.val.copies) == (2000, 0)


@pytest.mark.parametrize("noise", [0, 3])
def test_scans_that_differ_in_one_spot_are_not_merged(noise):
    grey = PICTURES[..., :1] // 2 + 20
    for backgrounds in grey, grey[[0] * 60]:
        spotted = backgrounds + np.random.default_rng(0).normal(0, noise, grey.shape)
        for k, scan in enumerate(spotted):
            scan[2 + k // 8 * 5 :, 2 + k % 8 * 5 :][:4, :4] += 70
        clean, spotted = np.unique(backgrounds, axis=0), spotted.astype(np.uint8)
        assert len(set(find_copies(np.concatenate([clean, spotted]))[1])) == len(clean) + 60
        assert not find_copies(clean, 0)[0].has(mark(spotted, 1)).any()


def test_frames_that_differ_in_noise_alone_are_not_merged():
    frames = PICTURES[Y] / 2 + np.random.default_rng(0).normal(50, 2, PICTURES.shape)
    marks, groups = find_copies(frames[:50].astype(np.uint8))
    assert len(set(groups)) == 50 and not marks.has(mark(frames[50:].astype(np.uint8))).any()


@pytest.mark.parametrize(("x", "copy"), [(ROWS, np.copy), (PICTURES, saved_again)])
def test_copies_are_left_out_of_a_given_part(x, copy, caplog):
    source = {"train_x": x[:40], "train_y": Y[:40], "test_x": copy(x[30:]), "test_y": Y[30:]}
    data = load_data(source)
    assert "left 10 of 30 samples out" in caplog.text and len(data.train) == 40
    for split in data.val, scored(source, data, own=True), scored((copy(x[30:])[::-1], Y[30:][::-1]), data):
        assert (len(split), split.copies) == (20, 10)
    assert data.val.name(0) == "test_x[10]"
    whole = scored(source, data, part="all")
    assert (whole.name(39), whole.name(40), whole.groups[30]) == ("train_x[39]", "test_x[0]", whole.groups[40])


def test_a_given_part_of_nothing_but_copies_is_replaced():
    source = {"train_x": ROWS, "train_y": Y, "test_x": ROWS[:9], "test_y": Y[:9]}
    data = load_data(source)
    assert (len(data.train), len(data.val), data.val.copies) == (48, 12, 9)
    np.testing.assert_array_equal(scored(source, data, own=True).x, data.val.x)


def test_changed_data_is_named_and_not_guessed_at(caplog):
    data = load_data((PICTURES[:50], Y[:50]))
    np.testing.assert_array_equal(scored((PICTURES[:50], Y[:50]), data, own=True).rows, data.val.rows)
    assert not caplog.text
    np.testing.assert_array_equal(scored((PICTURES, Y), data, own=True).rows, data.val.rows)
    assert "has changed" in caplog.text
    again = saved_again(PICTURES[:50]), Y[:50]
    with pytest.raises(ValueError, match=r"has changed.*10 of its 10 held-out"):
        scored(again, data, own=True)
    np.testing.assert_array_equal(scored(again, data).rows, data.val.rows)
    with pytest.raises(ValueError, match="trained on all 40"):
        scored((data.train.x, data.train.y), data)


def test_the_record_is_too_small_to_hold_the_pictures():
    state = load_data((PICTURES, Y)).record.state_dict()
    assert sum(tensor.nbytes for tensor in state.values()) < 90 * len(PICTURES)


def test_a_resumed_run_takes_its_split_from_its_record():
    first = load_data((PICTURES, Y), seed=1, holdout=0.5)
    again = load_data((PICTURES, Y), preprocessing=first.preprocessing, record=first.record)
    assert len(first.val) == 30 and again.val.rows.tolist() == first.val.rows.tolist()


def test_a_record_of_format_2_keeps_its_split_and_knows_changed_data():
    x, y = np.concatenate([PICTURES, saved_again(PICTURES)]), np.tile(Y, 2)
    kept, held = stratified_split(y, 0, sample_hashes(x))
    record = SampleRecord.from_state_dict({"hashes": sample_hashes(x[kept])})
    data = load_data((x, y), preprocessing=Preprocessing(x.shape[1:], crop=1.0, white=255), record=record)
    assert data.val.rows.tolist() == scored((x, y), data, own=True).rows.tolist() == held.tolist()
    with pytest.raises(ValueError, match="has changed"):
        scored((x ^ 1, y), data, own=True)


def test_nothing_held_out():
    data = load_data((ROWS, Y), holdout=0)
    assert (len(data.train), len(data.val)) == (60, 0)
    with pytest.raises(ValueError, match="held no samples out"):
        scored((ROWS, Y), data, own=True)
    with pytest.raises(ValueError, match="holdout"):
        load_data((ROWS, Y), holdout=1)


def test_an_update_adds_classes_and_moves_no_sample_across_the_split():
    labels = np.array([7, 3] * 20 + [5] * 20)
    first = load_data((PICTURES[:40], labels[:40]))
    run = {"preprocessing": first.preprocessing, "known": first.label_values, "record": first.record}
    data = load_data((saved_again(PICTURES), labels), seed=9, **run)
    assert (data.classes, data.label_values) == (["3", "7", "5"], [3, 7, 5])
    assert data.val.rows[:-4].tolist() == first.val.rows.tolist() and data.val.y[-4:].tolist() == [2] * 4
    assert data.record.trained(PICTURES).sum() == 48
    one = load_data((PICTURES[-1:], [11]), **run)
    assert (one.label_values, one.train.y.tolist(), len(one.val)) == ([3, 7, 11], [2], 0)
