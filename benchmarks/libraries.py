"""Time geolip beside the libraries that one would otherwise use, on the CPU, in eager mode.

    pip install -e '.[bench]'
    python benchmarks/libraries.py   # about two minutes

The two sides do not always do the same work:

- `nce_loss`, forward and backward, on `size` pairs of width 128. Ours compares each row with the other view only, which
  is B x B similarities, and also gives the matching accuracy. NT-Xent takes negatives from both views, which is
  2B x 2B: four times the products. pytorch-metric-learning's NTXentLoss needs memory cubic in the batch, so it stops at
  128. Its SupConLoss gives the same value without that cost, and is timed too.
- `knn_accuracy`, with k = 1, on `size` rows of width 128: leave-one-out, and against as many reference rows.
  scikit-learn gets unit rows and the Euclidean metric, which is its fast path and finds the same neighbours.
- `augment`: one shuffled pass over 1,024 float images of 3 x 32 x 32 in memory, in batches of `size`, each image
  shifted and flipped in its own way.
- `ConstellationRelay`, forward and backward, on one sequence of `size` tokens of width 256, against 8 heads of
  self-attention. The relay mixes no tokens, so it does not do attention's job.

`knn_memory` is the peak resident memory of the whole process, PyTorch included, in leave-one-out kNN on 200,000 rows.
"""

import os
import resource
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
import torch.nn.functional as F
from parts import assert_agree, median_ms
from record import record
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import geolip
from geolip.data.augment import augment

LIBRARIES = "lightly", "pytorch-metric-learning", "scikit-learn", "torchvision"
Case = tuple[str, str, int, Callable[[], object], Callable[[], object]]  # name, the other's name, size, other, ours


def loss_step(loss: Callable[[Tensor, Tensor], Tensor], views: list[Tensor]) -> Callable[[], object]:
    return lambda: torch.autograd.grad(loss(*views), views)


def nce_cases() -> Iterator[Case]:
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or some releases of it go online when imported
    from lightly.loss import NTXentLoss
    from pytorch_metric_learning import losses

    def with_twin_labels(loss: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda z1, z2: loss(torch.cat([z1, z2]), torch.arange(len(z1)).repeat(2))

    for other, loss, sizes in [
        ("lightly NTXentLoss", NTXentLoss(0.07), (32, 256, 2048)),
        ("pytorch-metric-learning NTXentLoss", with_twin_labels(losses.NTXentLoss(0.07)), (32, 128)),
        ("pytorch-metric-learning SupConLoss", with_twin_labels(losses.SupConLoss(0.07)), (32, 256, 2048)),
    ]:
        for size in sizes:
            views = [torch.randn(size, 128, requires_grad=True) for _ in range(2)]
            if size == 32:  # NT-Xent is our one-view loss, with each row's twin as its only classmate
                rows, twins = F.normalize(torch.cat(views)), torch.arange(size).repeat(2)
                assert_agree(loss(*views), geolip.nce_loss(rows, None, labels=twins)[0])
            ours = loss_step(lambda z1, z2: geolip.nce_loss(z1, z2)[0], views)
            yield "nce_loss", other, size, loss_step(loss, views), ours


def knn_cases() -> Iterator[Case]:
    from sklearn.neighbors import KNeighborsClassifier

    def score(known: Tensor, labels: Tensor, query: Tensor | None) -> float:
        model = KNeighborsClassifier(1, algorithm="brute").fit(F.normalize(known).numpy(), labels.numpy())
        return float(model.score(None if query is None else F.normalize(query).numpy(), labels.numpy()))

    for size in (1000, 10_000):
        labels = torch.randint(10, (size,))
        known, query = 0.3 * torch.randn(10, 128)[labels] + torch.randn(2, size, 128)
        held_out = partial(geolip.knn_accuracy, query, labels, reference=known, reference_targets=labels)
        for name, theirs, ours in [
            ("leave-one-out", partial(score, known, labels, None), partial(geolip.knn_accuracy, known, labels)),
            ("reference set", partial(score, known, labels, query), held_out),
        ]:
            assert_agree(theirs(), ours())
            yield f"knn_accuracy, {name}", "scikit-learn", size, theirs, ours


class Transformed(Dataset):
    def __init__(self, images: Tensor, transform: Callable[[Tensor], Tensor]) -> None:
        self.images, self.transform = images, transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(self.images[index])


def augment_cases() -> Iterator[Case]:
    from torchvision.transforms import v2

    def one_pass(size: int) -> list[Tensor]:
        return [augment(images[rows], shift=2, flip=True) for rows in torch.randperm(len(images)).split(size)]

    images = torch.randn(1024, 3, 32, 32)
    data = Transformed(images, v2.Compose([v2.RandomCrop(32, 2, padding_mode="edge"), v2.RandomHorizontalFlip()]))
    for workers in (0, 2):
        for size in (64, 512):
            loader = DataLoader(data, size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
            other = f"torchvision DataLoader, {workers} workers"
            yield "augment", other, size, partial(list, loader), partial(one_pass, size)


def relay_cases() -> Iterator[Case]:
    relay, attention = geolip.ConstellationRelay(256), nn.MultiheadAttention(256, 8, batch_first=True)

    def step(layer: nn.Module, x: Tensor, incoming: Tensor) -> None:
        out = relay(x) if layer is relay else attention(x, x, x, need_weights=False)[0]
        torch.autograd.grad(out, [x, *layer.parameters()], incoming)

    for size in (128, 512, 2048, 8192):
        x, incoming = torch.randn(1, size, 256, requires_grad=True), torch.randn(1, size, 256)
        theirs, ours = (partial(step, layer, x, incoming) for layer in (attention, relay))
        yield "ConstellationRelay", "nn.MultiheadAttention", size, theirs, ours


def compare() -> list[dict[str, Any]]:
    rows = []
    for cases in (nce_cases, knn_cases, augment_cases, relay_cases):
        for name, other, size, theirs, ours in cases():
            # One after the other: in turns, each library's idle threads would spin through the other's time.
            other_ms, geolip_ms = (median_ms(run, seconds=0.2)[0] for run in (theirs, ours))
            row = {"name": name, "other": other, "size": size, "other_ms": other_ms, "geolip_ms": geolip_ms}
            print(*row.values(), f"{other_ms / geolip_ms:.2f}x", sep=" | ", flush=True)
            rows.append(row)
    return rows


def knn_memory(rows: int = 200_000, dim: int = 64) -> dict[str, float]:
    geolip.knn_accuracy(torch.randn(rows, dim), torch.randint(100, (rows,)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"rows": rows, "dim": dim, "peak_mb": round(peak / 1e6)}


def main() -> None:
    torch.manual_seed(0)
    memory, libraries = knn_memory(), {name: version(name) for name in LIBRARIES}  # first, while the peak is its own
    record("libraries", "python benchmarks/libraries.py", libraries=libraries, knn_memory=memory, rows=compare())


if __name__ == "__main__":
    main()
