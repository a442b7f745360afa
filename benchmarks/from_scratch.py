"""Whole commands that train from scratch, start-up and scoring included. Run them on an idle machine.

    python benchmarks/from_scratch.py sample             # `make train` against plain_cnn.py; 5 minutes
    python benchmarks/from_scratch.py cifar100 [FILE.npz]   # 20 minutes

plain_cnn.py gets enough epochs to take as long as geolip does, and the best of three learning rates on validation
images.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from record import record
from trials import SEEDS

CIFAR = "--size medium --recipe long --flip --epochs 21"


def python(*words: Any) -> tuple[str, float]:
    "What a program printed, and its seconds."
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *map(str, words)], text=True)
    return printed, round(time.perf_counter() - start, 1)


def ours(*options: Any) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        _, seconds = python("-m", "geolip", "train", *options, "--device", "cpu", "--out", folder)
        history = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    curve = [entry["accuracy"] for entry in history]
    return {"accuracy": curve[-1], "seconds": seconds, "epochs": len(history), "curve": curve}


def plain(epochs: int, *options: Any) -> dict[str, Any]:
    printed, seconds = python(Path(__file__).with_name("plain_cnn.py"), epochs, *options)
    return {"accuracy": float(printed), "seconds": seconds, "epochs": epochs}


def sample() -> dict[str, Any]:
    runs = [ours("--seed", seed) for seed in SEEDS]
    budget, epochs = fmean(run["seconds"] for run in runs), 8
    while (seconds := plain(epochs, 0.003, 0)["seconds"]) < budget:
        epochs = math.ceil(1.1 * epochs * budget / seconds)
    validation = {lr: plain(epochs, lr, 0, "--validate")["accuracy"] for lr in (0.003, 0.01, 0.03)}
    lr = max(validation, key=validation.__getitem__)
    return {"geolip": runs, "script": [plain(epochs, lr, seed) for seed in SEEDS], "validation": validation}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["sample", "cifar100"])
    parser.add_argument("copy", nargs="?", help="an .npz copy of CIFAR-100, in place of the download")
    args = parser.parse_args()
    found = sample() if args.job == "sample" else ours(args.copy or "cifar100", *CIFAR.split()) | {"options": CIFAR}
    command = f"python benchmarks/from_scratch.py {args.job}" + " FILE.npz" * bool(args.copy)
    record(f"from_scratch_{args.job}", command, **found)


if __name__ == "__main__":
    main()
