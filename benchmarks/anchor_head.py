"""`AnchorClassifier` at its defaults against a tuned logistic regression and a tuned SVC.

    python benchmarks/anchor_head.py accuracy FEATURES
    python benchmarks/anchor_head.py timing FEATURES
    python benchmarks/anchor_head.py scaling

FEATURES is the folder that features.py wrote. The peers' answers are cached in it. Run `timing` and `scaling`
on a quiet machine, with no OPENBLAS_CORETYPE or OPENBLAS_L2_SIZE set, since those can slow scikit-learn.
"""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import sklearn
from joblib import Memory
from record import record
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity, rbf_kernel
from sklearn.model_selection import StratifiedKFold, StratifiedShuffleSplit, train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from geolip import AnchorClassifier

SETS = {
    "banking77_minilm": "Banking77, MiniLM",
    "cifar100_dinov2": "CIFAR-100, DINOv2",
    "cifar100_resnet18": "CIFAR-100, resnet18",
    "flowers_resnet18": "Flowers, resnet18",
    "flowers_dinov2": "Flowers, DINOv2",
}
TABLES = {"Digits": datasets.load_digits, "Breast cancer": datasets.load_breast_cancer, "Wine": datasets.load_wine}
Task = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # training rows and labels, test rows and labels


def load(file: Path) -> Task:
    data = np.load(file)
    y, test_y = (np.searchsorted(np.unique(data["train_y"]), data[f"{part}_y"]) for part in ("train", "test"))
    return data["train_x"].astype(np.float32), y, data["test_x"].astype(np.float32), test_y


def draw(task: Task, sizes: dict[int, int | None], seed: int) -> Task:
    "Only the classes in `sizes`, each with that many training rows (None: all)."
    x, y, test_x, test_y = task
    rng, tested = np.random.default_rng(seed), np.isin(test_y, list(sizes))
    rows = np.concatenate([rng.permutation(np.flatnonzero(y == c))[:size] for c, size in sizes.items()])
    return x[rows], y[rows], test_x[tested], test_y[tested]


def centred(x: np.ndarray, test_x: np.ndarray, by_column: bool = False) -> list[np.ndarray]:
    "Rows of mean 0 and mean squared length 1, so that one grid of settings suits every set."
    scaler = StandardScaler(with_std=by_column).fit(x)
    x, test_x = scaler.transform(x), scaler.transform(test_x)
    return [rows / np.sqrt(np.square(x).sum(1).mean()) for rows in (x, test_x)]


def tuned_regression(balanced: bool = False) -> LogisticRegressionCV:
    weighting = {"class_weight": "balanced", "scoring": "balanced_accuracy"} if balanced else {"scoring": "accuracy"}
    grid = [0.1, 0.3, 1, 3, 10, 30, 100] if balanced else [1, 3, 10, 30, 100]
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    return LogisticRegressionCV(
        Cs=grid, cv=folds, l1_ratios=[0], max_iter=500, use_legacy_attributes=False, **weighting
    )


def regression(x: np.ndarray, test_x: np.ndarray, y: np.ndarray, balanced: bool = False) -> tuple[np.ndarray, float]:
    "Probabilities for the test rows, and the C chosen."
    model = tuned_regression(balanced).fit(x, y)
    return model.predict_proba(test_x), float(model.C_)


def regression_at(x: np.ndarray, test_x: np.ndarray, y: np.ndarray, c: float) -> np.ndarray:
    return LogisticRegression(C=c, max_iter=500).fit(x, y).predict_proba(test_x)


