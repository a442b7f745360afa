"""`AnchorClassifier`: scikit-learn's own checks, tables, new classes and degenerate data."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_wine, make_circles
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from geolip import AnchorClassifier


def blobs(labels, each, seed=0):
    x = np.eye(8)[: len(labels)].repeat(each, 0)
    return x + 0.1 * np.random.default_rng(seed).normal(size=x.shape), np.repeat(labels, each)


@parametrize_with_checks([AnchorClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_solve_does_not_import_scikit_learn():
    code = "import sys, geolip.solve; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("change", ["none", "scales", "offsets", "huge", "tiny", "one wild value", "constant column"])
def test_a_table_with_columns_of_any_scale(change):
    x, y = load_wine(return_X_y=True)
    x = {
        "scales": x * np.logspace(-12, 12, 13),
        "offsets": x + 1e10,
        "huge": x * 1e25,
        "tiny": x * 1e-25,
        "one wild value": np.where(np.arange(len(x))[:, None] == 5, 1e9, x),
        "constant column": np.c_[x, np.full(len(x), 1e9 + 0.1)],
    }.get(change, x)
    assert cross_val_score(AnchorClassifier(), x, y, cv=3).mean() > 0.94


def test_columns_that_are_small_because_they_are_noise_stay_small():
    x, y = make_circles(400, noise=0.05, factor=0.5, random_state=0)
    x = np.c_[x, 1e-3 * np.random.default_rng(0).normal(size=(400, 100))]
    assert AnchorClassifier().fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.98


def test_partial_fit_equals_one_fit_even_from_a_reused_buffer():
    x, y = blobs(["wasp", "bee", "a much longer name"], 20)
    model, buffer = AnchorClassifier(class_weight={"bee": 2}), np.empty((20, 8))
    for start in (0, 20, 40):
        buffer[:] = x[start : start + 20]
        model.partial_fit(buffer, y[start : start + 20].tolist())
    whole = AnchorClassifier(class_weight={"bee": 2}).fit(x, y)
    assert model.classes_.tolist() == sorted(set(y))
    np.testing.assert_array_equal(model.predict_proba(x), whole.predict_proba(x))
    assert (y[model.similar(x)] == y[:, None]).all()


def test_a_refused_batch_leaves_the_model_as_it_was():
    x, y = blobs([3, 7], 10)
    model = AnchorClassifier().partial_fit(x, y, classes=[3, 5, 7])
    for rows, labels in [(x[:, :3], y), (x * np.nan, y), (x, y.astype(str))]:
        with pytest.raises(ValueError):
            model.partial_fit(rows, labels)
    assert model.classes_.tolist() == [3, 5, 7] and (model.partial_fit(x, y).predict(x) == y).all()


def test_a_weight_for_a_label_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match=r"not in y: .'be'"):
        AnchorClassifier(class_weight={"be": 2}).fit(*blobs(["wasp", "bee"], 5))


def test_one_class_still_knows_a_stranger():
    x, _ = blobs([0, 1], 40)
    model = AnchorClassifier().fit(x[:40], ["only"] * 40)
    assert set(model.predict(x)) == {"only"} and (model.predict_proba(x) == 1).all()
    assert model.score_samples(x[40:]).max() < model.threshold_ < np.median(model.score_samples(x[:40]))


@pytest.mark.parametrize("sizes", [[1, 50, 50], [1, 1, 1], [1, 2, 1]])
def test_a_class_of_one(sizes):
    model = AnchorClassifier().fit(*blobs([0, 1, 2], sizes))
    assert model.score(*blobs([0, 1, 2], 30, seed=1)) > 0.95


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_constant_rows_give_the_commoner_class_and_its_share(value):
    x = np.full((100, 4), value)
    model = AnchorClassifier().fit(x, np.arange(100) < 70)
    assert model.predict(x).all() and model.predict_proba(x)[0, 1] == pytest.approx(0.7, abs=0.07)
    assert (model.score_samples(x) >= model.threshold_).all()


@pytest.mark.parametrize("n_anchors", [None, 30])
def test_duplicate_rows(n_anchors):
    x, y = np.eye(3).repeat(100, 0), np.arange(3).repeat(100)
    model = AnchorClassifier(n_anchors=n_anchors).fit(x, y)
    assert (model.predict_proba(x)[np.arange(300), y] > 0.95).all()
    assert (model.score_samples(x) >= model.threshold_).all()
