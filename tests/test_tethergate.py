import copy
import math
import os
import pickle
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from geolip.tethergate import TetherGate, advance_gates, floor_schedule, tethergate_step

LATE = 10**6  # a step at which the floor has reached f_min


def logit(p):
    return math.log(p / (1 - p))


def settle(gates, signals, **options):
    for gate, s in zip(gates, signals, strict=True):
        gate(s)
    tethergate_step(gates, LATE, lr=1.0, **options)


def same_state(a, b):
    assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("anchor", ["local", "global"])
@pytest.mark.parametrize("mode", ["exp", "cos"])
def test_follows_the_published_equations(anchor, mode):
    betas, thetas, emas, floor = [4.0, 6.0, 8.0], [0.0, 0.3, -0.2], [None] * 3, 1.0
    gates = [TetherGate(b, 0.3, t, -3.0, 0.9).double() for b, t in zip(betas, thetas, strict=True)]
    for step in range(1, 20):
        for i, gate in enumerate(gates):
            s = torch.randn(7, dtype=torch.float64) + i
            args = [min(max(betas[i] * (v - thetas[i]), -3), 8) for v in s.tolist()]
            assert gate(s).tolist() == pytest.approx([floor + (1 - floor) / (1 + math.exp(-a)) for a in args], abs=1e-6)
            emas[i] = s.mean().item() if emas[i] is None else 0.9 * emas[i] + 0.1 * s.mean().item()
        t = max(step - 5, 0)
        floor = 0.05 + 0.95 * (math.exp(-t / 4) if mode == "exp" else (1 + math.cos(math.pi * min(t / 10, 1))) / 2)
        for i in range(3):
            star = (emas[i] if anchor == "local" else sum(emas) / 3) - logit(0.3) / betas[i]
            thetas[i] -= (5e-3 if step <= 5 else 0.2) * (thetas[i] - star)
        options = {"ramp_start": 5, "tau": 4, "ramp_end": 15, "mode": mode, "max_offset": None}
        assert tethergate_step(gates, step, 0.01, anchor=anchor, **options) == pytest.approx(floor)
        assert [gate.theta.item() for gate in gates] == pytest.approx(thetas, abs=1e-6)
        assert gates[0].theta_star().item() == pytest.approx(emas[0] - logit(0.3) / 4)


def test_a_mixed_batch_of_gates_equals_one_at_a_time():
    flags = [{"standardize": a, "calibrate": b} for a in (False, True) for b in (False, True)]
    together = [TetherGate(3.0 + i, 0.2 + 0.1 * i, ema_momentum=0.5 + 0.1 * i, **f) for i, f in enumerate(flags)]
    apart = copy.deepcopy(together)
    for step in range(8):
        for i, (a, b) in enumerate(zip(together, apart, strict=True)):
            if (step + i) % 3:
                s = torch.randn(5) + i
                a(s), b(s)
            tethergate_step([b], LATE, 0.01)
        tethergate_step(together + together[:1], LATE, 0.01, anchor="local")
    assert_close(nn.ModuleList(together).state_dict(), nn.ModuleList(apart).state_dict())


@pytest.mark.parametrize("standardize", [False, True])
def test_the_gradient_is_the_true_one(standardize):
    gate = TetherGate(detach_signal=False, standardize=standardize).double()
    s = torch.tensor([-3.0, -0.2, 0.1, 0.4, 3.0], dtype=torch.float64, requires_grad=True)
    settle([gate], [s[1:4]])
    assert torch.autograd.gradcheck(lambda s, t: torch.func.functional_call(gate, {"theta": t}, s), (s, gate.theta))
    gate(s).sum().backward()
    assert (s.grad != 0).tolist() == [False, True, True, True, False]
    gate.detach_signal, s.grad = True, None
    gate(s).sum().backward()
    assert s.grad is None


