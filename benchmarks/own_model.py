"""Three heads in the same plain loop on saved embeddings: nn.Linear, the core's defaults, and the tuned core.

    python benchmarks/own_model.py FILE.npz

FILE.npz holds train_x, train_y, test_x and test_y. The recorded run is of Banking77 (Casanueva and others, 2020),
embedded with all-MiniLM-L6-v2. Each head picks its learning rate from the same list, on a tenth of the training rows.
It takes about 3 minutes on one core.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from record import record
from torch import Tensor, nn

from geolip import InternalConstellationCore, param_groups

EPOCHS, BATCH, SEEDS, RATES = 5, 128, (0, 1, 2), (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
HEADS: dict[str, Callable[[int, int], nn.Module]] = {
    "nn.Linear": lambda n_classes, dim: nn.Linear(dim, n_classes),
    "core, defaults": InternalConstellationCore,
    "core, tuned": InternalConstellationCore.tuned,
}


def accuracy(name: str, lr: float, seed: int, x: Tensor, y: Tensor, new_x: Tensor, new_y: Tensor) -> float:
    "Train a head on `x` and `y`, and score it on the new rows."
    torch.manual_seed(seed)
    head = HEADS[name](int(y.max()) + 1, x.shape[1])
    core = isinstance(head, InternalConstellationCore)
    optimizer = torch.optim.AdamW(param_groups(head, weight_decay=0.05), lr=lr)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH):
            output = head(x[rows])
            loss = head.compute_loss(output, y[rows])[0] if core else F.cross_entropy(output, y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    with torch.no_grad():
        output = head.eval()(new_x)
    return round(((output["logits"] if core else output).argmax(1) == new_y).float().mean().item(), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", help="an .npz of embeddings and labels")
    data = np.load(parser.parse_args().file)
    classes = np.unique(data["train_y"])
    x, test_x = (torch.tensor(data[f"{part}_x"]).float() for part in ("train", "test"))
    y, test_y = (torch.tensor(classes.searchsorted(data[f"{part}_y"])) for part in ("train", "test"))
    held = torch.rand(len(x), generator=torch.Generator().manual_seed(0)) < 0.1
    rows = []
    for name in HEADS:
        validation = {lr: accuracy(name, lr, 0, x[~held], y[~held], x[held], y[held]) for lr in RATES}
        lr = max(validation, key=validation.__getitem__)
        test = [accuracy(name, lr, seed, x, y, test_x, test_y) for seed in SEEDS]
        rows.append({"head": name, "validation": validation, "lr": lr, "accuracy": test})
        print(rows[-1], flush=True)
    record("own_model", "python benchmarks/own_model.py FILE.npz", epochs=EPOCHS, batch_size=BATCH, rows=rows)


if __name__ == "__main__":
    main()
