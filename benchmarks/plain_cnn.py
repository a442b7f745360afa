"""What one would write for the bundled sample without geolip: a small CNN, AdamW and a one-cycle schedule.

    python benchmarks/plain_cnn.py EPOCHS LR SEED [--validate]

It prints its accuracy on the test images or, with --validate, on 2,000 training images that it keeps apart.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

epochs, lr, seed = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(seed)
sample = np.load(Path(__file__).parents[1] / "geolip" / "assets" / "fashion_mnist_sample.npz")
x, test_x = (torch.tensor(sample[name]).view(-1, 1, 28, 28) / 255 for name in ("train_x", "test_x"))
y, test_y = (torch.tensor(sample[name]).long() for name in ("train_y", "test_y"))
if "--validate" in sys.argv:
    held, kept = torch.randperm(len(x)).split([2000, len(x) - 2000])
    x, y, test_x, test_y = x[kept], y[kept], x[held], y[held]
x, test_x = (x - x.mean()) / x.std(), (test_x - x.mean()) / x.std()

model = nn.Sequential()
for before, width in [(1, 32), (32, 64), (64, 128)]:
    model.extend([nn.Conv2d(before, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)])
model.extend([nn.Flatten(), nn.Dropout(0.25), nn.Linear(128 * 3 * 3, 10)]).to(memory_format=torch.channels_last)
optimizer, steps = torch.optim.AdamW(model.parameters(), weight_decay=0.05), math.ceil(len(x) / 128)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=epochs * steps)

for _ in range(epochs):
    for rows in torch.randperm(len(x)).tensor_split(steps):
        shifted = x[rows].roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
        optimizer.zero_grad()
        F.cross_entropy(model(shifted), y[rows], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()

with torch.no_grad():
    answers = torch.cat([model.eval()(batch) for batch in test_x.split(128)]).argmax(1)
print((answers == test_y).double().mean().item())
