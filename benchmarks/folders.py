"""Time and peak memory of loading a folder of 10,000 and of 100,000 generated photos.

    python benchmarks/folders.py SCRATCH

The photos are written to SCRATCH (about 0.5 GB) and reused if they are there. Each size is measured in a fresh
process, with the files in the system's cache. The results go to benchmarks/results/folders.json. Linux and macOS only.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from record import record

COUNTS, CLASSES, SIZES = (10_000, 100_000), 10, [(160, 120), (120, 160), (144, 144)]


def generate(folder: Path, count: int) -> None:
    "Write `count` different JPEGs, each a random window of a smooth random picture, into class folders."
    if (folder / ".complete").exists():
        return
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(0, 256, (200, 200, 3), np.uint8)).resize((3000, 3000))
    for label in range(CLASSES):
        (folder / f"class {label}").mkdir(parents=True, exist_ok=True)
    for k, (left, top) in enumerate(rng.integers(0, 2800, (count, 2)).tolist()):
        width, height = SIZES[k % len(SIZES)]
        scene.crop((left, top, left + width, top + height)).save(folder / f"class {k % CLASSES}" / f"{k}.jpg")
    (folder / ".complete").touch()


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(folder: Path) -> dict:
    "Load `folder`, then read its training part once in shuffled batches, as an epoch does."
    from geolip.data.loading import load_data

    imported, start = peak_mb(), time.perf_counter()
    data = load_data(folder)
    loaded = time.perf_counter()
    for rows in np.array_split(np.random.default_rng(0).permutation(len(data.train)), len(data.train) // 64):
        data.train.x[rows]
    images = len(data.train) + len(data.val)
    return {
        "images": images,
        "stored_shape": data.preprocessing.shape,
        "stored_mb": round(images * data.train.x[0].nbytes / 1e6),
        "load_seconds": round(loaded - start, 2),
        "epoch_read_seconds": round(time.perf_counter() - loaded, 2),
        "memory_after_imports_mb": round(imported),
        "peak_memory_mb": round(peak_mb()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--generate-only", action="store_true", help="write the photos, and measure nothing")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.scratch)))
        return
    for count in COUNTS:
        generate(args.scratch / str(count), count)
    if args.generate_only:
        return
    command = [sys.executable, __file__, "--measure"]
    files = "generated JPEGs of " + ", ".join(f"{width} x {height}" for width, height in SIZES)
    runs = [json.loads(subprocess.check_output([*command, args.scratch / str(count)])) for count in COUNTS]
    record("folders", "python benchmarks/folders.py SCRATCH", files=files, runs=runs)


if __name__ == "__main__":
    main()
