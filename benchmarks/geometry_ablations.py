"""The published head, with one part removed at a time.

    python benchmarks/geometry_ablations.py CACHE [--seeds 3]

The head has all ten loss terms at their published weights, and no linear shortcut, which would let it classify without
any of its parts. The backbone and the optimiser are the tuned recipe's. It uses the bundled sample of Fashion-MNIST,
the `small` model, and takes about 3 minutes of CPU time for each seed.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from record import record
from trials import run_trials

import geolip
from geolip.objective import LOSS_DOMAINS

EPOCHS = 3
PUBLISHED = {name: w for name, w in geolip.three_domain_loss.__kwdefaults__.items() if name.startswith("w_")}


def without(*terms: str, **changes: Any) -> geolip.Recipe:
    loss = PUBLISHED | {"label_smoothing": 0.1} | {f"w_{term}": 0.0 for term in terms}
    return replace(geolip.RECIPES["tuned"], loss=loss, core={"shortcut": False}, **changes)


ARMS = {
    "the whole head": without(),
    "no MagnitudeFlow": without(),
    "no patchwork": without(),
    "no push": without(push=None),
    "no embedding NCE": without("nce_emb"),
    "no geometric losses": without(*LOSS_DOMAINS["geometric"]),
    "no internal losses": without(*LOSS_DOMAINS["internal"]),
}


@contextmanager
def removed(arm: str) -> Iterator[None]:
    "Have MagnitudeFlow answer 1, or the patchwork 0, without computing anything."
    stand_ins: dict[str, tuple[type, Callable[..., object]]] = {
        "no MagnitudeFlow": (geolip.MagnitudeFlow, lambda self, emb, tri, length: (1.0, torch.ones_like(length))),
        "no patchwork": (geolip.Patchwork, lambda self, tri: tri.new_zeros(len(tri), self.output_dim)),
    }
    if arm not in stand_ins:
        yield
        return
    with patch.object(stand_ins[arm][0], "forward", autospec=True, side_effect=stand_ins[arm][1]) as forward:
        yield
        assert forward.called


def trial(arm: str, seed: int) -> dict[str, Any]:
    with removed(arm):
        run = geolip.fit(head="geolip", recipe=ARMS[arm], epochs=EPOCHS, seed=seed, progress=False)
    assert run.model.head.shortcut is None
    return {"arm": arm, "seed": seed} | {k: run.history[-1][k] for k in ("accuracy", "knn_accuracy", "anchors_in_use")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", type=Path, help="a folder for finished trials")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    trials = {f"ablation {arm} {seed}": partial(trial, arm, seed) for seed in range(args.seeds) for arm in ARMS}
    command = f"python benchmarks/geometry_ablations.py CACHE --seeds {args.seeds}"
    record("geometry_ablations", command, epochs=EPOCHS, rows=run_trials(args.cache, trials))


if __name__ == "__main__":
    main()
