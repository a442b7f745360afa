"""The CV of embeddings trained on noise with random labels: by dimension, and under a CV loss.

    python benchmarks/claims_noise.py

It takes about 4 minutes on one core. The loop is its own, because `fit` ties the sphere's dimension to the number of
classes and does not make two noisy views of a row.
"""

import time
from typing import Any

import torch
import torch.nn.functional as F
from record import record
from torch import Tensor, nn

import geolip
from geolip.layer import param_groups
from geolip.sphere import normalize

SEEDS, DIMS = (0, 1, 2), (16, 32, 64, 128, 256, 512)
STEPS, ROWS, WIDTH, BATCH, LR = 300, 2048, 256, 64, 1e-3
TASKS = (("published", 100), ("cross-entropy", 100), ("cross-entropy", 10))  # An objective, and a number of labels
CV_TERMS = ((0.0, 0.22), (0.01, 0.8), (0.01, 0.0), (1.0, 0.8), (100.0, 0.0))  # A weight and a target


def trial(objective: str, labels: int, dim: int, seed: int, w_cv: float = 0.0, target: float = 0.22) -> dict[str, Any]:
    "Train an MLP on fixed Gaussian rows, and measure their embeddings before and after."
    torch.manual_seed(seed)
    x, y = torch.randn(ROWS, WIDTH), torch.randint(labels, (ROWS,))
    encoder = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, dim))
    core = geolip.InternalConstellationCore(labels, dim, 128, d_comp=16) if objective == "published" else None
    head = nn.Linear(dim, labels)
    model = nn.ModuleList([encoder, core or head])
    optimizer = torch.optim.AdamW(param_groups(model, 0.05), lr=LR, fused=True)
    push = geolip.AnchorPush("momentum", 128, dim)

    @torch.no_grad()
    def embed() -> Tensor:
        return normalize(core.norm(encoder(x)) if core else encoder(x))

    before = geolip.cv_metric(embed(), 5000)
    for step in range(1, STEPS + 1):
        rows = torch.randint(ROWS, (BATCH,))
        if core:
            views = x[rows].repeat(2, 1) + 0.3 * torch.randn(2 * BATCH, WIDTH)
            loss = core.compute_loss(core(encoder(views)), y[rows], w_cv=w_cv, cv_target=target)[0]
        elif objective == "CV alone":
            loss = w_cv * geolip.cv_loss(encoder(x[rows]), target)
        else:
            loss = F.cross_entropy(head(normalize(encoder(x[rows])) / 0.1), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if core and step % 50 == 0:
            core.push_anchors(push, embed(), y)
    emb = embed()
    figures = {"untrained_cv": before, "cv": geolip.cv_metric(emb, 5000), "effective_rank": geolip.effective_rank(emb)}
    setting = {"objective": objective, "labels": labels, "dim": dim, "w_cv": w_cv, "target": target, "seed": seed}
    return setting | {name: round(value, 4) for name, value in figures.items()}


def main() -> None:
    start = time.process_time()
    by_dim = [trial(*task, dim, seed) for task in TASKS for dim in DIMS for seed in SEEDS]
    by_weight = [trial("published", 100, 128, seed, *term) for term in CV_TERMS for seed in SEEDS]
    by_weight += [trial("CV alone", 100, 128, seed, 100.0, 0.0) for seed in SEEDS]
    results = {"steps": STEPS, "cpu_seconds": round(time.process_time() - start), "by_dim": by_dim}
    record("claims_noise", "python benchmarks/claims_noise.py", **results, by_weight=by_weight)


if __name__ == "__main__":
    main()
