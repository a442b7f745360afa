"""What the training benchmarks share: their arguments, their data, and trials that are run only once."""

import argparse
import hashlib
import json
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import geolip

SEEDS = (0, 1, 2)


def code_digest() -> str:
    "Changes with the source of geolip or of the benchmarks, and with PyTorch's version."
    paths = [*Path(geolip.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("*.py")]
    sources = [path.read_bytes() for path in sorted(paths)]
    return hashlib.sha256(b"".join([version("torch").encode(), *sources])).hexdigest()[:12]


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", type=Path, help="a folder for finished trials; several processes may share it")
    parser.add_argument("--cifar100", help="an .npz copy, in place of the download")
    return parser.parse_args()


def command(script: str, args: argparse.Namespace) -> str:
    return f"python benchmarks/{script}.py CACHE" + " --cifar100 FILE.npz" * bool(args.cifar100)


def run_trials(cache: Path, trials: Mapping[str, Callable[[], dict[str, Any]]]) -> list[dict[str, Any]]:
    """Each trial's result. Those that `cache` lacks for today's code are run.

    A trial that another process is running is skipped, and the last process to finish records the results.
    """
    (folder := cache / code_digest()).mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}.json" for name in trials]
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