@pytest.mark.parametrize(("lr", "wd"), [(1e-3, 20), (4e-3, 20), (2e-2, 20), (2e-3, 40)])
def test_adam_and_the_spring_balance_at_one_over_wd(lr, wd):
    gate = TetherGate(theta_init=1.0)
    optimizer = torch.optim.Adam(gate.parameters(), lr)
    for _ in range(round(5 / (lr * wd)) + 20):
        tethergate_step([gate], LATE, lr, wd)
        optimizer.zero_grad()
        gate(1.0).backward()
        optimizer.step()
    assert (gate.theta - gate.theta_star()).item() == pytest.approx(1 / wd, rel=0.03)


def test_only_the_spring_moves_theta_during_the_sleep():
    gate = TetherGate()
    optimizer = torch.optim.AdamW(gate.parameters(), 0.1, weight_decay=0)
    for step in range(20):
        gate(1.0).backward()
        assert gate.theta.grad == 0
        optimizer.step()
        tethergate_step([gate], step, 0.1)
    assert gate.theta.item() == pytest.approx(1 - 0.995**20, rel=1e-5)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("bad", [[math.inf], [-math.inf, math.nan], [3e38], []])
def test_bad_entries_are_left_out(bad, standardize):
    gate, clean = (TetherGate(standardize=standardize, calibrate=True) for _ in range(2))
    for good in [], [1.0, 2.0], [], [4.0]:
        gate(torch.tensor(good + bad)).sum().backward()
        clean(torch.tensor(good))
        assert gate.theta.grad.isfinite()
        tethergate_step([gate], LATE, 0.01), tethergate_step([clean], LATE, 0.01)
        assert_close(gate.state_dict(), clean.state_dict())
    assert 1.5 < gate.ema_s < 4


def test_accumulation_moves_the_ema_once():
    whole, parts = TetherGate(), TetherGate()
    for step in range(3):
        s = torch.randn(12) + step
        whole(s), [parts(part) for part in s.split([1, 8, 3])]
        tethergate_step([whole], LATE, 0.01), tethergate_step([parts], LATE, 0.01)
    assert_close(whole.state_dict(), parts.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_gradients_nor_statistics(reentrant):
    plain, saved = (TetherGate(standardize=True) for _ in range(2))
    for _ in range(3):
        a, b = torch.randn(6, requires_grad=True), torch.randn(6) + 5
        (plain(a) * a + plain(b)).sum().backward()
        (checkpoint(lambda a: saved(a) * a, a, use_reentrant=reentrant) + saved(b)).sum().backward()
        same_state(plain, saved)
        assert_close(plain.theta.grad, saved.theta.grad)
        tethergate_step([plain], LATE, 0.01), tethergate_step([saved], LATE, 0.01)


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 1), (4, 4, 3)])
def test_a_mask_affects_the_statistics_only(shape):
    mask, s = (torch.arange(4) < 2).expand(4, 4), torch.randn(shape)
    s[~mask] = -50
    masked, unmasked = TetherGate(), TetherGate()
    masked.floor.zero_(), unmasked.floor.zero_()
    assert torch.equal(masked(s, mask.long()), unmasked(s))
    tethergate_step([masked], 0, 0.01)
    assert_close(masked.ema_s, s[mask].mean())
    assert_close(masked.spread[0], s[mask].var(correction=0))


def test_a_global_anchor_cannot_pin_a_gate():
    gates, signals = [TetherGate(), TetherGate()], [1.0, 5.0]
    settle(gates, signals)
    assert [gate.theta.item() for gate in gates] == pytest.approx([1 + 2 / 6, 5 - 2 / 6])
    settle(gates, signals, max_offset=None)
    assert [gate(s).item() for gate, s in zip(gates, signals, strict=True)] == pytest.approx([0.05, 0.9997], abs=1e-3)


def test_a_global_anchor_keeps_targets_and_ignores_other_units():
    gates = [TetherGate(g_target=0.2), TetherGate(g_target=0.8), TetherGate(g_target=0.4, standardize=True)]
    signals = [1.0, 1.0, 100.0]
    settle(gates, signals, f_min=0.0)
    assert [gate(s).item() for gate, s in zip(gates, signals, strict=True)] == pytest.approx([0.2, 0.8, 0.4], abs=1e-5)


