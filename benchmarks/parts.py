"""Time each of GeoLIP's parts beside its naive form in benchmarks/naive.py, on the CPU, in eager mode.

    python benchmarks/parts.py

Sizes are the published ones. Layers are timed forward and backward, after a check that both forms give the same
output. The two forms take turns, so that noise falls on both alike, and the median time of each goes to
benchmarks/results/parts.json. It takes about 40 seconds.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import naive
import torch
from record import record
from torch import Tensor, nn

import geolip

BATCHES, DIM, ANCHORS, CLASSES = (16, 256, 4096), 384, 512, 100
Case = tuple[str, int | None, Callable[[], object], Callable[[], object]]  # name, batch, naive, ours
assert_agree = partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3)


def layer_case(name: str, make_naive: Callable[..., nn.Module], ours: nn.Module, *inputs: Tensor) -> Case:
    def output(layer: nn.Module) -> Tensor:
        out = layer(*inputs)
        return out[0] if isinstance(out, tuple) else out

    def step(layer: nn.Module, leaves: list[Tensor]) -> None:
        torch.autograd.grad(output(layer), leaves, incoming)

    theirs = make_naive(ours)
    with torch.no_grad():
        assert_agree(output(theirs), output(ours))
        incoming = torch.randn_like(output(ours))
    naive_step, our_step = (partial(step, layer, [*inputs, *layer.parameters()]) for layer in (theirs, ours))
    return name, len(inputs[0]), naive_step, our_step


def layer_cases(batch: int) -> Iterator[Case]:
    def rows(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, requires_grad=True)

    relay = geolip.RelayLayer(128)
    relay.anchors.data += 0.2 * torch.randn_like(relay.anchors)  # away from home, so that the check sees the phases
    yield layer_case("patchwork", naive.Patchwork, geolip.Patchwork(ANCHORS), rows(ANCHORS))
    yield layer_case("relay", naive.Relay, relay, rows(128))
    yield layer_case("token-relay", naive.TokenRelay, geolip.ConstellationRelay(256), rows(8, 256))
    flow = geolip.MagnitudeFlow(DIM, ANCHORS)
    yield layer_case("magnitude", naive.MagnitudeFlow, flow, rows(DIM), rows(ANCHORS), rows(1))


def core_cases(batch: int) -> Iterator[Case]:
    "Inference, and a training step on `batch / 2` pairs of views."
    ours = geolip.InternalConstellationCore(CLASSES, DIM, ANCHORS, anchor_drop=0).eval()
    theirs = naive.Core(ours).eval()
    features, targets = torch.randn(batch, DIM, requires_grad=True), torch.randint(CLASSES, (batch // 2,))
    assert_agree(theirs(features)["logits"], ours(features)["logits"])
    yield "core-infer", batch, torch.no_grad()(lambda: theirs(features)), torch.no_grad()(lambda: ours(features))
    if batch == 1:
        return

    def naive_loss(**weights: float) -> Tensor:
        return theirs.compute_loss(theirs(features), targets, **weights)

    def our_loss(**weights: float) -> Tensor:
        return ours.compute_loss(ours(features), targets, **weights)[0]

    assert_agree(naive_loss(w_cv=0), our_loss(w_cv=0))  # the CV term is random
    naive_leaves, our_leaves = ([features, *core.train().parameters()] for core in (theirs, ours))
    yield (
        "core-train",
        batch,
        lambda: torch.autograd.grad(naive_loss(), naive_leaves),
        lambda: torch.autograd.grad(our_loss(), our_leaves),
    )


def other_cases() -> Iterator[Case]:
    "The push and the measures on 8,192 rows, the anchors' start, and a step of 64 gates."
    emb, cloud = naive.unit(torch.randn(8192, DIM)), naive.unit(torch.randn(8192, 128))
    labels = torch.randint(CLASSES, (8192,))
    constellation, push = geolip.Constellation(ANCHORS, DIM), geolip.AnchorPush("momentum", ANCHORS, DIM)
    state = constellation.anchors.detach().clone(), torch.zeros(ANCHORS, DIM)
    yield "push", None, partial(naive.push, *state, emb, labels), partial(push.push, constellation, emb, labels)

    assert_agree(naive.cv(cloud, 20_000).item(), geolip.cv_metric(cloud, 20_000), atol=0.005)
    yield "cv", None, lambda: naive.cv(cloud, 200).item(), partial(geolip.cv_metric, cloud, 200)
    assert_agree(naive.knn_accuracy(cloud, labels), geolip.knn_accuracy(cloud, labels))
    yield "knn", None, partial(naive.knn_accuracy, cloud, labels), partial(geolip.knn_accuracy, cloud, labels)
    yield (
        "repulsion",
        None,
        partial(naive.repulsion, ANCHORS, DIM),
        partial(geolip.init_anchors_repulsion, ANCHORS, DIM),
    )

    signals, gates = torch.randn(64, 32), [geolip.TetherGate() for _ in range(64)]
    for gate, signal in zip(gates, signals, strict=True):
        gate(signal)
    naive_step = partial(naive.gate_step, [naive.Gate(signal) for signal in signals], 4000, 1e-3)
    yield "gate-step", None, naive_step, partial(geolip.tethergate_step, gates, 4000, 1e-3)


def all_cases() -> Iterator[Case]:
    yield from core_cases(1)
    for batch in BATCHES:
        yield from layer_cases(batch)
        yield from core_cases(batch)
    yield from other_cases()


def median_ms(*runs: Callable[[], object], seconds: float = 0.6, rounds: int = 3) -> list[float]:
    "Each function's median time over at least `seconds` and `rounds`, after one round to warm up."
    times: list[list[float]] = [[] for _ in runs]
    while len(times[0]) <= rounds or sum(map(sum, times)) < seconds:
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [round(1000 * statistics.median(taken[1:]), 3) for taken in times]


def main() -> None:
    torch.manual_seed(0)
    cases = []
    print(f"{'part':12}{'batch':>6}{'naive ms':>10}{'geolip ms':>11}{'ratio':>7}")
    for name, batch, theirs, ours in all_cases():
        naive_ms, geolip_ms = median_ms(theirs, ours)
        cases.append({"name": name, "batch": batch, "naive_ms": naive_ms, "geolip_ms": geolip_ms})
        print(f"{name:12}{batch or '':>6}{naive_ms:10.2f}{geolip_ms:11.2f}{naive_ms / geolip_ms:7.2f}", flush=True)
    record("parts", "python benchmarks/parts.py", cases=cases)


if __name__ == "__main__":
    main()
