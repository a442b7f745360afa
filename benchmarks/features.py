"""Frozen features of three public data sets, for `anchor_head.py`.

    python benchmarks/features.py OUT --banking77 DIR --flowers DIR --cifar100 FILE.npz

`--banking77` holds train.csv and test.csv, and `--flowers` holds train/ and test/ with a folder for each class. Each
set becomes OUT/NAME.npz, with train_x, train_y, test_x and test_y; one that is there already is kept. The backbones run
in bfloat16. Needs timm, transformers and sentence-transformers.
"""

import argparse
import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from sentence_transformers import SentenceTransformer
from transformers import AutoModel

Parts = dict[str, tuple[np.ndarray, np.ndarray]]  # samples and labels, under "train" and "test"
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def read_banking77(folder: Path) -> Parts:
    tables = {part: (folder / f"{part}.csv").read_text().splitlines(keepends=True) for part in ("train", "test")}
    return {part: tuple(np.array(list(csv.reader(lines))[1:]).T) for part, lines in tables.items()}


def read_flowers(folder: Path) -> Parts:
    files = {part: sorted((folder / part).glob("*/*.jpg")) for part in ("train", "test")}
    return {
        part: (
            np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (224, 224)) for path in paths]),
            np.array([path.parent.name for path in paths]),
        )
        for part, paths in files.items()
    }


def read_cifar100(file: Path) -> Parts:
    data = np.load(file)
    return {part: (data[f"{part}_x"][:n], data[f"{part}_y"][:n]) for part, n in (("train", 15000), ("test", 5000))}


def minilm() -> Callable:
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").bfloat16()
    return lambda texts: model.encode(texts.tolist(), batch_size=64)


def on_images(model: Callable, size: int) -> Callable:
    def prepare(batch: torch.Tensor) -> torch.Tensor:
        pixels = (batch.permute(0, 3, 1, 2) / 255 - MEAN) / STD
        return F.interpolate(pixels, size, mode="bicubic", antialias=batch.shape[1] > size).bfloat16()

    return lambda images: torch.cat([model(prepare(batch)).float() for batch in torch.tensor(images).split(32)]).numpy()


def resnet18(size: int) -> Callable:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    return on_images(model.bfloat16().to(memory_format=torch.channels_last), size)


def dinov2(size: int) -> Callable:
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval().bfloat16()
    return on_images(lambda pixels: model(pixels).pooler_output, size)


SETS = {
    "banking77_minilm": (read_banking77, minilm),
    "flowers_resnet18": (read_flowers, lambda: resnet18(224)),
    "flowers_dinov2": (read_flowers, lambda: dinov2(154)),
    "cifar100_resnet18": (read_cifar100, lambda: resnet18(128)),
    "cifar100_dinov2": (read_cifar100, lambda: dinov2(98)),
}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    for source in ("banking77", "flowers", "cifar100"):
        parser.add_argument(f"--{source}", type=Path, required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name, (read, make_backbone) in SETS.items():
        if not (file := args.out / f"{name}.npz").exists():
            embed, arrays = make_backbone(), {}
            for part, (samples, labels) in read(getattr(args, name.split("_")[0])).items():
                arrays[f"{part}_x"], arrays[f"{part}_y"] = embed(samples), labels
            np.savez(file, **arrays)
            print("wrote", file)


if __name__ == "__main__":
    main()
