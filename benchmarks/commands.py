"""How long each command takes, start-up included, and how good a classifier a few hundred photos give.

    python benchmarks/commands.py [--cifar100 FILE.npz]

The photos are the first ten classes of CIFAR-100, enlarged to 640 x 480 JPEGs: 40 a class to train on, and 20 a class
from the test set. It needs the `onnx` extra. Each command runs once.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from record import record

import geolip
from geolip.data.loading import Data
from geolip.train.backbones import make_backbone

COMMANDS = [
    "--help",
    "train --out sample",
    "evaluate sample",
    "predict sample many/0.png",
    "predict sample many",
    "inspect sample",
    "export sample --out sample.pt2",
    "export sample --out sample.onnx",
    "train photos --out borrowed --backbone resnet18.a1_in1k",
    "train photos --out scratch",
]
PROGRAMS = [
    "import torch",
    "import geolip",
    "import geolip; geolip.GeoLIPImageEncoder(n_anchors=2048)",
    'import geolip; geolip.load("sample")',
]


def write_images(cifar: Data) -> None:
    for part, split, count in [("train", cifar.train, 40), ("val", cifar.val, 20)]:
        for label, name in enumerate(cifar.classes[:10]):
            (folder := Path("photos", part, name)).mkdir(parents=True)
            for k, pixels in enumerate(split.x[split.y == label][:count]):
                Image.fromarray(pixels).resize((640, 480)).save(folder / f"{k}.jpg")
    Path("many").mkdir()
    for k, pixels in enumerate(geolip.load_data().train.x):
        Image.fromarray(pixels[..., 0]).save(f"many/{k}.png")


def time_python(code: str) -> dict:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True)
    return {"command": f"python -c '{code}'", "seconds": round(time.perf_counter() - start, 2)}


def time_command(words: list[str]) -> dict:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "geolip", *words], check=True, capture_output=True)
    row = {"command": " ".join(["geolip", *words]), "seconds": round(time.perf_counter() - start, 2)}
    if words[0] == "train":
        last = Path(words[words.index("--out") + 1], "metrics.jsonl").read_text().splitlines()[-1]
        row["accuracy"] = json.loads(last)["accuracy"]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar100", help="an .npz copy, in place of the download")
    copy = parser.parse_args().cifar100
    cifar = geolip.load_data(copy or "cifar100")
    make_backbone("resnet18.a1_in1k")  # so that the download is not timed
    with TemporaryDirectory() as folder, chdir(folder):
        write_images(cifar)
        rows = [time_command(command.split()) for command in COMMANDS]
        rows += [time_python(code) for code in PROGRAMS]
    record("commands", "python benchmarks/commands.py" + " --cifar100 FILE.npz" * bool(copy), rows=rows)


if __name__ == "__main__":
    main()
