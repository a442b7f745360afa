"""GeoLIP's parts as one would first write them from the equations, for benchmarks/parts.py to time against.

Each loops over compartments, phases, classes or gates, and is otherwise ordinary batched PyTorch. The layers copy their
weights from one of ours, so that the two can be checked to agree. None checks its input or guards against NaN.
Two do less than ours besides: `cv` stays in float32 and cannot tell a flat cloud, and `gate_step` keeps no variance
and does not limit the offset from the global anchor.
"""

import copy
import math

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

import geolip


def unit(x: Tensor) -> Tensor:
    return x / x.norm(dim=-1, keepdim=True)


def own(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format))


def dense(weight: Tensor, bias: Tensor) -> nn.Linear:
    "A stock Linear layer with this `(n_out, n_in)` weight."
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.weight, layer.bias = own(weight), own(bias.flatten())
    return layer


def stock(layer: nn.Linear) -> nn.Linear:
    return dense(layer.weight, layer.bias)


class SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x).square()


class Patchwork(nn.Module):
    "One compartment at a time."

    def __init__(self, ours: geolip.Patchwork) -> None:
        super().__init__()
        self.compartments = nn.ModuleList()
        for c in range(ours.n_comp):
            first = dense(ours.weight[c :: ours.n_comp].T, ours.bias[c])
            second, norm = dense(ours.out.weight[c].T, ours.out.bias[c]), nn.LayerNorm(ours.d_comp)
            norm.weight, norm.bias = own(ours.norm.weight[c, 0]), own(ours.norm.bias[c, 0])
            self.compartments.append(nn.Sequential(first, SquaredReLU(), second, norm))

    def forward(self, tri: Tensor) -> Tensor:
        n_comp = len(self.compartments)
        return torch.cat([read(tri[:, c::n_comp]) for c, read in enumerate(self.compartments)], 1)


class Relay(nn.Module):
    "One phase at a time, with all patches together."

    def __init__(self, ours: geolip.RelayLayer) -> None:
        super().__init__()
        self.n_phases, self.home, self.norm = ours.n_phases, ours.home.clone(), copy.deepcopy(ours.norm)
        self.anchors, self.logit = own(ours.anchors), own(ours.gate.logit[:, None, None])
        self.w1, self.b1, self.w2, self.b2 = map(
            own, (ours.read.weight, ours.read.bias, ours.out.weight, ours.out.bias)
        )
        self.gain, self.shift = own(ours.out_norm.weight), own(ours.out_norm.bias)

    def forward(self, x: Tensor) -> Tensor:
        n_patches, _, width = self.home.shape
        patches = self.norm(x).view(len(x), n_patches, width).transpose(0, 1)
        directions, anchors, distances = unit(patches), unit(self.anchors), []
        theta = torch.acos((self.home * anchors).sum(-1, keepdim=True).clamp(-1 + 1e-6, 1 - 1e-6))
        for phase in range(self.n_phases):
            t = phase / self.n_phases
            points = (torch.sin((1 - t) * theta) * self.home + torch.sin(t * theta) * anchors) / torch.sin(theta)
            distances.append(1 - directions @ points.mT)
        hidden = F.gelu(torch.cat(distances, -1) @ self.w1 + self.b1)
        mlp = F.layer_norm(hidden @ self.w2 + self.b2, (width,)) * self.gain + self.shift
        g = torch.sigmoid(self.logit)
        return x + (g * mlp + (1 - g) * patches).transpose(0, 1).reshape(x.shape)


class TokenRelay(nn.Module):
    def __init__(self, ours: geolip.ConstellationRelay) -> None:
        super().__init__()
        self.anchors, self.logit = own(ours.constellation.anchors), own(ours.gate.logit)
        self.norm, self.patchwork, self.out = copy.deepcopy(ours.norm), Patchwork(ours.patchwork), stock(ours.out)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        reading = self.out(self.patchwork(1 - F.linear(unit(self.norm(tokens)), unit(self.anchors))))
        return (tokens + torch.sigmoid(self.logit) * reading).view(x.shape)


