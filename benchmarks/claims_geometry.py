"""Measure models trained under the published recipe: CV, compartments, magnitudes, angles to anchors, and the flow.

    python benchmarks/claims_geometry.py RUNS_DIR [--data-root DIR] [--cifar100 FILE.npz]

It reads the models that claims_training.py left in RUNS_DIR. It adds longer runs and runs on CIFAR-100 to that folder
unless they are there, which takes about 10 minutes on one core.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from claims_training import train
from record import RESULTS, record
from scipy.stats import mannwhitneyu
from torch import Tensor
from trials import code_digest

import geolip
from geolip import InternalConstellationCore
from geolip.sphere import angle, normalize
from geolip.train.evaluation import batches

SEEDS = (0, 1, 2)
WIDTH = (0.70846 - 0.29154) / 12
EDGES = 0.29154 + WIDTH * np.arange(-8, 30)  # Both published angles fall on an edge


def rounded(values: Any) -> Any:
    return np.round(np.asarray(values, dtype=float), 4).tolist()


def task_share(core: InternalConstellationCore, features: Tensor, labels: Tensor) -> Tensor:
    "For each row, the cross-entropy's share of the gradient on its features, beside that of the anchor-based terms."
    features = features.clone().requires_grad_()
    out = core(features)
    task = geolip.ce_loss(out["logits"], labels)[0]
    no_nce = dict.fromkeys(("w_ce", "w_nce_emb", "w_nce_pw", "w_assign_nce", "w_nce_tri", "w_cv"), 0.0)
    geometry = core.compute_loss(out, labels, **no_nce)[0]
    by_task, by_geometry = (
        torch.autograd.grad(loss, features, retain_graph=True)[0].norm(dim=1) for loss in (task, geometry)
    )
    return by_task / (by_task + by_geometry)


def head_figures(core: InternalConstellationCore, features: Tensor, right: Tensor) -> dict[str, float]:
    out = core(features)
    scale = out["magnitude"]
    return {
        **{method: geolip.compartment_correlation(out["patchwork"], 8, method) for method in ("pearson", "cka")},
        "scale_std": scale.mean(0).std().item(),
        "scale_gap": (scale[right].mean() - scale[~right].mean()).item(),
    }


@torch.no_grad()
def measure(run: geolip.Run, data: Any, data_root: str | None) -> dict[str, Any]:
    split, core = run.held_out(data, data_root), run.model.head
    assert isinstance(core, InternalConstellationCore)
    features = torch.cat([run.model.features(batch) for batch in batches(split.x, run.model.device)])
    labels, out = torch.as_tensor(split.y), core(features)
    emb, right = out["embedding"], out["logits"].argmax(1) == labels
    figures: dict[str, Any] = {"accuracy": right.float().mean()}
    if core.flow is not None:
        before = normalize(core.norm(features))
        figures |= {"cosine": (before * emb).sum(1).mean(), "gate": core.flow.gate.sigmoid()}
        return {name: rounded(value) for name, value in figures.items()}

    fresh = InternalConstellationCore(len(run.classes), core.dim, **run.model.config.core).eval()
    fresh.norm, fresh.constellation = core.norm, core.constellation  # only the readers of the distances are untrained
    angles = angle(emb, normalize(core.constellation.anchors)[out["nearest"]])
    with torch.enable_grad():
        share = task_share(core, features, labels)
    length = out["raw_magnitude"][:, 0]
    figures |= head_figures(core, features, right)
    figures |= {f"untrained_{name}": value for name, value in head_figures(fresh, features, right).items()}
    figures |= {
        "cv_by_epoch": [epoch["cv"] for epoch in run.history],
        "cv_by_size": list(geolip.cv_multi_scale(emb, n_samples=5000).values()),
        "effective_rank": geolip.effective_rank(emb),
        "mean_angle": geolip.mean_pairwise_angle(emb),
        "length_auroc": mannwhitneyu(length[right], length[~right]).statistic / (right.sum() * (~right).sum()),
        "relay_gates": [layer["gate"] for layer in core.magnitude.diagnostics()],
        "share_near": geolip.share_near_anchor(emb, core.constellation.anchors),
    }
    for name, weights in {"count": None, "right": right.float(), "task_share": share}.items():  # sums over each bin
        figures[name] = np.histogram(angles, EDGES, weights=weights)[0]
    return {name: rounded(value) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, help="where claims_training.py kept its models")
    parser.add_argument("--data-root", help="where torchvision keeps the data sets")
    parser.add_argument("--cifar100", help="an .npz copy, in place of the download")
    args = parser.parse_args()
    lr = json.loads((RESULTS / "claims_training.json").read_text())["lr"]
    cifar = (args.cifar100, None) if args.cifar100 else ("cifar100", args.data_root)
    extra: dict[str, dict[str, Any]] = {
        "longer": {"epochs": 15},
        "cifar100": {"data": cifar[0], "data_root": cifar[1], "epochs": 3, "core": {"n_anchors": 264}},
    }
    models: dict[str, list[dict[str, Any]]] = {}
    for name in ("baseline", *extra, "flow 6", "flow 12"):
        for seed in SEEDS:
            if not (folder := args.runs / code_digest() / f"{name}-{seed}").exists() and name in extra:
                train(lr, seed, **extra[name]).save(folder)
            torch.manual_seed(seed)
            source = cifar if name == "cifar100" else (None, None)
            models.setdefault(name, []).append(measure(geolip.load(folder, device="cpu"), *source))
    command = "python benchmarks/claims_geometry.py RUNS_DIR" + " --cifar100 FILE.npz" * bool(args.cifar100)
    record("claims_geometry", command, edges=np.round(EDGES, 5).tolist(), models=models)


if __name__ == "__main__":
    main()
