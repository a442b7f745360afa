"""Time the CV of 200 simplices: batched, and in two kinds of loop.

    python benchmarks/claims_cv_speed.py

It takes a few seconds. Run it on an idle machine.
"""

import math
from collections.abc import Callable
from functools import partial
from timeit import timeit

import torch
from record import record
from torch import Tensor

from geolip import cv_metric
from geolip.sphere import normalize

SAMPLES, ROUNDS = 200, 15


def textbook_loop(emb: Tensor) -> float:
    "Draw five rows, build their Cayley-Menger matrix, take its determinant, and repeat."
    volumes = []
    for _ in range(SAMPLES):
        points = emb[torch.randperm(len(emb))[:5]]
        bordered = 1 - torch.eye(6)
        bordered[1:, 1:] = (points[:, None] - points).square().sum(-1)
        volumes.append((-torch.linalg.det(bordered) / (2**4 * math.factorial(4) ** 2)).sqrt())
    return (torch.stack(volumes).std() / torch.stack(volumes).mean()).item()


def main() -> None:
    torch.manual_seed(0)
    emb = normalize(torch.randn(512, 128))
    forms: dict[str, Callable[[], float]] = {
        "batched": partial(cv_metric, emb, SAMPLES),
        "batched=False": partial(cv_metric, emb, SAMPLES, batched=False),
        "textbook loop": partial(textbook_loop, emb),
    }
    assert all(math.isclose(form(), cv_metric(emb, 5000), rel_tol=0.25) for form in forms.values())
    rounds = [{name: timeit(form, number=5) / 5 for name, form in forms.items()} for _ in range(ROUNDS)]
    milliseconds = {name: [round(1000 * times[name], 3) for times in rounds] for name in forms}
    record("claims_cv_speed", "python benchmarks/claims_cv_speed.py", milliseconds=milliseconds)


if __name__ == "__main__":
    main()
