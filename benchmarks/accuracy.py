"""Test accuracy of both heads, over three seeds, on one thread each.

    python benchmarks/accuracy.py CACHE [--data-root DIR] [--cifar100 FILE.npz]

It takes about 80 minutes of CPU time; start it once for each core. A linear head's epoch is cheaper, so where the heads
are compared at equal time it gets more epochs. The published recipe sees two views of each image, so it gets half.
"""

import time
from functools import partial
from typing import Any

import torch
from record import record
from trials import SEEDS, arguments, command, run_trials

import geolip

ARMS = [  # task, size, recipe, head, epochs
    ("Fashion-MNIST", "small", "tuned", "geolip", 1),
    ("Fashion-MNIST", "small", "tuned", "linear", 1),
    ("CIFAR-100", "small", "tuned", "geolip", 5),
    ("CIFAR-100", "small", "tuned", "linear", 6),
    ("Fashion-MNIST", "medium", "tuned", "geolip", 8),
    ("Fashion-MNIST", "medium", "tuned", "geolip", 16),  # a quarter of an hour, so it gets one seed
    ("Fashion-MNIST", "small", "tuned", "geolip", 5),
    ("Fashion-MNIST", "small", "tuned", "linear", 6),
    ("Bundled sample", "small", "tuned", "geolip", 12),
    ("Bundled sample", "small", "published", "geolip", 6),
]


def trial(task: str, source: dict[str, Any], **settings: Any) -> dict[str, Any]:
    start = time.process_time()
    run = geolip.fit(**source, **settings, progress=False)
    row = {"task": task, **settings, "cpu_seconds": round(time.process_time() - start, 1)}
    row |= {key: run.history[-1].get(key) for key in ("accuracy", "knn_accuracy", "anchors_in_use")}
    if isinstance(head := run.model.head, geolip.InternalConstellationCore):
        head.patchwork.register_forward_hook(lambda _, __, read: torch.zeros_like(read))
        row |= {"anchors": head.constellation.n_anchors, "without_patchwork": run.evaluate()["accuracy"]}
    return row


def main() -> None:
    args = arguments(__doc__)
    torch.set_num_threads(1)
    sources: dict[str, dict[str, Any]] = {
        "Bundled sample": {},
        "Fashion-MNIST": {"data": "fashion-mnist", "data_root": args.data_root},
        "CIFAR-100": {"data": args.cifar100, "flip": True} if args.cifar100 else {"data": "cifar100"},
    }
    trials = {}
    for task, size, recipe, head, epochs in ARMS:
        source = sources[task] | ({"flip": True} if size == "medium" else {})
        for seed in SEEDS[: 1 if epochs == 16 else None]:
            settings = {"size": size, "recipe": recipe, "head": head, "epochs": epochs, "seed": seed}
            trials[" ".join(map(str, [task, *settings.values()]))] = partial(trial, task, source, **settings)
    record("accuracy", command("accuracy", args), rows=run_trials(args.cache, trials))


if __name__ == "__main__":
    main()