def svc(x: np.ndarray, test_x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, dict]:
    "Answers for the test rows, and the settings chosen: on a fifth of the rows, or by three folds if there are few."
    large = len(y) > 5000
    splitter = StratifiedShuffleSplit(1, test_size=0.2, random_state=0) if large else StratifiedKFold(3)
    right = {(gamma, c): 0 for gamma in (1, 0.5, 2) for c in (3, 1, 10)}
    for inner, held in splitter.split(x, y):
        for gamma in (1, 0.5, 2):
            k, held_k = (rbf_kernel(x[rows], x[inner], gamma=gamma).astype(float) for rows in (inner, held))
            for c in (3, 1, 10):
                right[gamma, c] += (SVC(C=c, kernel="precomputed").fit(k, y[inner]).predict(held_k) == y[held]).sum()
    gamma, c = max(right, key=right.get)
    model = SVC(C=c, kernel="precomputed").fit(rbf_kernel(x, gamma=gamma), y)
    return model.predict(rbf_kernel(test_x, x, gamma=gamma)), {"gamma": gamma, "C": c}


def calibration_error(sure: np.ndarray, right: np.ndarray) -> float:
    "The mean gap between confidence and accuracy, over ten bins of equal size."
    return sum(abs((sure - right)[rows].sum()) for rows in np.array_split(sure.argsort(), 10)) / len(sure)


def mean(rows: list[dict]) -> dict:
    return {key: round(float(np.mean([row[key] for row in rows])), 5) for key in rows[0]}


def compare(task: Task, cache: Memory, by_column: bool = False) -> dict:
    x, y, test_x, test_y = task
    model, scaled = AnchorClassifier().fit(x, y), centred(x, test_x, by_column)
    p, (q, _) = model.predict_proba(test_x), cache.cache(regression)(*scaled, y)
    as_if_calibrated = np.random.default_rng(0).random((20, len(p))) < p.max(1)
    return {
        "rows": len(y),
        "anchors": np.mean(p.argmax(1) == test_y),
        "regression": np.mean(q.argmax(1) == test_y),
        "svc": np.mean(cache.cache(svc)(*scaled, y)[0] == test_y),
        "calibration": calibration_error(p.max(1), p.argmax(1) == test_y),
        "regression_calibration": calibration_error(q.max(1), q.argmax(1) == test_y),
        "calibration_noise": np.mean([calibration_error(p.max(1), right) for right in as_if_calibrated]),
        "false_alarms": np.mean(model.score_samples(test_x) < model.threshold_),
    }


def unseen(task: Task, known: np.ndarray, c: float, cache: Memory) -> dict:
    "How well each signal tells test rows of the `known` classes from the others."
    x, y, _, _ = draw(task, dict.fromkeys(known), 0)
    test_x, seen = task[2], np.isin(task[3], known)
    model = AnchorClassifier().fit(x, y)
    signals = {
        "familiarity": model.score_samples(test_x),
        "softmax": model.predict_proba(test_x).max(1),
        "regression_softmax": cache.cache(regression_at)(*centred(x, test_x), y, c).max(1),
        "knn": cosine_similarity(test_x, x).max(1),
    }
    flagged = signals["familiarity"] < model.threshold_
    rates = {"caught": flagged[~seen].mean(), "false_alarms": flagged[seen].mean()}
    return {name: roc_auc_score(seen, signal) for name, signal in signals.items()} | rates


def rare(task: Task, classes: np.ndarray, seed: int, cache: Memory) -> dict:
    "Recall of the first class, cut to 8 rows, and of the others."
    x, y, test_x, test_y = draw(task, dict.fromkeys(classes) | {classes[0]: 8}, seed)
    answers = {
        "anchors": AnchorClassifier().fit(x, y).predict(test_x),
        "regression": np.unique(y)[cache.cache(regression)(*centred(x, test_x), y, True)[0].argmax(1)],
    }
    parts = {"rare": test_y == classes[0], "others": test_y != classes[0]}
    return {f"{who}_{part}": (got == test_y)[parts[part]].mean() for who, got in answers.items() for part in parts}


