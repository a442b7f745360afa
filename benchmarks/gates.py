"""No gate, a ReZero scalar, a free sigmoid gate and TetherGate, on four small regression tasks.

    python benchmarks/gates.py

Every method gets the same learning rates, chosen on validation data, and is scored on test data. Both sigmoid gates are
run on a signal per input and on a constant. A gate fixed at one half is a control.

It takes about five minutes on one core, and writes benchmarks/results/gates.json.
"""

import argparse
import json
import platform
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.metadata import version
from statistics import fmean

import torch
from record import record
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from geolip.controller import GateController, find_gates
from geolip.gating import SIGNALS
from geolip.tethergate import TetherGate

METHODS = ("no gate", "ReZero", "free sigmoid, per input", "TetherGate, per input", "TetherGate, constant")
CONTROLS = ("free sigmoid, constant", "fixed half")
DIM, STEPS, BATCH, EVERY = 16, 800, 64, 20
SIZES = {"train": 8192, "validation": 512, "test": 512}
RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)


class Scalar(nn.Module):
    "A gate that ignores its signal."

    def __init__(self, value: float, learned: bool) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.tensor(value), requires_grad=learned)

    def forward(self, signal: Tensor) -> Tensor:
        return self.value


class ConstantSignal(TetherGate):
    def forward(self, signal: Tensor) -> Tensor:
        return super().forward(0.0)


def make_gate(method: str) -> nn.Module:
    if method.startswith(("free sigmoid", "TetherGate")):
        kind = ConstantSignal if method.endswith("constant") else TetherGate
        return kind(standardize=True, calibrate=True)  # as `Gated` makes it
    return Scalar({"no gate": 1.0, "fixed half": 0.5, "ReZero": 0.0}[method], learned=method == "ReZero")


