"""Six ways to add a long-range attention branch to a character-level language model that sees only nearby text.

    python benchmarks/gates_copying.py CACHE

The branch pays once it has learned to copy from far back. That takes a while: the case TetherGate is meant for.

Text: the top-level modules of Python's standard library (Python Software Foundation, PSF licence), with runs of spaces
    collapsed. Whole files go to training, validation or test.
Model: local attention, then the branch, then an MLP. The branch attends only to what the local attention cannot see.
Arms: see ARMS. Every gate is one number. TetherGate has its default, constant signal and the published schedule. The
    free sigmoid is the same gate with no floor and no spring. For a seed, all arms share their weights and batches.
Tuning: each arm tries every rate in RATES on seed 0, and keeps the one with the lowest final validation loss. It is
    then run on three seeds. Nothing else is tuned.
Measures:
    1. The result: final test loss in bits per character, and each arm's difference from "no gate", seed by seed. A
       difference counts if it has the same sign on all three seeds and its mean is at least 0.01 bits.
    2. Copying: the bits per letter saved on a random word when it has already appeared, out of the local window's
       reach. We report its final value, and the first evaluation at which it reaches one bit.
    3. Curves of validation loss, copying and the gate's opening. A gate has shut if it is ever under 0.1 after having
       been above.

It takes about 35 minutes on one core, and writes benchmarks/results/gates_copying.json.
"""

import argparse
import hashlib
import math
import re
import sysconfig
import time
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from gates import Scalar, write
from torch import Tensor, nn
from trials import SEEDS, run_trials

from geolip.controller import GateController
from geolip.tethergate import TetherGate

ARMS = ("no branch", "no gate", "fixed half", "ReZero", "free sigmoid", "TetherGate")
RATES = (3e-3, 1e-2, 3e-2)
STEPS, WARMUP, EVERY, BATCH = 7000, 100, 200, 3
VOCABULARY, LENGTH, WINDOW, DIM, HEADS = 128, 256, 8, 48, 4
WORD = 12  # letters in the random word that tests copying


@cache
def read_text() -> dict[str, Tensor]:
    "Each split's characters. Of every ten files, one is for validation and one for testing."
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = dict.fromkeys(("train", "validation", "test"), b"")
    for i, file in enumerate(files):
        split = {4: "validation", 9: "test"}.get(i % 10, "train")
        texts[split] += re.sub(" +", " ", file.read_text(encoding="utf-8")).encode("ascii", "replace")
    return {split: torch.tensor(list(text)) for split, text in texts.items()}


def windows(split: str, most: int | None = None) -> Tensor:
    "The split in windows of `LENGTH + 1` characters, or `most` evenly spaced ones."
    every = read_text()[split].unfold(0, LENGTH + 1, LENGTH)
    return every[:: len(every) // most][:most] if most else every


@cache
def copying_probe() -> tuple[Tensor, Tensor]:
    "Validation windows that end in a random word: with an earlier copy of it, and with another word in that place."
    words = torch.randint(ord("a"), ord("z") + 1, (2, 16, WORD), generator=torch.Generator().manual_seed(0))
    repeated, other = windows("validation", 16).repeat(2, 1, 1)
    for text, earlier in zip((repeated, other), words, strict=True):
        text[:, 100 : 101 + WORD], text[:, -WORD - 1 :] = (F.pad(w, (1, 0), value=32) for w in (earlier, words[0]))
    return repeated, other


class LocalAttention(nn.Module):
    "Each character attends to the last `WINDOW`, itself included, with a learned bias for each distance."

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(DIM), nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)
        self.bias = nn.Parameter(3 * torch.eye(HEADS, WINDOW + 1).roll(1, 1)[:, :WINDOW])  # head h starts h + 1 back
        distance = torch.arange(WINDOW)[:, None] + WINDOW - torch.arange(2 * WINDOW)
        self.distance, self.hidden = distance % WINDOW, torch.where(distance // WINDOW == 0, 0, -math.inf)

    def forward(self, x: Tensor) -> Tensor:
        blocks = self.qkv(self.norm(x)).view(len(x), -1, WINDOW, 3, HEADS, DIM // HEADS).transpose(2, 4)
        q, k, v = blocks.unbind(3)  # each (batch, block, head, WINDOW, width)
        k, v = (torch.cat([F.pad(t[:, :-1], (0, 0, 0, 0, 0, 0, 1, 0)), t], 3) for t in (k, v))  # with the block before
        scores = q @ k.mT * q.shape[-1] ** -0.5 + (self.bias[:, self.distance] + self.hidden)
        return self.out((scores.softmax(-1) @ v).transpose(2, 3).reshape(x.shape))


class FarAttention(nn.Module):
    "One head that attends to every character at least `WINDOW` back. It is told nothing about positions."

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(DIM), nn.Linear(DIM, 3 * width), nn.Linear(width, DIM)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        read = F.scaled_dot_product_attention(q[:, :, WINDOW:], k[:, :, :-WINDOW], v[:, :, :-WINDOW], is_causal=True)
        return F.pad(self.out(read[:, 0]), (0, 0, WINDOW, 0))


class FreeSigmoid(nn.Module):
    "What is left of a TetherGate on a constant signal without its floor and its spring."

    def __init__(self) -> None:
        super().__init__()
        self.theta = nn.Parameter(torch.zeros(()))

    def forward(self, signal: float) -> Tensor:
        return (6.0 * (signal - self.theta)).clamp(-8, 8).sigmoid()


GATES = {
    "no branch": partial(Scalar, 0.0, learned=False),
    "no gate": partial(Scalar, 1.0, learned=False),
    "fixed half": partial(Scalar, 0.5, learned=False),
    "ReZero": partial(Scalar, 0.0, learned=True),
    "free sigmoid": FreeSigmoid,
    "TetherGate": TetherGate,
}


class LanguageModel(nn.Module):
    def __init__(self, arm: str) -> None:
        super().__init__()
        self.embed, self.near, self.far = nn.Embedding(VOCABULARY, DIM), LocalAttention(), FarAttention()
        self.mlp = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 2 * DIM), nn.ReLU(), nn.Linear(2 * DIM, DIM))
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, VOCABULARY))
        self.gate, self.has_branch = GATES[arm](), arm != "no branch"

    def forward(self, text: Tensor) -> Tensor:
        "The loss in bits on each character but the first."
        x = self.embed(text[:, :-1])
        x = x + self.near(x)
        if self.has_branch:
            x = x + self.gate(0.0) * self.far(x)
        logits = self.head(x + self.mlp(x))
        nats = F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten(), reduction="none")
        return nats.view(len(x), -1) / math.log(2)