class MagnitudeFlow(nn.Module):
    "One compartment's head at a time."

    def __init__(self, ours: geolip.MagnitudeFlow) -> None:
        super().__init__()
        self.low, self.high, self.bias = ours.mag_min, ours.mag_max, ours.bias.clone()
        self.rounds = ours.n_anchors // ours.n_comp
        self.from_emb, self.from_tri, self.join = map(stock, (ours.from_emb, ours.from_tri, ours.join))
        self.relays, self.heads = nn.Sequential(*map(Relay, ours.layers)), nn.ModuleList()
        for c in range(ours.n_comp):
            first, second = (dense(layer.weight[c].T, layer.bias[c]) for layer in (ours.head_in, ours.head_out))
            self.heads.append(nn.Sequential(first, nn.GELU(), second))

    def forward(self, emb: Tensor, tri: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        state = self.relays(self.join(torch.cat([self.from_emb(emb), self.from_tri(tri), length], 1)))
        patches = state.chunk(len(self.heads), 1)
        logits = torch.cat([head(patch) for head, patch in zip(self.heads, patches, strict=True)], 1)
        scales = self.low + (self.high - self.low) * torch.sigmoid(logits + self.bias)
        return scales.tile(self.rounds), scales


class Core(nn.Module):
    "The head and its ten losses at the published weights, with no anchor dropout."

    def __init__(self, ours: geolip.InternalConstellationCore) -> None:
        super().__init__()
        self.norm, self.anchors = copy.deepcopy(ours.norm), own(ours.constellation.anchors)
        self.magnitude, self.patchwork = MagnitudeFlow(ours.magnitude), Patchwork(ours.patchwork)
        first, _, norm, dropout, last = copy.deepcopy(ours.task_head)
        self.bridge, self.head = (
            stock(ours.bridge),
            nn.Sequential(stock(first), SquaredReLU(), norm, dropout, stock(last)),
        )

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        emb = unit(self.norm(features))
        cos = F.linear(emb, unit(self.anchors.detach()))  # the task may not move the anchors
        tri, assignment = 1 - cos, F.softmax(cos / 0.1, 1)
        read = self.patchwork(tri * self.magnitude(emb, tri, features.norm(dim=1, keepdim=True))[0])
        logits = self.head(torch.cat([assignment, read, emb], 1))
        return {"logits": logits, "embedding": emb, "patchwork": read, "bridge": self.bridge(read)}

    def compute_loss(self, output: dict[str, Tensor], targets: Tensor, w_cv: float = 0.01) -> Tensor:
        "For a batch that holds two views, one after the other."
        emb, anchors = output["embedding"], unit(self.anchors)
        cos = F.linear(emb, anchors)
        assignment, (closest, nearest) = F.softmax(cos / 0.1, 1), cos.max(1)
        overlaps = F.relu(F.linear(anchors, anchors).triu(1))
        return (
            F.cross_entropy(output["logits"], targets.tile(2))
            + 0.5 * nce(emb, 0.07)
            + nce(unit(output["patchwork"]), 0.1)
            + F.cross_entropy(output["bridge"], assignment.detach())
            + 0.5 * F.binary_cross_entropy(assignment, torch.zeros_like(cos).scatter_(1, nearest[:, None], 1))
            + 0.25 * nce(assignment, 0.1)
            + 0.5 * nce(unit(1 - cos), 0.1)
            + 0.25 * (1 - closest.mean())
            + w_cv * (cv(emb, 64) - 0.22) ** 2
            + 0.01 * overlaps.sum() / math.comb(len(anchors), 2)
        )


def nce(rows: Tensor, temperature: float) -> Tensor:
    logits = F.linear(*rows.chunk(2)) / temperature
    twins = torch.arange(len(logits))
    return (F.cross_entropy(logits, twins) + F.cross_entropy(logits.T, twins)) / 2


def cv(emb: Tensor, n_samples: int) -> Tensor:
    "By Cayley-Menger determinants, of random sets of five unit rows. A set that repeats a row is dropped."
    picks = torch.randint(len(emb), (n_samples, 5))
    points = emb[picks[picks.sort().values.diff().all(1)]]
    matrices = 1 - torch.eye(6).repeat(len(points), 1, 1)
    matrices[:, 1:, 1:] = 2 - 2 * points @ points.mT
    volumes = torch.linalg.det(matrices).abs().sqrt()  # up to a factor that cancels
    return volumes.std() / volumes.mean()


def knn_accuracy(emb: Tensor, labels: Tensor) -> float:
    "From the whole matrix of cosines."
    cos = F.linear(unit(emb), unit(emb))
    cos.diagonal().fill_(-math.inf)
    return int((labels[cos.max(1).indices] == labels).sum()) / len(labels)


def repulsion(n: int, dim: int) -> Tensor:
    "With a new matrix of cosines at every step."
    anchors = unit(torch.randn(n, dim))
    anchors[:dim] = torch.linalg.qr(anchors[:dim].T).Q.T
    for _ in range(200):
        cos = F.linear(anchors, anchors)
        cos.diagonal().fill_(-math.inf)
        anchors = unit(anchors - 0.05 * anchors[cos.max(1).indices])
    return anchors


def push(anchors: Tensor, momentum: Tensor, emb: Tensor, labels: Tensor) -> None:
    "The momentum push, in place: centroids one class at a time, and targets one anchor at a time."
    emb = unit(emb)
    centroids = unit(torch.stack([emb[labels == label].sum(0) for label in labels.unique()]))
    seats = F.linear(anchors, centroids).tile(math.ceil(len(anchors) / len(centroids)))
    targets = []
    for seat in linear_sum_assignment(seats.numpy(), maximize=True)[1]:
        centre, side = centroids[seat % len(centroids)], torch.randn(anchors.shape[1])
        targets.append(math.cos(0.1) * centre + math.sin(0.1) * unit(side - side.dot(centre) * centre))

    def tangent(v: Tensor) -> Tensor:
        return v - (v * anchors).sum(1, keepdim=True) * anchors

    use = torch.bincount(F.linear(emb, anchors).max(1).indices, minlength=len(anchors))
    dead, pull = use[:, None] < 0.1 * len(emb) / len(anchors), tangent(torch.stack(targets) - anchors)
    momentum.copy_(0.9 * tangent(momentum) + pull)
    anchors.copy_(unit(anchors + torch.where(dead, 0.5 * pull, 0.05 * pull + 0.02 * momentum)))


class Gate:
    "The state of a TetherGate, with the mean of the latest batch's signal."

    def __init__(self, signal: Tensor) -> None:
        self.latest, self.ema, self.theta, self.floor = signal.mean(), signal.mean(), torch.zeros(()), torch.ones(())


def gate_step(gates: list[Gate], step: int, lr: float) -> None:
    "One gate at a time, with a global anchor, after the floor has begun to fall."
    floor = 0.05 + 0.95 * math.exp(-(step - 3000) / 1800)
    for gate in gates:
        gate.ema.lerp_(gate.latest, 0.01)
    anchor = torch.stack([gate.ema for gate in gates]).mean()
    for gate in gates:
        gate.floor.fill_(floor)
        gate.theta.lerp_(anchor, lr * 20)
