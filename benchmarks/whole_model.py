"""Time a training step and inference of whole models, all in turn in one process.

    python benchmarks/whole_model.py

`plain` is `GeoLIPImageEncoder`, with its own `make_optimizer` and an ordinary loop. The
other training arms are `Trainer.advance`, so they include the batch's augmentation. Compiling takes some minutes.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from parts import median_ms
from record import record
from torch import nn

import geolip
from geolip.train.evaluation import infer
from geolip.train.setup import new_run
from geolip.train.trainer import Trainer

Arms = dict[str, Callable[[], object]]


def trainer(data: Any, recipe: str, size: str, head: str = "geolip", compile: bool = False, **changes: Any) -> Trainer:
    given = {"size": size, "head": head, "epochs": 100, "recipe": geolip.Recipe(base=recipe, **changes)}
    run, loaded = new_run(data, given=given)
    return Trainer(run.model, loaded.train, run.settings, compile=compile)


def plain_step(classes: int, channels: int, side: int) -> Callable[[], None]:
    model = geolip.GeoLIPImageEncoder(classes, in_channels=channels)
    optimizer, views, labels = model.make_optimizer(), torch.randn(2, 64, channels, side, side), torch.arange(64) % 10

    def step() -> None:
        optimizer.zero_grad()
        model.compute_loss(model.forward_paired(*views), labels)[0].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def inference(colour: Any) -> Arms:
    "512 images, in batches of about 128."
    plain, model = geolip.GeoLIPImageEncoder().eval(), trainer(colour, "published", "base").model.eval()
    samples, images = colour[0][:512], torch.randn(4, 128, 3, 32, 32)
    return {
        "plain": torch.no_grad()(lambda: [plain(batch)["logits"] for batch in images]),
        "geolip": lambda: infer(model, samples),
    }


def race(arms: Arms, seconds: float) -> dict[str, dict[str, float]]:
    first = []
    for arm in arms.values():
        start = time.perf_counter()
        arm()
        first.append(round(time.perf_counter() - start, 1))
    times = median_ms(*arms.values(), seconds=seconds, rounds=5)
    return {name: {"ms": ms, "first_seconds": s} for name, ms, s in zip(arms, times, first, strict=True)}


def main() -> None:
    colour = np.random.default_rng(0).integers(256, size=(2000, 32, 32, 3), dtype=np.uint8), np.arange(2000) % 100
    published: Arms = {
        "plain": plain_step(100, 3, 32),
        "geolip": trainer(colour, "published", "base").advance,
        "geolip, compiled": trainer(colour, "published", "base", compile=True).advance,
        "geolip, bfloat16": trainer(colour, "published", "base", cpu_bf16=True).advance,
    }
    heads: Arms = {
        "geolip": trainer(None, "tuned", "small").advance,
        "linear": trainer(None, "tuned", "small", "linear").advance,
        "geolip, compiled": trainer(None, "tuned", "small", compile=True).advance,
    }
    results = {"published": race(published, 10), "inference": race(inference(colour), 5)}
    results["heads"] = race(heads, 5)
    record("whole_model", "python benchmarks/whole_model.py", **results)
    print(results)


if __name__ == "__main__":
    main()