@torch.no_grad()
def bits(model: nn.Module, text: Tensor, last: int = LENGTH) -> float:
    return torch.cat([model(batch)[:, -last:] for batch in text.split(16)]).mean().item()


def train(arm: str, lr: float, seed: int, steps: int = STEPS) -> dict:
    started, examples = time.process_time(), read_text()["train"].unfold(0, LENGTH + 1, 1)
    torch.manual_seed(seed)
    model = LanguageModel(arm)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr, (0.9, 0.99), fused=True)
    gates = GateController(model, None, optimizer) if arm == "TetherGate" else None  # None: the published schedule
    curves: dict[str, list[float]] = {"loss": [], "copying": [], "opening": []}
    for step, rows in enumerate(torch.randint(len(examples), (steps, BATCH)), 1):
        optimizer.param_groups[0]["lr"] = lr * min(step / WARMUP, 1, 4 * (1 - (step - 1) / steps))
        optimizer.zero_grad()
        model(examples[rows]).mean().backward()
        optimizer.step()
        if gates:
            gates.step()
        if step % EVERY == 0:
            model.eval()
            repeated, other = (bits(model, text, WORD - 3) for text in copying_probe())  # three letters are the cue
            curves["loss"].append(bits(model, windows("validation", 48)))
            curves["copying"].append(other - repeated)
            curves["opening"].append(model.gate(0.0).abs().item())
            model.train()
    final = {split: bits(model.eval(), windows(split)) for split in ("validation", "test")}
    return {"arm": arm, "lr": lr, "seed": seed, **final, "cpu_seconds": time.process_time() - started, **curves}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", type=Path, help="a folder for finished trials")
    folder = parser.parse_args().cache
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    def run(settings: list[tuple[str, float, int]]) -> list[dict]:
        return run_trials(folder, {"{} {} {}".format(*s): partial(train, *s) for s in settings})

    tuning = run([(arm, lr, 0) for lr in RATES for arm in ARMS])
    tried = {arm: [trial["validation"] for trial in tuning if trial["arm"] == arm] for arm in ARMS}
    best = {arm: RATES[int(torch.tensor(tried[arm]).nan_to_num(math.inf).argmin())] for arm in ARMS}
    trials = tuning + run([(arm, best[arm], seed) for seed in SEEDS[1:] for arm in ARMS])
    text = {
        split: {"characters": len(t), "sha256": hashlib.sha256(bytes(t.tolist())).hexdigest()}
        for split, t in read_text().items()
    }
    results = {"rates": RATES, "best": best, "step": list(range(EVERY, STEPS + 1, EVERY)), "text": text}
    results |= {"cpu_seconds": round(sum(trial["cpu_seconds"] for trial in trials)), "trials": trials}
    write("gates_copying", results, arguments="CACHE")


if __name__ == "__main__":
    main()
