"""How well the report's labels to check find labels that were flipped on purpose.

    python benchmarks/labels.py FOLDER [--draws 5]

FOLDER holds the files that benchmarks/features.py writes. In each draw a tenth of the training labels move to another
class at random, and a ranking is scored by its average precision. The baseline is scikit-learn's logistic regression,
cross-validated over ten shuffled folds. It gets the best of three values of C and three scores, picked on the very
flips that are reported. The report's settings were chosen on flips with seeds from 100 up.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from record import record
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict

import geolip

SETS = {
    "flowers_dinov2": "Flowers, DINOv2-small",
    "flowers_resnet18": "Flowers, resnet18",
    "banking77_minilm": "Banking77, MiniLM",
}


def flip(labels: np.ndarray, seed: int) -> np.ndarray:
    rng, n_classes = np.random.default_rng(seed), labels.max() + 1
    chosen = rng.permutation(len(labels)) < len(labels) // 10
    return np.where(chosen, (labels + rng.integers(1, n_classes, len(labels))) % n_classes, labels)


def regression_scores(x: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    "The usual ways to rank labels from out-of-fold probabilities. Higher is more doubtful."
    x = x - x.mean(0)
    x /= np.sqrt(np.square(x).sum(1).mean())
    folds, scores = StratifiedKFold(10, shuffle=True, random_state=seed), {}
    for c in (0.3, 1, 3):
        p = cross_val_predict(LogisticRegression(C=c, max_iter=1000), x, labels, cv=folds, method="predict_proba")
        is_own = np.arange(p.shape[1]) == labels[:, None]
        own, rival = p[is_own], np.where(is_own, 0, p).max(1)
        scores |= {f"self-confidence, C={c}": -own, f"margin, C={c}": rival - own, f"ratio, C={c}": rival / own}
    return scores


def report_scores(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    ranked = [sample["row"] for sample in geolip.inspect(x, labels=labels).labels_to_check]
    return -np.argsort(ranked)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=5)
    args, results = parser.parse_args(), []
    for file, name in SETS.items():
        data = np.load(args.folder / f"{file}.npz")
        x, truth = data["train_x"], np.unique(data["train_y"], return_inverse=True)[1]
        precision = defaultdict(list)
        for seed in range(args.draws):
            labels = flip(truth, seed)
            for method, scores in ({"report": report_scores(x, labels)} | regression_scores(x, labels, seed)).items():
                precision[method].append(round(average_precision_score(labels != truth, scores), 4))
        ours, best = precision.pop("report"), max(precision, key=lambda method: np.mean(precision[method]))
        results.append({"set": name, "rows": len(x), "report": ours, "regression": precision[best], "best": best})
        print(results[-1], flush=True)
    record("labels", f"python benchmarks/labels.py FOLDER --draws {args.draws}", sets=results)


if __name__ == "__main__":
    main()