def test_a_huge_rate_lands_on_the_anchor():
    gate = TetherGate()
    gate(3.0)
    tethergate_step([gate], LATE, lr=10.0)
    assert gate.theta == 3


def test_a_gate_without_data_gets_its_floor_and_nothing_else():
    used, idle = TetherGate(), TetherGate(theta_init=0.7)
    used(3.0)
    floor = tethergate_step([used, idle], 4800, 1.0)
    assert [idle.floor.item(), idle.theta.item(), used.theta.item()] == pytest.approx([floor, 0.7, 3])


def test_a_frozen_gate_is_left_alone_and_pulls_on_no_other():
    frozen, live = TetherGate(), TetherGate()
    settle([frozen], [5.0], f_min=0.3)
    before = copy.deepcopy(frozen.requires_grad_(False))
    settle([frozen, live], [9.0, 1.0])
    same_state(frozen, before)
    assert [live.theta.item(), live.floor.item()] == pytest.approx([1, 0.05])


def test_a_gate_that_is_trained_and_never_stepped_warns():
    forgotten, stepped, frozen, evaluated = (TetherGate() for _ in range(4))
    frozen.requires_grad_(False), evaluated.eval()
    with warnings.catch_warnings(action="error"):
        for step in range(2):
            for _ in range(99):
                stepped(0.0), frozen(0.0), evaluated(0.0)
            tethergate_step([stepped], step, 0.01)
        for _ in range(99):
            forgotten(0.0)
    with pytest.warns(UserWarning, match="100 training passes and no step.*GateController"):
        forgotten(0.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_do_not_stall_theta(dtype):
    gate, s = TetherGate(theta_init=4.5).to(dtype), torch.full((3,), 5.0, dtype=dtype)
    with torch.autocast("cpu"):
        for _ in range(300):
            g = gate(s)
            tethergate_step([gate], LATE, 1e-3)
    assert {t.dtype for t in gate.state_dict().values()} == {torch.float32}
    assert g.mean().item() == pytest.approx(0.525, abs=0.003)


def test_calibration_corrects_the_mean_opening():
    gates, s = [TetherGate(g_target=0.3), TetherGate(g_target=0.3, calibrate=True)], torch.randn(20_000) / 2
    settle(gates, [s, s], f_min=0.0)
    assert [gate(s).mean().item() for gate in gates] == pytest.approx([0.40, 0.302], abs=0.006)


@pytest.mark.parametrize(("mean", "std"), [(0, 1e-6), (0, 1e6), (1e4, 1), (-1e-3, 1e-6), (1e9, 1e6)])
def test_standardising_works_from_the_first_step(mean, std):
    gate = TetherGate(standardize=True)
    for _ in range(4):
        settle([gate], [mean + std * torch.randn(4000)], f_min=0.0)
        z = torch.tensor([-1.0, 0.0, 1.0])
        assert_close(gate.eval()(mean + std * z).logit(), 2 * z, atol=0.15, rtol=0)
        gate.train()


def test_standardising_learns_the_spread_from_one_value_a_step():
    gate, values = TetherGate(standardize=True), torch.randn(30)
    for value in values:
        settle([gate], [value])
    assert_close((gate.ema_s, gate.spread[0]), (values.mean(), values.var(correction=0)))


@pytest.mark.parametrize("constant", [0.0, 1e-6, 0.7, 1234567.0])
def test_standardising_leaves_a_constant_alone(constant):
    gate = TetherGate(g_target=0.3, standardize=True, calibrate=True)
    for size in 7, 13, 1000:
        gate(constant)
        settle([gate], [torch.full((size,), constant)], f_min=0.0)
        assert gate(constant).item() == pytest.approx(0.3, abs=1e-5)


def test_a_signal_that_dies_away_to_zero_leaves_theta_finite():
    gate = TetherGate(g_target=0.3, ema_momentum=0.3, standardize=True, calibrate=True)
    settle([gate], [torch.tensor([-1.0, 1.0])])
    for _ in range(100):
        settle([gate], [0.0], f_min=0.0)
    assert gate(0.0).item() == pytest.approx(0.3)


def test_eval_mode_changes_nothing():
    gate = TetherGate(standardize=True)
    settle([gate], [torch.randn(5)])
    before = copy.deepcopy(gate)
    gate.eval()(torch.randn(5))
    same_state(gate, before)


@pytest.mark.parametrize("way", ["load", "assign", "to_empty", "deepcopy"])
def test_a_copy_taken_between_forward_and_step_resumes_exactly(way):
    gate = TetherGate(standardize=True)
    settle([gate], [torch.randn(5)])
    gate(torch.randn(5) + 3)
    if way == "deepcopy":
        twin = copy.deepcopy(gate)
    else:
        with torch.device("cpu" if way == "load" else "meta"):
            twin = TetherGate(standardize=True)
        if way == "to_empty":
            twin.to_empty(device="cpu")
        twin.load_state_dict(copy.deepcopy(gate.state_dict()), assign=way == "assign")
    for each in gate, twin:
        settle([each], [torch.arange(3.0)])
    same_state(gate, twin)


def test_options_changed_between_steps_take_effect():
    gate = TetherGate()
    settle([gate], [0.0])
    gate.g_target = 0.2
    settle([gate.double()], [0.0], f_min=0.0)
    assert gate(0.0).item() == pytest.approx(0.2)
    assert gate.pending.dtype == torch.float64


def test_the_step_reads_nothing_back_and_its_work_does_not_grow_with_the_gates():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(str(func))
            return func(*args, **(kwargs or {}))

    counts = []
    for n in 2, 40:
        gates, calls = [TetherGate(standardize=i % 2 == 0, calibrate=True) for i in range(n)], []
        settle(gates, torch.randn(n, 3))
        with Log():
            tethergate_step(gates, LATE, 0.01)
        counts.append(len(calls))
        assert not any("_local_scalar_dense" in call for call in calls)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("mixed", [False, True])
def test_a_step_on_a_device_copies_nothing_to_or_from_it_and_uses_no_float64(mixed):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            seen.update((t.device.type, t.dtype) for t in tree_leaves((args, out)) if isinstance(t, torch.Tensor))
            return out

    class Calls(TorchFunctionMode):  # `new_tensor` and `tensor` make their copy out of the dispatcher's sight
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.add(func.__name__)
            return func(*args, **(kwargs or {}))

    seen, calls = set(), set()
    options = [{"beta": 4.0 + i, "standardize": i == 0, "calibrate": i == 1} if mixed else {} for i in range(3)]
    gates = [TetherGate(**each).to("meta") for each in options]  # any read from the meta device raises
    gates[2].requires_grad_(not mixed)
    with Watch(), Calls():
        [gate(0.5) for gate in gates]
        advance_gates(gates, *(([0.1, 0.2, 0.3], [0.1, 0.2, 0.2]) if mixed else (0.1, 0.2)))
    assert seen == {("meta", torch.float32), ("meta", torch.bool)}
    assert "lerp" in calls and not calls & {"new_tensor", "tensor", "as_tensor"}


@pytest.mark.parametrize("start", ["trained", "meta"])
def test_reset_parameters_gives_a_new_gate(start):
    with torch.device("cpu" if start == "trained" else "meta"):
        gate = TetherGate(theta_init=0.3, standardize=True)
    if start == "trained":
        settle([gate], [torch.randn(5)])
        gate(1.0)
    else:
        gate.to_empty(device="cpu")
    gate.reset_parameters()
    same_state(gate, TetherGate(theta_init=0.3, standardize=True))


def test_the_tally_is_saved_and_moved_like_a_buffer_but_is_not_one():
    model = nn.Sequential(TetherGate())
    model(torch.tensor([1.0, 3.0]))
    assert list(model.state_dict()) == ["0.theta", "0.floor", "0.ema_s", "0.spread", "0.pending"]
    assert "0.pending" not in dict(model.named_buffers())
    assert pickle.loads(pickle.dumps(model)).state_dict()["0.pending"].tolist() == [2, 2, 1, 1]
    with pytest.raises(RuntimeError, match=r'Missing key.*"0\.pending"'):
        model.load_state_dict({key: value for key, value in model.state_dict().items() if key != "0.pending"})
    assert model.to("meta")[0].pending.is_meta


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TetherGate(beta=0), "beta"),
        (lambda: TetherGate(g_target=0), "g_target"),
        (lambda: TetherGate(theta_init=math.nan), "theta_init"),
        (lambda: TetherGate(arg_min=8), "arg_min"),
        (lambda: TetherGate(ema_momentum=1), "ema_momentum"),
        (lambda: TetherGate()(torch.ones(2, 3), torch.ones(3, dtype=torch.bool)), "leading axes"),
        (lambda: TetherGate()(torch.ones(3), torch.ones(3)), "boolean"),
        (lambda: floor_schedule(-1), "step"),
        (lambda: floor_schedule(0, tau=0), "tau"),
        (lambda: floor_schedule(0, f_min=2), "f_min"),
        (lambda: floor_schedule(0, ramp_start=5000, mode="cos"), "ramp_end"),
        (lambda: tethergate_step([TetherGate()], 0, 0.1, mode="Exp"), "'exp', 'cos'"),
        (lambda: tethergate_step([TetherGate()], 0, 0.1, anchor="Local"), "'global', 'local'"),
        (lambda: tethergate_step([TetherGate()], 0, math.nan), "lr"),
        (lambda: tethergate_step([TetherGate()], 0, 0.1, wd=-1), "wd"),
        (lambda: tethergate_step([TetherGate()], 0, 0.1, max_offset=-1), "max_offset"),
        (lambda: tethergate_step(iter([]), 0, 0.1), "generator"),
        (lambda: tethergate_step([nn.ReLU()], 0, 0.1), "TetherGate"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu():
    cpu = nn.ModuleList(TetherGate(standardize=i == 0) for i in range(3))
    cuda = copy.deepcopy(cpu).cuda()
    for s in torch.randn(3, 3, 8):
        settle(cpu, s), settle(cuda, s.cuda())
    assert_close(cuda.cpu().state_dict(), cpu.state_dict())


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.ModuleList([TetherGate(), TetherGate(g_target=0.3, standardize=True, calibrate=True)])

    def forward(self, s, mask):
        return sum(gate(s, mask).sum() for gate in self.gates)


def train_pair(model, gates, ranks):
    "Two micro-batches per rank and step, each with its own mean and amount of padding. The first step is asleep."
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(4):
        optimizer.zero_grad()
        for rank in ranks:
            for micro in range(2):
                s = torch.linspace(-0.2, 0.3, 6) * (1 + rank) + 0.1 * (micro + step) - 0.3 * rank
                (model(s, torch.arange(6) < 2 + 3 * rank - micro) / len(ranks)).backward()
        optimizer.step()
        readings = advance_gates(list(gates), floor=0.5, k=0.2)
    return {"opening": readings.opening, **gates.state_dict()}


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    address, timeout = (folder / "store").as_uri(), timedelta(seconds=200)
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2, timeout=timeout)
    model = Pair()
    torch.save(train_pair(nn.parallel.DistributedDataParallel(model), model.gates, [rank]), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    model = Pair()
    assert_close(first, train_pair(model, model.gates, [0, 1]))


@pytest.mark.parametrize(
    ("n_gates", "floor", "k", "message"),
    [
        (2, 1.5, 0.1, "floor must be"),
        (2, 0.5, [0.1, float("nan")], "k must be a finite"),
        (2, 0.5, -0.1, "k must be a finite"),
        (2, [0.5], 0.1, "one for each of the 2 gates"),
        (0, 0.5, 0.1, "number of gates"),
    ],
)
def test_advancing_refuses_impossible_floors_and_rates(n_gates, floor, k, message):
    with pytest.raises(ValueError, match=message):
        advance_gates([TetherGate() for _ in range(n_gates)], floor, k)
