"""Classifiers of real photos: which backbone to start from, how long a whole job takes, and what fine-tuning adds.

    python benchmarks/photos.py choose FLOWERS      # backbones and sizes, on the training photos alone
    python benchmarks/photos.py speed FLOWERS       # geolip against a timm + DataLoader + scikit-learn script
    python benchmarks/photos.py fine-tune FLOWERS   # resnet18, frozen and fine-tuned

FLOWERS holds train/ and test/, each with a folder for each class. Ours are 1,000 + 500 of TensorFlow's flower_photos,
shrunk to 320 pixels.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from record import record
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from geolip.data.preprocessing import Normalize
from geolip.train.backbones import make_backbone
from geolip.train.inference import for_inference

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


def main() -> None:
    jobs = {"choose": choose}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("flowers", type=Path)
    args = parser.parse_args()
    name = f"photos_{args.job.replace('-', '_')}"
    record(name, f"python benchmarks/photos.py {args.job} FLOWERS", **jobs[args.job](args.flowers))


if __name__ == "__main__":
    main()
