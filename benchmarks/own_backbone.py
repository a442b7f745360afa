"""The anchor head against a linear head, on a backbone that is trained from scratch. Three seeds, one thread each.

    python benchmarks/own_backbone.py CACHE [--cifar100 FILE.npz]

An anchors run is a linear run followed by a solve, so one run scores both heads at equal epochs. The longer linear
runs spend the solve's time on more epochs. It takes about 12 minutes of CPU time.
"""

import time
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from record import record
from trials import SEEDS, arguments, command, run_trials

import geolip
from geolip.train.trainer import Trainer

ARMS = [("CIFAR-100", "anchors", 2), ("Bundled sample", "anchors", 12), ("CIFAR-100", "linear", 3)]


def trial(task: str, source: dict[str, Any], head: str, epochs: int, seed: int) -> list[dict[str, Any]]:
    start, end_epoch, scores = time.process_time(), Trainer.end_epoch, {}

    def note(head: str, entry: dict[str, Any]) -> dict[str, Any]:
        scores[head] = {"accuracy": entry["accuracy"], "cpu_seconds": round(time.process_time() - start, 1)}
        return entry

    with patch.object(Trainer, "end_epoch", lambda *args: note("linear", end_epoch(*args))):
        run = geolip.fit(**source, head=head, epochs=epochs, seed=seed, progress=False)
    note(head, run.history[-1])
    return [{"task": task, "head": name, "epochs": epochs, "seed": seed, **row} for name, row in scores.items()]


def main() -> None:
    args = arguments(__doc__)
    torch.set_num_threads(1)
    sources = {"Bundled sample": {}, "CIFAR-100": {"data": args.cifar100 or "cifar100", "flip": True}}
    trials: dict[str, Any] = {
        f"{task} {head} {epochs} {seed}": partial(trial, task, sources[task], head, epochs, seed)
        for task, head, epochs in ARMS
        for seed in SEEDS
    }
    rows = [row for both in run_trials(args.cache, trials) for row in both]
    record("own_backbone", command("own_backbone", args), rows=rows)


if __name__ == "__main__":
    main()
