"""Classifiers of real photos: which backbone to start from, how long a whole job takes, and what fine-tuning adds.

    python benchmarks/photos.py choose FLOWERS      # backbones and sizes, on the training photos alone
    python benchmarks/photos.py speed FLOWERS       # geolip against a timm + DataLoader + scikit-learn script
    python benchmarks/photos.py fine-tune FLOWERS   # resnet18, frozen and fine-tuned

FLOWERS holds train/ and test/, each with a folder for each class. Ours are 1,000 + 500 of TensorFlow's flower_photos,
shrunk to 320 pixels.
"""

import argparse
import time
import timeit
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from record import record
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from geolip import Run, fit, load  # here, so that no import is timed
from geolip.data.preprocessing import Normalize
from geolip.train.backbones import for_inference, has_bf16, make_backbone

RESNET, DINO = "resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"
CANDIDATES = [
    ("mobilenetv4_conv_small.e2400_r224_in1k", 224),
    (RESNET, 224),
    ("vit_small_patch16_224.augreg_in21k", 160),
    ("vit_small_patch16_224.augreg_in21k", 224),
    (DINO, 112),
    (DINO, 140),
    (DINO, 168),
    (DINO, 224),
]


def photos(folder: Path) -> tuple[list[Path], np.ndarray]:
    paths = sorted(folder.glob("*/*.jpg"))
    return paths, np.array([path.parent.name for path in paths])


def choose(flowers: Path) -> dict:
    "Each candidate's cross-validated accuracy under a logistic regression, at the best of five penalties."
    (paths, labels), rows = photos(flowers / "train"), []
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=0)
    for name, side in CANDIDATES:
        module, preprocessing = make_backbone(name, (side, side))
        pixels = np.stack([Image.open(p).convert("RGB").resize((side, side), Image.Resampling.BICUBIC) for p in paths])
        features, prepare = for_inference(module, "cpu"), Normalize(preprocessing)
        x = torch.cat([features(prepare(batch)) for batch in torch.from_numpy(pixels).split(40)]).numpy()
        x = (x - x.mean(0)) / x.std(0).mean()
        models = [LogisticRegression(C=c, max_iter=300) for c in (0.001, 0.003, 0.01, 0.03, 0.1)]
        accuracy = max(cross_val_score(model, x, labels, cv=folds).mean() for model in models)
        rows.append({"backbone": name, "size": side, "accuracy": round(accuracy, 4)})
        print(rows[-1], flush=True)
    return {"photos": len(paths), "rows": rows}


def script_model() -> tuple[torch.nn.Module, Any]:
    model = timm.create_model(RESNET, pretrained=True, num_classes=0).eval()
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


@torch.inference_mode()
def script_features(model: torch.nn.Module, transform: Any, folder: Path, workers: int) -> np.ndarray:
    loader = DataLoader(ImageFolder(folder, transform), batch_size=32, num_workers=workers)
    return torch.cat([model(batch) for batch, _ in loader]).numpy()


def script(flowers: Path, workers: int) -> dict:
    "What one would write without geolip. It scores test/ as part of the job, as `fit` does."
    start, (model, transform) = time.perf_counter(), script_model()
    x = script_features(model, transform, flowers / "train", workers)
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.01)).fit(x, photos(flowers / "train")[1])
    fitted = time.perf_counter()
    answers = head.predict(script_features(model, transform, flowers / "test", workers))
    end, accuracy = time.perf_counter(), np.mean(answers == photos(flowers / "test")[1])
    row = {"method": "script", "backbone": RESNET, "workers": workers, "accuracy": float(accuracy)}
    return row | {"fit_seconds": end - start, "predict_seconds": end - fitted}


def trained(flowers: Path, folder: str, **options: Any) -> tuple[Run, dict]:
    start = time.perf_counter()
    run = fit(flowers, folder, device="cpu", progress=False, **options)
    row = {"method": "geolip", "backbone": run.model.config.backbone, "accuracy": run.history[-1]["accuracy"]}
    return run, row | {"fit_seconds": time.perf_counter() - start}


def ours(flowers: Path, backbone: str | None) -> dict:
    "Also the share of labels on which the same head agrees when its backbone runs plainly in float32."
    with TemporaryDirectory() as folder:
        row = trained(flowers, folder, backbone=backbone)[1]
        run = load(folder, device="cpu")
    start, answers = time.perf_counter(), run.predict(flowers / "test")
    row["predict_seconds"] = time.perf_counter() - start
    run.model.config = replace(run.model.config, fast_features=False)
    same = [a["label"] == b["label"] for a, b in zip(answers, run.predict(flowers / "test"), strict=True)]
    return row | {"agreement": float(np.mean(same))}


@torch.inference_mode()
def images_a_second(name: str, side: int) -> dict:
    features, x = for_inference(make_backbone(name, (side, side))[0], "cpu"), torch.randn(32, side, side, 3)
    seconds = min(timeit.repeat(lambda: features(x.permute(0, 3, 1, 2)), number=1, repeat=3))
    return {"backbone": name, "size": side, "images_a_second": len(x) / seconds}


def speed(flowers: Path) -> dict:
    rates = [images_a_second(*candidate) for candidate in CANDIDATES]  # first, so that no download is timed
    rows = [script(flowers, 0), script(flowers, 2), ours(flowers, RESNET), ours(flowers, None)]
    return {"bfloat16": has_bf16(torch.device("cpu")), "rows": rows, "rates": rates}


def fine_tune(flowers: Path) -> dict:
    make_backbone(RESNET)
    rows = []
    for tuned in (False, True):
        with TemporaryDirectory() as folder:
            run, row = trained(flowers, folder, backbone=RESNET, fine_tune=tuned)
        rows.append(row | {"fine_tune": tuned, "epochs": run.settings.epochs})
    return {"rows": rows}


def main() -> None:
    jobs = {"choose": choose, "speed": speed, "fine-tune": fine_tune}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("flowers", type=Path)
    args = parser.parse_args()
    name = f"photos_{args.job.replace('-', '_')}"
    record(name, f"python benchmarks/photos.py {args.job} FLOWERS", **jobs[args.job](args.flowers))


if __name__ == "__main__":
    main()
