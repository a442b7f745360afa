"""What the training benchmarks share: their arguments, their data, and trials that are run only once."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

SEEDS = (0, 1, 2)


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", type=Path, help="a folder for finished trials; several processes may share it")
    parser.add_argument("--data-root", help="where torchvision keeps the data sets")
    parser.add_argument("--cifar100", help="an .npz copy, in place of the download")
    return parser.parse_args()


def command(script: str, args: argparse.Namespace) -> str:
    return f"python benchmarks/{script}.py CACHE" + " --cifar100 FILE.npz" * bool(args.cifar100)


def run_trials(cache: Path, trials: Mapping[str, Callable[[], dict[str, Any]]]) -> list[dict[str, Any]]:
    "Each trial's result. Those that `cache` lacks are run, unless another process is at it: then we exit at the end."
    cache.mkdir(parents=True, exist_ok=True)
    paths = [cache / f"{name}.json" for name in trials]
    for path, trial in zip(paths, trials.values(), strict=True):
        try:
            with FileLock(path.with_suffix(".lock"), blocking=False):
                if not path.exists():
                    path.write_text(result := json.dumps(trial()))
                    print(result, flush=True)
        except Timeout:
            continue
    if not all(path.exists() for path in paths):
        raise SystemExit("another process is finishing the last trials, and will record the results")
    return [json.loads(path.read_text()) for path in paths]