def updated(task: Task) -> float:
    "Accuracy after the last eleventh of the classes (at least one) has been added by `partial_fit`."
    x, y, test_x, test_y = task
    old = y <= y.max() - max(1, (y.max() + 1) // 11)
    return AnchorClassifier().fit(x[old], y[old]).partial_fit(x[~old], y[~old]).score(test_x, test_y)


def accuracy(folder: Path, cache: Memory) -> dict:
    sets = []
    for name, title in SETS.items():
        x, y, test_x, _ = task = load(folder / f"{name}.npz")
        classes, c = np.unique(y), cache.cache(regression)(*centred(x, test_x), y)[1]
        few = len(classes) == 5  # then each class takes its turn as the unseen or the rare one
        fives = [np.roll(classes, i) if few else np.random.default_rng(i).permutation(classes)[:5] for i in range(5)]
        sets.append(
            {
                "name": title,
                "full": mean([compare(task, cache)]),
                "few_shot": mean([compare(draw(task, dict.fromkeys(classes, 10), i), cache) for i in range(5)]),
                "unseen": mean([unseen(task, classes[classes % 5 != i], c, cache) for i in range(5 if few else 1)]),
                "two_classes": mean([unseen(task, five[:2], c, cache) for five in fives]),
                "rare": mean([rare(task, five, i, cache) for i, five in enumerate(fives)]),
                "updated": updated(task),
            }
        )
        print(sets[-1], flush=True)
    tables = []
    for name, read in TABLES.items():
        x, y = read(return_X_y=True)
        splits = [train_test_split(x, y, test_size=1 / 3, stratify=y, random_state=i) for i in range(5)]
        tables.append({"name": name} | mean([compare((a, c, b, d), cache, by_column=True) for a, b, c, d in splits]))
    return {"sets": sets, "tables": tables}


def timed(function: Callable, *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return round(time.perf_counter() - start, 2)


def timing(folder: Path, cache: Memory) -> Iterator[dict]:
    "The SVC's search is timed only where it might be the quicker peer: where one fit alone beats the regression."
    AnchorClassifier().fit(*datasets.load_wine(return_X_y=True))  # start PyTorch's threads
    for name, title in list(SETS.items())[:3]:
        x, y, test_x, _ = load(folder / f"{name}.npz")
        x_scaled, test_scaled = centred(x, test_x)
        _, settings = cache.cache(svc)(x_scaled, test_scaled, y)
        row = {
            "name": title,
            "anchors": timed(AnchorClassifier().fit, x, y),
            "regression": timed(tuned_regression().fit, x_scaled, y),
            "svc_one_fit": timed(SVC(**settings).fit, x_scaled, y),
        }
        yield row | {
            "svc": timed(svc, x_scaled, test_scaled[:1], y) if row["svc_one_fit"] < row["regression"] else None
        }


def scaling(rows: int, classes: int) -> dict:
    "Run in a process of its own, so that the peak of its memory is this fit's."
    rng = np.random.default_rng(0)
    centres, y = rng.standard_normal((classes, 384), np.float32) / 3, np.arange(rows + 5000) % classes
    x = rng.standard_normal((len(y), 384), np.float32)
    for start in range(0, len(y), 1000):
        x[start : start + 1000] += centres[y[start : start + 1000]]
    model, before = AnchorClassifier(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    taken = timed(model.fit, x[:rows], y[:rows])
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e9  # Linux counts in KiB
    right = model.score(x[rows:], y[rows:])
    return {"rows": rows, "classes": classes, "seconds": taken, "extra_gb": round(extra, 2), "accuracy": right}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["accuracy", "timing", "scaling"])
    parser.add_argument("features", type=Path, nargs="?")
    args = parser.parse_args()
    command = f"python benchmarks/anchor_head.py {args.part}"
    code = joblib.hash((Path(__file__).read_bytes(), sklearn.__version__))  # all that the peers' answers depend on
    cache = Memory(args.features and args.features / "peers" / code, verbose=0)
    if args.part != "scaling" and not args.features:
        parser.error(f"{args.part} needs the folder of features")
    if args.part == "accuracy":
        record("anchor_head_accuracy", command + " FEATURES", **accuracy(args.features, cache))
    elif args.part == "timing":
        record("anchor_head_timing", command + " FEATURES", rows=list(timing(args.features, cache)))
    else:
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            rows = list(pool.map(scaling, [62_500, 250_000, 1_000_000, 50_000], [100, 100, 100, 5000]))
        record("anchor_head_scaling", command, rows=rows)


if __name__ == "__main__":
    main()
