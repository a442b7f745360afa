"""The GeoLIP head at its defaults against a tuned logistic regression, on rows of features.

    python benchmarks/embeddings.py [--cifar100 FILE.npz]

The regression's C, and whether to standardise, are chosen by three-fold cross-validation on the training rows. The
DINOv2-small features are of CIFAR-100 images enlarged to 112 pixels, and need the `adapters` extra.
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from record import record
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel

import geolip
from geolip.data.preprocessing import Normalize

Task = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@torch.no_grad()
def dino_features(images: np.ndarray) -> np.ndarray:
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval().bfloat16()
    prepare = Normalize(geolip.Preprocessing((32, 32, 3), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    batches = (F.interpolate(prepare(batch), 112, mode="bicubic") for batch in torch.tensor(images).split(64))
    return torch.cat([model(batch.bfloat16()).pooler_output.float() for batch in batches]).numpy()


def two_thirds(x: np.ndarray, y: np.ndarray) -> Task:
    train, test = np.split(np.random.default_rng(1).permutation(len(y)), [round(len(y) * 2 / 3) + 2])
    return x[train], y[train], x[test], y[test]


def compare(train_x: np.ndarray, train_y: np.ndarray, test_x: np.ndarray, test_y: np.ndarray) -> dict:
    steps = Pipeline([("scale", "passthrough"), ("fit", LogisticRegression(max_iter=500))])
    grid = {"scale": [StandardScaler(), StandardScaler(with_std=False)], "fit__C": np.logspace(-3, 1, 9)}
    regression = GridSearchCV(steps, grid, cv=KFold(3, shuffle=True, random_state=0)).fit(train_x, train_y)
    data = {"train_x": train_x, "train_y": train_y, "test_x": test_x, "test_y": test_y}
    ours = [geolip.fit(data, seed=seed, progress=False).history[-1]["accuracy"] for seed in range(3)]
    return {"train": len(train_y), "test": len(test_y), "regression": regression.score(test_x, test_y), "geolip": ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar100", help="an .npz copy, in place of the download")
    copy = parser.parse_args().cifar100
    cifar = geolip.load_data(copy or "cifar100")
    x, test = dino_features(cifar.train.x[:8000]), (dino_features(cifar.val.x[:4000]), cifar.val.y[:4000])
    tasks = {
        "Digits": two_thirds(*load_digits(return_X_y=True)),
        "Breast cancer": two_thirds(*load_breast_cancer(return_X_y=True)),
        "DINOv2 of CIFAR-100, few rows": (x[:1000], cifar.train.y[:1000], *test),
        "DINOv2 of CIFAR-100": (x, cifar.train.y[:8000], *test),
    }
    rows = [{"task": name, **compare(*task)} for name, task in tasks.items()]
    record("embeddings", "python benchmarks/embeddings.py" + " --cifar100 FILE.npz" * bool(copy), rows=rows)


if __name__ == "__main__":
    main()
