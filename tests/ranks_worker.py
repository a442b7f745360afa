"""What each of two processes does for test_ranks.py."""

import signal
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import geolip
from geolip.train import fit as training
from geolip.train.ranks import Ranks
from geolip.train.trainer import Trainer

folder, data = Path(sys.argv[1]), sys.argv[2]
ranks, found = Ranks.join("cpu"), {}

# The gradient of the contrastive terms: each rank on its half under DDP, and alone on the whole batch.
for views in (1, 2):
    torch.manual_seed(0)
    core = geolip.InternalConstellationCore(3, 16, 16, n_comp=4, d_comp=8, anchor_drop=0)
    model, inputs, labels = nn.Sequential(nn.Linear(5, 16), core), torch.randn(views, 12, 5), torch.arange(12) % 4 % 3
    only_nce = dict.fromkeys(["w_ce", "w_bridge", "w_assign", "w_attract", "w_cv", "w_spread"], 0.0)
    core.compute_loss(model(inputs.flatten(0, 1)), labels, **only_nce)[0].backward()
    found[f"whole {views}"] = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    shared, mine = (
        nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
        slice(6 * ranks.rank, 6 * ranks.rank + 6),
    )
    core.compute_loss(shared(inputs[:, mine].flatten(0, 1)), labels[mine], gather=ranks.gather, **only_nce)[
        0
    ].backward()
    found[f"shared {views}"] = {name: model.get_parameter(name).grad for name in found[f"whole {views}"]}

# A whole run, in which rank 1 alone meets a bad batch and, the second time, is alone in being interrupted.
step_once, trainers, stop_at = Trainer.learn, [], None


def troubled(self, x, y):
    step = self.step
    if ranks.rank == 1 and step == stop_at:
        signal.raise_signal(signal.SIGINT)
    return step_once(self, x * torch.nan if ranks.rank == 1 and step == 1 else x, y)


class Watched(training.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        trainers.append(self)


Trainer.learn, training.Trainer = troubled, Watched
if ranks.rank == 1:
    training.save_state = training.write_results = training.write_history = training.write_config = None
options = {
    "epochs": 3,
    "batch_size": 10,
    "gate": "tether",
    "recipe": replace(geolip.RECIPES["tuned"], push_every=2),
    "device": "cpu",
}
geolip.fit(data, folder / "run", **options)
found["state"] = trainers[0].state_dict()
stop_at = 6
try:
    geolip.fit(data, folder / "resumed", progress=False, **options)
except KeyboardInterrupt:
    geolip.fit(data, folder / "resumed", progress=False, resume=True, **options)
found["resumed"] = trainers[2].state_dict()

# The default head: solved after training, and solved directly.
stop_at, samples = None, torch.tensor(geolip.load_data(data).val.x)
for name, more in {"trained": {"epochs": 2, "batch_size": 10}, "frozen": {"backbone": nn.Flatten()}}.items():
    found[name] = geolip.fit(data, folder / name, device="cpu", progress=False, **more).model(samples)["logits"]
torch.save(found, folder / f"rank{ranks.rank}.pt")
