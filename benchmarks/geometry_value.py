"""Beyond accuracy: the geolip head against a linear head on calibration, few labels and unseen classes.

    python benchmarks/geometry_value.py CACHE

All on the bundled sample of Fashion-MNIST, with the `small` model and three or five seeds: about 8 minutes of CPU time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from geometry_ablations import PUBLISHED
from record import record
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import Tensor
from trials import SEEDS, arguments, command, run_trials

import geolip
from geolip.train.evaluation import batches, infer

EPOCHS, TUNED = 3, geolip.RECIPES["tuned"]
SAMPLE = geolip.load_data()
HEADS: dict[str, dict[str, Any]] = {
    "tuned": {"head": "geolip"},
    "linear head": {"head": "linear"},
    "all ten terms": {"head": "geolip", "recipe": replace(TUNED, loss=PUBLISHED | {"label_smoothing": 0.1})},
}


def calibration_error(logits: Tensor, labels: Tensor) -> float:
    "The gap between confidence and accuracy, averaged over 15 bins of confidence."
    confidence, answers = logits.softmax(1).max(1)
    gaps = confidence - (answers == labels).float()
    return float((confidence * 15).long().clamp_max(14).bincount(gaps).abs().sum() / len(labels))


def calibration(arm: str, seed: int) -> dict[str, Any]:
    "Of the head's own scores, before any temperature that `fit` sets afterwards."
    run = geolip.fit(epochs=EPOCHS, seed=seed, progress=False, **HEADS[arm])
    with torch.no_grad():
        logits = torch.cat([run.model(x)["scores"].cpu() for x in batches(SAMPLE.val.x, run.model.device)])
    labels = torch.tensor(SAMPLE.val.y)
    scores = {key: run.history[-1].get(key) for key in ("accuracy", "knn_accuracy", "anchors_in_use")}
    scores["calibration"] = calibration_error(logits, labels)
    return {"test": "calibration", "arm": arm, "seed": seed, **scores}


def fit_on(rows: np.ndarray, held_out: np.ndarray, **settings: Any) -> geolip.Run:
    data = {"train_x": SAMPLE.train.x[rows], "train_y": SAMPLE.train.y[rows]}
    data |= {"test_x": SAMPLE.val.x[held_out], "test_y": SAMPLE.val.y[held_out]}
    return geolip.fit(data, progress=False, **settings)


def few_labels(arm: str, per_class: int, seed: int) -> dict[str, Any]:
    rng, y = np.random.default_rng(seed), SAMPLE.train.y
    rows = np.concatenate([rng.choice(np.flatnonzero(y == c), per_class, replace=False) for c in range(10)])
    run = fit_on(rows, np.arange(10), epochs=30, seed=seed, **HEADS[arm])
    accuracy = run.evaluate((SAMPLE.val.x, SAMPLE.val.y))["accuracy"]
    return {"test": "few labels", "arm": arm, "seed": seed, "per_class": per_class, "accuracy": accuracy}


def unseen_classes(arm: str, seed: int) -> dict[str, Any]:
    "Train on six classes. How well does each score tell them from the other four, and from handwritten digits?"
    known = np.random.default_rng(seed).permutation(10)[:6]
    rows, familiar = np.isin(SAMPLE.train.y, known), np.isin(SAMPLE.val.y, known)
    run = fit_on(rows, familiar, epochs=EPOCHS, seed=seed, **HEADS[arm])
    bank = infer(run.model, SAMPLE.train.x[rows])["embedding"]

    def novelty(images: np.ndarray) -> dict[str, Tensor]:
        out = infer(run.model, images)
        scores = {"max-softmax": -out["logits"].softmax(1).amax(1), "kNN": -(out["embedding"] @ bank.T).amax(1)}
        return scores | ({"angle": out["angle"]} if "angle" in out else {})

    digits = torch.nn.functional.interpolate(torch.tensor(load_digits().images[:800, None]), 28, mode="bilinear")
    unseen = {
        "clothes": SAMPLE.val.x[~familiar],
        "digits": (digits * 255 / 16).byte().numpy().reshape(-1, 28, 28, 1),
    }
    usual, auroc = novelty(SAMPLE.val.x[familiar]), {}
    for kind, images in unseen.items():
        truth = [0] * int(familiar.sum()) + [1] * len(images)
        auroc[kind] = {k: roc_auc_score(truth, torch.cat([usual[k], v])) for k, v in novelty(images).items()}
    return {"test": "unseen classes", "arm": arm, "seed": seed, "known": sorted(known.tolist()), "auroc": auroc}


def main() -> None:
    args = arguments(__doc__)
    torch.set_num_threads(1)
    trials: dict[str, Callable[[], dict[str, Any]]] = {}
    trials |= {f"unseen {arm} {s}": partial(unseen_classes, arm, s) for arm in HEADS for s in range(5)}
    trials |= {f"calibration {arm} {s}": partial(calibration, arm, s) for arm in HEADS for s in SEEDS}
    trials |= {f"few {arm} {n} {s}": partial(few_labels, arm, n, s) for arm in HEADS for n in (5, 20) for s in SEEDS}
    record("geometry_value", command("geometry_value", args), epochs=EPOCHS, rows=run_trials(args.cache, trials))


if __name__ == "__main__":
    main()
