"""Train the small model under the published recipe, changing one thing at a time.

    python benchmarks/claims_training.py RUNS_DIR [--seeds 4]

A run takes about 30 s on one core. RUNS_DIR keeps the finished trials, and the baseline and flow models for
claims_geometry.py.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from record import record
from torch import Tensor
from trials import code_digest, run_trials

import geolip
from geolip import RECIPES, Constellation, InternalConstellationCore, RelayLayer
from geolip.layer import undecayed_parameters
from geolip.objective import CoreOutput

EPOCHS, IMAGE_SIZE, RATES = 5, 14, (3e-4, 1e-3, 3e-3, 1e-2)
N_ANCHORS = 88  # More than the 64 dimensions, as in the published model; otherwise repulsion has nothing to do

OPTIONS: dict[str, dict[str, Any]] = {
    "baseline": {},
    **{name: {"core": {"activation": name}} for name in ("star_relu", "gelu", "relu")},
    **{name: {"core": {"anchor_init": name}} for name in ("orthogonal", "xavier")},
    **{f"{name or 'no'} push": {"push": name} for name in ("raw", "gru", None)},
    "no anchor dropout": {"core": {"anchor_drop": 0.0}},
    **{f"flow {n}": {"core": {"flow_steps": n}} for n in (6, 12)},
}


def train(
    lr: float, seed: int, data: Any = None, data_root: str | None = None, epochs: int = EPOCHS, **changes: Any
) -> geolip.Run:
    core = {"n_anchors": N_ANCHORS} | changes.pop("core", {})
    recipe = replace(RECIPES["published"], lr=lr, core=core, **changes)
    settings = {"head": "geolip", "recipe": recipe, "epochs": epochs, "image_size": IMAGE_SIZE, "seed": seed}
    return geolip.fit(data, data_root=data_root, progress=False, **settings)


def probe_core() -> tuple[InternalConstellationCore, Tensor]:
    "A small core and a batch for it, on which to see whether a broken rule is really broken."
    return InternalConstellationCore(10, 64, N_ANCHORS, d_comp=16), torch.randn(4, 64)


@contextmanager
def decayed_anchors() -> Iterator[None]:
    with patch.object(Constellation, "no_decay", ()), patch.object(RelayLayer, "no_decay", ()):
        assert not undecayed_parameters(probe_core()[0])
        yield


@contextmanager
def ce_moves_anchors() -> Iterator[None]:
    "Compute the logits again, from the distances that carry gradient to the anchors."
    plain = InternalConstellationCore.forward

    def forward(core: InternalConstellationCore, features: Tensor) -> CoreOutput:
        out = plain(core, features)
        emb, tri = out["embedding"], out["triangulation"]
        read = core.patchwork(tri * core.magnitude(emb, tri, out["raw_magnitude"])[0])
        out["logits"] = core.task_head(torch.cat([out["assignment"], read, emb], -1))
        return out

    with patch.object(InternalConstellationCore, "forward", forward):
        core, features = probe_core()
        core(features)["logits"].square().sum().backward()
        assert core.constellation.anchors.grad is not None and core.constellation.anchors.grad.any()
        yield


@contextmanager
def pooled() -> Iterator[None]:
    "Show the task head only means of eight: of the assignment, the compartments' outputs and the embedding."
    plain = InternalConstellationCore.forward

    def pool(x: Tensor) -> Tensor:
        return x.unflatten(-1, (8, -1)).mean(-2).repeat(1, 8)

    def forward(core: InternalConstellationCore, features: Tensor) -> CoreOutput:
        out = plain(core, features)
        seen = [pool(out["assignment"]), pool(out["patchwork"]), pool(out["embedding"])]
        out["logits"] = core.task_head(torch.cat(seen, -1))
        return out

    with patch.object(InternalConstellationCore, "forward", forward):
        core, features = probe_core()
        out = core(features)
        slopes = torch.autograd.grad(out["logits"].square().sum(), out["patchwork"])[0].view(4, 8, -1)
        assert slopes.any() and torch.allclose(slopes, slopes[:, :1])  # the head cannot tell compartments apart
        yield


BROKEN_RULES: dict[str, Callable[[], AbstractContextManager[None]]] = {
    "decayed anchors": decayed_anchors,
    "CE moves anchors": ce_moves_anchors,
    "pooled": pooled,
}


def validation_accuracies() -> dict[str, float]:
    "The baseline's accuracy at each learning rate, on a part of the training images that it did not see."
    sample = np.load(str(resources.files("geolip") / "assets" / "fashion_mnist_sample.npz"))
    return {str(lr): train(lr, 0, (sample["train_x"], sample["train_y"])).history[-1]["accuracy"] for lr in RATES}


def trial(arm: str, lr: float, seed: int, runs: Path) -> dict[str, Any]:
    start = time.process_time()
    with BROKEN_RULES.get(arm, nullcontext)():
        run = train(lr, seed, **OPTIONS.get(arm, {}))
    assert not any(epoch["skipped"] for epoch in run.history)
    if (arm == "baseline" or arm.startswith("flow")) and not (folder := runs / f"{arm}-{seed}").exists():
        run.save(folder)
    scores = {key: round(run.history[-1][key], 4) for key in ("accuracy", "knn_accuracy", "cv", "effective_rank")}
    return {"arm": arm, "seed": seed, **scores, "cpu_seconds": round(time.process_time() - start, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, help="where to keep trained models")
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()
    (validation,) = run_trials(args.runs, {"validation": validation_accuracies})
    lr, models = float(max(validation, key=lambda rate: validation[rate])), args.runs / code_digest()
    arms = [(arm, seed) for seed in range(args.seeds) for arm in [*OPTIONS, *BROKEN_RULES]]
    rows = run_trials(args.runs, {f"{arm} {seed}": partial(trial, arm, lr, seed, models) for arm, seed in arms})
    command = f"python benchmarks/claims_training.py RUNS_DIR --seeds {args.seeds}"
    record("claims_training", command, epochs=EPOCHS, validation=validation, lr=lr, rows=rows)


if __name__ == "__main__":
    main()
