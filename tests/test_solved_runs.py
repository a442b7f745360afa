"""The anchor head as `fit` and `update` give it."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import geolip

QUIET = {"progress": False, "device": "cpu"}


def clusters(classes, each, noise=1.0, seed=0, width=64):
    centres, y = np.random.default_rng(99).normal(size=(200, width)), np.repeat(list(classes), each)
    return (centres[y] + noise * np.random.default_rng(seed).normal(size=(len(y), width))).astype("f4"), y


def column(answers, key):
    return np.array([answer[key] for answer in answers])


def test_a_solve_is_one_entry_and_training_options_get_one_notice(caplog):
    calls = []
    run = geolip.fit(clusters(range(3), 20), epochs=9, flip=True, batch_size=4, on_epoch=calls.append, **QUIET)
    assert isinstance(run.model.head, geolip.AnchorHead) and calls == [run] and len(run.history) == 1
    assert len(caplog.messages) == 1 and caplog.messages[0].startswith("epochs, batch_size, flip not used")


def test_a_backbone_trains_under_a_linear_head_and_ends_with_a_solved_one(stripes):
    heads, options = [], {"epochs": 3, "batch_size": 8, **QUIET}
    run = geolip.fit(stripes, on_epoch=lambda run: heads.append(type(run.model.head).__name__), **options)
    assert heads == ["LinearHead", "LinearHead", "AnchorHead"] and len(run.history) == 3
    linear = geolip.fit(stripes, head="linear", **options)
    torch.testing.assert_close(run.model.backbone.state_dict(), linear.model.backbone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("head", ["anchors", "geolip", "linear"])
@pytest.mark.parametrize("noise", [1.0, 2.5])
def test_probabilities_and_false_alarms_mean_what_they_say(head, noise):
    epochs = None if head == "anchors" else 8
    run = geolip.fit(clusters(range(30), 50, noise), head=head, epochs=epochs, **QUIET)
    x, y = clusters(range(30), 40, noise, seed=1)
    answers = run.predict(x)
    assert np.mean(column(answers, "label") == y) == pytest.approx(column(answers, "probability").mean(), abs=0.05)
    assert 0.01 < column(answers, "unfamiliar").mean() < 0.1
    if noise == 1:
        assert column(run.predict(clusters(range(30, 60), 5)[0]), "unfamiliar").mean() > 0.8


def test_similar_names_training_rows_of_the_answered_class():
    x, y = clusters(range(4), 25)
    run = geolip.fit((x, y), **QUIET)
    held = set(geolip.load_data((x, y)).val.rows)
    for row, answer in enumerate(run.predict(x)):
        rows = [int(name[2:-1]) for name in answer["similar"]]
        assert len(rows) == 3 and set(y[rows]) == {answer["label"]} and not held & set(rows)
        assert row in held or rows[0] == row


def test_with_nothing_held_out_the_scores_are_cross_validated(tmp_path):
    x, y = clusters(range(4), 40)
    run = geolip.fit((x, np.random.default_rng(0).permutation(y)), tmp_path, holdout=0, **QUIET)
    assert len(run.features[0]) == 160 and run.history[0]["accuracy"] < 0.4  # the labels mean nothing
    scores = geolip.load(tmp_path).evaluate()
    assert (scores["count"], scores["cross_validated"], scores["accuracy"]) == (160, True, run.history[0]["accuracy"])
    assert geolip.fit((x, y), holdout=0, **QUIET).history[0]["accuracy"] > 0.95


def test_a_rare_class_counts(capsys):
    x, y = (np.concatenate(part) for part in zip(clusters(range(4), 200, 2.0), clusters([4], 10, 2.0, 1), strict=True))
    rare, run = clusters([4], 300, 2.0, seed=2)[0], geolip.fit((x, y), device="cpu")
    printed, train = capsys.readouterr().out, geolip.load_data((x, y)).train
    assert "balanced" in printed and "too small to score" in printed and "scored: '4'" in printed
    peer = LogisticRegression(class_weight="balanced", max_iter=1000).fit(train.x, train.y)
    recall = np.mean(column(run.predict(rare), "label") == 4)
    assert recall >= np.mean(peer.predict(rare) == 4)
    assert recall > np.mean(column(geolip.fit((x, y), class_weight=None, **QUIET).predict(rare), "label") == 4)


def test_an_update_learns_a_class_without_the_old_data_and_leaves_the_old_run(tmp_path):
    geolip.fit(clusters(range(5), 20), tmp_path / "old", **QUIET)
    before = {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    x, y = clusters([0, 3, 70], 20, seed=1)
    run = geolip.load(tmp_path / "old")
    assert column(run.predict(x[y == 70]), "unfamiliar").all()
    assert run.update(clusters([70], 10, seed=2), tmp_path / "new") is run
    new = geolip.load(tmp_path / "new")
    assert new.predict(x) == run.predict(x) and column(new.predict(x), "label").tolist() == y.tolist()
    assert new.evaluate()["count"] == 22 and len(new.history) == 2
    assert before == {path.name: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    assert new.update(clusters([71], 1)).labels == [0, 1, 2, 3, 4, 70, 71]


def test_samples_given_again_count_once_keep_their_side_and_take_their_new_label(caplog):
    x, y = clusters(range(3), 20)
    run = geolip.fit((x, y), **QUIET)
    held = run.features[1].names
    run.update((x, np.where(y == 2, 5, y)))
    assert (len(run.features[0]), run.features[1].names) == (48, [f"update 1: {name}" for name in held])
    assert set(column(run.predict(x[y == 2]), "label")) == {5}
    assert "60 sample(s) were in the run already" in caplog.text


def test_an_update_leaves_a_trained_backbone_as_it_is(stripes):
    x, y = stripes
    run = geolip.fit((x[y != "plain"], y[y != "plain"]), epochs=6, batch_size=8, **QUIET)
    before = {name: value.clone() for name, value in run.model.backbone.state_dict().items()}
    run.update((x[y == "plain"], y[y == "plain"]))
    torch.testing.assert_close(run.model.backbone.state_dict(), before, rtol=0, atol=0)
    assert run.evaluate()["accuracy"] == 1 and run.evaluate()["per_class"]["plain"]["count"] == 4


def test_an_update_cannot_take_the_last_held_out_samples_from_a_trained_backbone(stripes, stripes_run):
    run = geolip.load(stripes_run, device="cpu")
    answers = run.predict(stripes[0])
    with pytest.raises(ValueError, match="raise holdout"):
        run.update(stripes, holdout=0)
    assert run.predict(stripes[0]) == answers


def test_an_update_that_cannot_be_made_says_why_and_changes_nothing(tmp_path):
    x, y = clusters(range(3), 20)
    run = geolip.fit((x, y), tmp_path, **QUIET)
    answers = run.predict(x)
    with pytest.raises(ValueError, match="64 features"):
        run.update((x[:, :9], y + 3))
    assert run.predict(x) == answers
    with pytest.raises(ValueError, match="--head anchors"):
        geolip.fit((x, y), head="linear", epochs=1, **QUIET).update((x, y))
    (tmp_path / "features.npz").unlink()
    assert geolip.load(tmp_path).predict(x) == answers
    with pytest.raises(FileNotFoundError, match=r"features\.npz"):
        geolip.load(tmp_path).update((x, y))


def test_an_update_tells_its_rows_from_the_first_and_names_classes_that_its_score_misses(caplog):
    first, more = clusters(range(2), 20), clusters([2], 10)
    run = geolip.fit(first, holdout=0, **QUIET)
    run.update(more, holdout=0.3)
    assert "too small to score, with fewer than 3 samples scored: '0', '1'" in caplog.text
    assert run.predict(first[0][0])[0]["similar"][0] == "x[0]"
    assert all(name.startswith("update 1: x[") for name in run.predict(more[0][0])[0]["similar"])


@pytest.mark.parametrize(
    ("old", "new", "message"), [([1, 2], "a", "type int"), ([False, True], 2, "type bool"), (["a", "b"], 7, "number 7")]
)
def test_a_new_class_has_the_type_of_the_old(old, new, message):
    run = geolip.fit((clusters(range(2), 5)[0], np.repeat(old, 5)), **QUIET)
    with pytest.raises(ValueError, match=message):
        run.update((clusters([2], 5)[0], [new] * 5))


def test_a_score_on_the_training_rows_is_called_so():
    assert "100.0% training accuracy" in repr(geolip.fit(clusters(range(3), 1), **QUIET))
