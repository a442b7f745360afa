"""Does a tethered gate's mean stay near its target at every learning rate, and does it still tell tokens apart?

    python benchmarks/claims_gate.py

It takes about 2 minutes on one core. A small network learns a regression while its gated branch adds noise that it
cannot switch off, so the loss always wants the gate shut. As published, it is not standardised or calibrated.
"""

import time
from typing import Any

import torch
from record import record
from torch import Tensor, nn

from geolip import GateController, TetherGate

SEEDS, RATES, STEPS, WIDTH = (0, 1, 2), (1e-4, 1e-3, 1e-2, 1e-1), 2000, 16
METHODS: dict[str, tuple[type[torch.optim.Adam | torch.optim.SGD], float]] = {  # An optimiser, and the spring's wd
    "tethered": (torch.optim.Adam, 20.0),
    "tethered, SGD": (torch.optim.SGD, 20.0),
    "weak spring": (torch.optim.Adam, 0.5),
    "no spring": (torch.optim.Adam, 0.0),
}


class Network(nn.Module):
    "A learned stem, then a noisy branch whose gate reads each token's largest entry. That signal drifts as it learns."

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.branch, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), TetherGate()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.stem(x)
        g = self.gate(hidden.abs().amax(-1, keepdim=True))
        return hidden + g * (self.branch(hidden) + torch.randn_like(hidden)), g


def trial(method: str, lr: float, seed: int) -> dict[str, Any]:
    "The opening above the floor over the last quarter of training: its mean, and its spread between a batch's tokens."
    torch.manual_seed(seed)
    model, teacher = Network(), torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    make_optimizer, wd = METHODS[method]
    optimizer = make_optimizer(model.parameters(), lr=lr)
    controller = GateController(model, STEPS, optimizer, wd=wd)
    openings = []
    for step in range(STEPS):
        x = torch.randn(64, WIDTH)
        out, g = model(x)
        if step >= 0.75 * STEPS:
            openings.append((g.detach() - model.gate.floor) / (1 - model.gate.floor))
        optimizer.zero_grad()
        (out - x @ teacher).square().mean().backward()
        optimizer.step()
        controller.step()
    late = torch.cat(openings, 1)
    figures = {"mean": round(late.mean().item(), 4), "spread": round(late.std(0).mean().item(), 4)}
    return {"method": method, "lr": lr, "seed": seed, **figures}


def main() -> None:
    start = time.process_time()
    rows = [trial(method, lr, seed) for method in METHODS for lr in RATES for seed in SEEDS]
    seconds = round(time.process_time() - start)
    record("claims_gate", "python benchmarks/claims_gate.py", steps=STEPS, cpu_seconds=seconds, rows=rows)


if __name__ == "__main__":
    main()
