"""How many steps each model and recipe needs to reach 85% on Fashion-MNIST. `whole_model.py` times those steps.

    python benchmarks/steps_to_accuracy.py CACHE [--data-root DIR]

Each arm follows its default run of five epochs, and is scored on 2,000 training images kept apart, at steps that are
15% apart. The first score of 85% or more ends it. Every arm trains in bfloat16 where the CPU has it, which halves the
hour that the `base` model would otherwise need.
"""

from functools import partial
from typing import Any

import torch
from record import record
from trials import SEEDS, arguments, command, run_trials

import geolip
from geolip.train.setup import new_run
from geolip.train.trainer import Trainer

TARGET = 0.85
ARMS = [("small", "tuned"), ("small", "published"), ("base", "published")]


def trial(data: dict[str, Any], size: str, recipe: str, seed: int) -> dict[str, Any]:
    settings = {"size": size, "head": "geolip", "recipe": geolip.Recipe(base=recipe, cpu_bf16=True), "seed": seed}
    run, loaded = new_run(data, given=settings)
    trainer = Trainer(run.model, loaded.train, run.settings)
    curve: list[tuple[int, float]] = []
    while trainer.step < trainer.total_steps and not (curve and curve[-1][1] >= TARGET):
        for _ in range(min(max(round(0.15 * trainer.step), 5), trainer.total_steps - trainer.step)):
            trainer.advance()
        if trainer.step * trainer.recipe.batch_for(0) >= 4000:  # scoring costs more than these first steps do
            curve.append((trainer.step, trainer.end_epoch(loaded.val)["accuracy"]))
    steps = trainer.step if curve[-1][1] >= TARGET else None
    return {"size": size, "recipe": recipe, "seed": seed, "steps": steps, "curve": curve}


def main() -> None:
    args = arguments(__doc__)
    torch.set_num_threads(1)
    train = geolip.load_data("fashion-mnist", data_root=args.data_root).train
    data = {"train_x": train.x[:-2000], "train_y": train.y[:-2000], "test_x": train.x[-2000:]}
    data["test_y"] = train.y[-2000:]
    trials = {
        f"steps {size} {recipe} {s}": partial(trial, data, size, recipe, s) for size, recipe in ARMS for s in SEEDS
    }
    record("steps_to_accuracy", command("steps_to_accuracy", args), target=TARGET, rows=run_trials(args.cache, trials))


if __name__ == "__main__":
    main()