def gate_stepper(method: str, model: nn.Module, steps: int, optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    "What to call after each optimiser step. The free gate is a TetherGate with neither floor nor spring."
    if method.startswith("TetherGate"):
        return GateController(model, steps, optimizer).step
    if method.startswith("free sigmoid"):
        for gate in find_gates(model).values():
            gate.floor.zero_()
        return GateController(model, steps, optimizer, wd=0.0, ramp_start=0, tau=1e-9, f_min=0.0).step
    return lambda: None


def mlp(hidden: int, gain: float = 1.0) -> nn.Module:
    net = nn.Sequential(nn.Linear(DIM, hidden), nn.GELU(), nn.Linear(hidden, DIM))
    net[2].weight.data *= gain
    return net


class OneBranch(nn.Module):
    "`x + g * (branch(x) + noise)`, with each input's largest absolute value as the signal."

    def __init__(self, method: str, gain: float = 1.0) -> None:
        super().__init__()
        self.branch, self.gate = mlp(64, gain), make_gate(method)

    def forward(self, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        g = self.gate(SIGNALS["peak"](x, -1)[:, None])
        return x + g * (self.branch(x) + noise), g


class Mixture(nn.Module):
    "Four experts under a softmax router. Each also has a gate, whose signal is the router's weight for it."

    def __init__(self, method: str) -> None:
        super().__init__()
        self.router = nn.Linear(DIM, 4)
        self.experts = nn.ModuleList(mlp(16) for _ in range(4))
        self.gates = nn.ModuleList(make_gate(method) for _ in range(4))

    def forward(self, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.router(x).softmax(-1)
        g = torch.stack([gate(w).expand_as(w) for gate, w in zip(self.gates, weights.T, strict=True)], 1)
        return x + ((g * weights)[..., None] * torch.stack([expert(x) for expert in self.experts], 1)).sum(1), g


MODELS = {"hurts": partial(OneBranch, gain=10.0), "late": OneBranch, "selective": OneBranch, "experts": Mixture}


@cache
@torch.no_grad()
def make_data(task: str) -> dict[str, tuple[Tensor, ...]]:
    "For each split: inputs, what the branch should add to them, label noise, and noise for the branch."
    torch.manual_seed(1000)
    n, clusters = sum(SIZES.values()), 4 if task == "experts" else 1
    cluster = torch.randint(clusters, (n,))
    x = torch.randn(n, DIM) + (torch.randn(clusters, DIM)[cluster] if clusters > 1 else 0)
    wanted = torch.stack([mlp(16)(2 * x) for _ in range(clusters)])[cluster, torch.arange(n)]
    columns = x, 0.5 * wanted / wanted.std(), 0.1 * torch.randn(n, DIM), torch.randn(n, DIM)
    return dict(zip(SIZES, zip(*(column.split(list(SIZES.values())) for column in columns), strict=True), strict=True))


def train(task: str, method: str, lr: float, seed: int) -> dict:
    "One run. For a given seed, all methods start from the same weights and see the same batches."
    data = make_data(task)
    torch.manual_seed(seed)
    model = MODELS[task](method)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr, fused=True)
    step_gates = gate_stepper(method, model, STEPS, optimizer)
    change = STEPS // 2 if task in ("late", "selective") else 0  # until then the branch is noisy, and nothing needs it

    def loss_and_gate(step: int, x: Tensor, wanted: Tensor, label_noise: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        needed = torch.tensor(step > change)
        if task == "selective":  # the signal tells which half of the inputs the branch can help
            needed = needed & (SIGNALS["peak"](x, -1)[:, None] > 2)
        out, g = model(x, ~needed * noise)
        return mse_loss(out, x + needed * wanted + label_noise), g

    curves: dict[str, list[float]] = {"validation": [], "test": [], "opening": []}
    for step, rows in enumerate(torch.randint(SIZES["train"], (STEPS, BATCH)), 1):
        optimizer.param_groups[0]["lr"] = lr * (1 - (step - 1) / STEPS)
        optimizer.zero_grad()
        loss_and_gate(step, *(column[rows] for column in data["train"]))[0].backward()
        optimizer.step()
        step_gates()
        if step % EVERY == 0:
            model.eval()
            with torch.no_grad():
                for split in ("validation", "test"):
                    loss, g = loss_and_gate(step, *data[split])
                    curves[split].append(loss.item())
                curves["opening"].append(g.abs().mean().item())
            model.train()
    scores = {
        split: {"average": fmean(curves[split][change // EVERY :]), "final": curves[split][-1]}
        for split in ("validation", "test")
    }
    return scores | {"loss": curves["test"], "opening": curves["opening"]}


def tune_and_test(run: Callable[[float, int], dict], rates: Sequence[float], tuning_seeds: int, seeds: int) -> dict:
    "For each score: the rate with the best validation value, then every seed's test value and curves at that rate."
    run, results = cache(run), {}
    for score in run(rates[0], 0)["validation"]:
        validation = [fmean(run(lr, seed)["validation"][score] for seed in range(tuning_seeds)) for lr in rates]
        lr = rates[int(torch.tensor(validation).nan_to_num(torch.inf).argmin())]
        runs = [run(lr, seed) for seed in range(seeds)]
        results[score] = {"lr": lr, "validation": validation, "test": [r["test"][score] for r in runs]}
        if "curves" not in results:  # for the first score only, as (least, mean, most) over the seeds
            curves = {name: torch.tensor([r[name] for r in runs]) for name in ("loss", "opening")}
            results["curves"] = {k: torch.stack([c.amin(0), c.mean(0), c.amax(0)]).tolist() for k, c in curves.items()}
    return results


def write(name: str, results: dict, packages: Sequence[str] = ("torch",), arguments: str = "") -> None:
    "Record `results` to five significant digits."
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    versions = {"python": platform.python_version()} | {package: version(package) for package in packages}
    about = {"versions": versions, "cpu_seconds": round(time.process_time())}
    record(name, f"python benchmarks/{name}.py {arguments}".strip(), **about | rounded)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    torch.set_num_threads(1)
    tasks: dict[str, dict] = {task: {} for task in MODELS}
    for task in tasks:
        for method in METHODS + CONTROLS:
            tasks[task][method] = result = tune_and_test(partial(train, task, method), RATES, tuning_seeds=2, seeds=5)
            print(
                task, method, {s: (result[s]["lr"], fmean(result[s]["test"])) for s in ("average", "final")}, flush=True
            )
    write("gates", {"rates": RATES, "step": list(range(EVERY, STEPS + 1, EVERY)), "tasks": tasks})


if __name__ == "__main__":
    main()
