"""What does the geometry buy? The tuned head with each part removed, and against a linear head beyond accuracy.

    python benchmarks/geometry_value.py CACHE

All on the bundled sample of Fashion-MNIST, with the `small` model and three seeds: about 15 minutes of CPU time. The
`tuned` recipe leaves seven loss terms out, so the removals start from that recipe with all ten at their published
weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from record import record
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import Tensor
from trials import SEEDS, arguments, command, run_trials

import geolip
from geolip.objective import LOSS_DOMAINS
from geolip.train.evaluation import infer

EPOCHS, TUNED = 3, geolip.RECIPES["tuned"]
SAMPLE = geolip.load_data()


def all_terms_but(*terms: str) -> geolip.Recipe:
    return replace(TUNED, loss={"label_smoothing": 0.1} | {f"w_{term}": 0.0 for term in terms})


REMOVALS: dict[str, dict[str, Any]] = {
    "tuned": {},
    "linear head": {"head": "linear"},
    "all ten terms": {"recipe": all_terms_but()},
    "no MagnitudeFlow": {"recipe": all_terms_but()},
    "no patchwork": {"recipe": all_terms_but()},
    "no push": {"recipe": replace(all_terms_but(), push=None)},
    "no embedding NCE": {"recipe": all_terms_but("nce_emb")},
    "no geometric losses": {"recipe": all_terms_but(*LOSS_DOMAINS["geometric"])},
    "no internal losses": {"recipe": all_terms_but(*LOSS_DOMAINS["internal"])},
}


@contextmanager
def removed(arm: str) -> Iterator[None]:
    "Have MagnitudeFlow answer 1, or the patchwork 0, without computing anything."
    stand_ins: dict[str, tuple[type, Callable[..., object]]] = {
        "no MagnitudeFlow": (geolip.MagnitudeFlow, lambda self, emb, tri, length: (1.0, torch.ones_like(length))),
        "no patchwork": (geolip.Patchwork, lambda self, tri: tri.new_zeros(len(tri), self.output_dim)),
    }
    if arm not in stand_ins:
        yield
        return
    with patch.object(stand_ins[arm][0], "forward", autospec=True, side_effect=stand_ins[arm][1]) as forward:
        yield
        assert forward.called


def calibration_error(logits: Tensor, labels: Tensor) -> float:
    "The gap between confidence and accuracy, averaged over 15 bins of confidence."
    confidence, answers = logits.softmax(1).max(1)
    gaps = confidence - (answers == labels).float()
    return float((confidence * 15).long().clamp_max(14).bincount(gaps).abs().sum() / len(labels))


def removal(arm: str, seed: int) -> dict[str, Any]:
    with removed(arm):
        run = geolip.fit(epochs=EPOCHS, seed=seed, progress=False, **REMOVALS[arm])
        logits, labels = infer(run.model, SAMPLE.val.x)["logits"], torch.tensor(SAMPLE.val.y)
    scores = {key: run.history[-1].get(key) for key in ("accuracy", "knn_accuracy", "anchors_in_use")}
    return {"test": "removal", "arm": arm, "seed": seed, **scores, "calibration": calibration_error(logits, labels)}


def fit_on(rows: np.ndarray, held_out: np.ndarray, **settings: Any) -> geolip.Run:
    data = {"train_x": SAMPLE.train.x[rows], "train_y": SAMPLE.train.y[rows]}
    data |= {"test_x": SAMPLE.val.x[held_out], "test_y": SAMPLE.val.y[held_out]}
    return geolip.fit(data, progress=False, **settings)


def few_labels(arm: str, per_class: int, seed: int) -> dict[str, Any]:
    rng, y = np.random.default_rng(seed), SAMPLE.train.y
    rows = np.concatenate([rng.choice(np.flatnonzero(y == c), per_class, replace=False) for c in range(10)])
    run = fit_on(rows, np.arange(10), epochs=30, seed=seed, **REMOVALS[arm])
    accuracy = run.evaluate((SAMPLE.val.x, SAMPLE.val.y))["accuracy"]
    return {"test": "few labels", "arm": arm, "seed": seed, "per_class": per_class, "accuracy": accuracy}


def unseen_classes(arm: str, seed: int) -> dict[str, Any]:
    "Train on six classes. How well does each score tell them from the other four, and from handwritten digits?"
    known = np.random.default_rng(seed).permutation(10)[:6]
    rows, familiar = np.isin(SAMPLE.train.y, known), np.isin(SAMPLE.val.y, known)
    run = fit_on(rows, familiar, epochs=EPOCHS, seed=seed, **REMOVALS[arm])
    bank = infer(run.model, SAMPLE.train.x[rows])["embedding"]

    def strangeness(images: np.ndarray) -> dict[str, Tensor]:
        out = infer(run.model, images)
        scores = {"max-softmax": -out["logits"].softmax(1).amax(1), "kNN": -(out["embedding"] @ bank.T).amax(1)}
        return scores | ({"angle": out["angle"]} if "angle" in out else {})

    digits = torch.nn.functional.interpolate(torch.tensor(load_digits().images[:800, None]), 28, mode="bilinear")
    strangers = {
        "clothes": SAMPLE.val.x[~familiar],
        "digits": (digits * 255 / 16).byte().numpy().reshape(-1, 28, 28, 1),
    }
    usual, auroc = strangeness(SAMPLE.val.x[familiar]), {}
    for kind, images in strangers.items():
        truth = [0] * int(familiar.sum()) + [1] * len(images)
        auroc[kind] = {k: roc_auc_score(truth, torch.cat([usual[k], v])) for k, v in strangeness(images).items()}
    return {"test": "unseen classes", "arm": arm, "seed": seed, "known": sorted(known.tolist()), "auroc": auroc}


def main() -> None:
    args = arguments(__doc__)
    torch.set_num_threads(1)
    heads = list(REMOVALS)[:3]
    trials: dict[str, Callable[[], dict[str, Any]]] = {}
    trials |= {f"unseen {arm} {s}": partial(unseen_classes, arm, s) for arm in heads for s in range(5)}
    trials |= {f"removal {arm} {s}": partial(removal, arm, s) for arm in REMOVALS for s in SEEDS}
    trials |= {f"few {arm} {n} {s}": partial(few_labels, arm, n, s) for arm in heads for n in (5, 20) for s in SEEDS}
    record("geometry_value", command("geometry_value", args), epochs=EPOCHS, rows=run_trials(args.cache, trials))


if __name__ == "__main__":
    main()
