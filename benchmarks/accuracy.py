"""Test accuracy of the three heads on a backbone that is trained from scratch. Three seeds, one thread each.

    python benchmarks/accuracy.py CACHE [--cifar100 FILE.npz]

It takes about 20 minutes of CPU time; start it once for each core. An anchors run is a linear run followed by a solve,
so one run scores both heads. The published recipe sees two views of each image, so it gets half the epochs.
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

ARMS = [  # task, recipe, head, epochs
    ("Bundled sample", "tuned", "anchors", 10),
    ("Bundled sample", "tuned", "geolip", 10),
    ("Bundled sample", "published", "geolip", 5),
    ("CIFAR-100", "tuned", "anchors", 2),
    ("CIFAR-100", "tuned", "geolip", 2),
    ("CIFAR-100", "tuned", "linear", 3),
]


def trial(task: str, source: dict[str, Any], **settings: Any) -> list[dict[str, Any]]:
    start, end_epoch, rows = time.process_time(), Trainer.end_epoch, {}

    def note(head: str, entry: dict[str, Any]) -> dict[str, Any]:
        scores = {"accuracy": entry["accuracy"], "cpu_seconds": round(time.process_time() - start, 1)}
        rows[head] = {"task": task, **settings, "head": head, **scores}
        return entry

    trained = "linear" if settings["head"] == "anchors" else settings["head"]
    with patch.object(Trainer, "end_epoch", lambda *args: note(trained, end_epoch(*args))):
        run = geolip.fit(**source, **settings, progress=False)
    note(settings["head"], run.history[-1])
    if isinstance(head := run.model.head, geolip.InternalConstellationCore):
        head.patchwork.register_forward_hook(lambda _, __, read: torch.zeros_like(read))
        rows["geolip"]["without_patchwork"] = run.evaluate()["accuracy"]
    return list(rows.values())


def main() -> None:
    args = arguments(__doc__)
    torch.set_num_threads(1)
    sources = {"Bundled sample": {}, "CIFAR-100": {"data": args.cifar100 or "cifar100", "flip": True}}
    trials: dict[str, Any] = {}
    for task, recipe, head, epochs in ARMS:
        for seed in SEEDS:
            settings = {"recipe": recipe, "head": head, "epochs": epochs, "seed": seed}
            trials[" ".join(map(str, [task, *settings.values()]))] = partial(trial, task, sources[task], **settings)
    rows = [row for found in run_trials(args.cache, trials) for row in found]
    record("accuracy", command("accuracy", args), rows=rows)


if __name__ == "__main__":
    main()
