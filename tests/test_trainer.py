import copy
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import geolip
from geolip.train.optimizers import Muon, orthogonalize
from geolip.train.setup import new_run
from geolip.train.trainer import Trainer

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
KINDS = [{"head": "geolip"}, {"recipe": "published"}, {"head": "linear"}, {"gate": "tether"}]


def make_trainer(data, device="cpu", compile=False, **settings):
    run, data = new_run(data, given={"batch_size": 14, "epochs": 20} | settings)
    return Trainer(run.model.to(device), data.train, run.settings, compile=compile)


class Readbacks(TorchFunctionMode):
    """Notes each call that would make Python wait for a GPU."""

    WAITING = ("item", "tolist", "numpy", "cpu", "nonzero", "unique", "equal", "__bool__", "__float__", "__int__")

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += [func.__name__] * (func.__name__ in self.WAITING)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("settings", KINDS)
def test_a_step_reads_nothing_back(stripes, settings):
    trainer = make_trainer(stripes, **settings)
    trainer.advance()
    with Readbacks() as watch:
        trainer.advance()
        assert watch.calls == []
        assert trainer.means.read().sums["taken"] == 2
    assert watch.calls == ["tolist"]


@pytest.mark.parametrize("settings", KINDS[:3])
def test_a_bad_batch_leaves_the_model_and_both_optimisers_alone(stripes, settings):
    trainer = make_trainer(stripes, **settings)
    trainer.advance()
    before = copy.deepcopy(trainer.state_dict())
    metrics = trainer.learn(torch.full((8, 1, 8, 8), torch.nan), torch.arange(8) % 3)
    assert not any(metrics.values())
    for part in before.keys() & {"model", "adam", "muon"}:
        torch.testing.assert_close(trainer.state_dict()[part], before[part], rtol=0, atol=0)


@pytest.mark.parametrize("settings", KINDS)
def test_each_parameter_has_one_optimiser_and_anchors_do_not_decay(stripes, settings):
    trainer = make_trainer(stripes, **settings)
    assert sorted(map(id, trainer.parameters)) == sorted(map(id, trainer.model.parameters()))
    assert len(trainer.groups[-1]["params"] if "muon" in trainer.optimizers else []) == (
        0 if "recipe" in settings else 6
    )
    decayed = {id(p) for group in trainer.groups if group["weight_decay"] for p in group["params"]}
    assert not [name for name, p in trainer.model.named_parameters() if "anchors" in name and id(p) in decayed]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_reads_a_convolution_as_a_row_per_output(layout):
    weight = torch.zeros(5, 4, 3, 3).to(memory_format=layout).requires_grad_()
    weight.grad = torch.randn_like(weight)
    u, _, v = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    Muon([weight], lr=1.0).step()
    torch.testing.assert_close(-weight.flatten(1), orthogonalize(weight.grad.flatten(1)), atol=1e-5, rtol=0)
    assert torch.cosine_similarity(-weight.flatten(), (u @ v).flatten(), 0) > 0.97


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"recipe": "published", "gate": "tether"}, {"head": "geolip"}])
def test_the_step_is_two_whole_graphs_that_are_made_once(stripes, monkeypatch, settings):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile(f, **options, backend=lambda g, _: graphs.append(g) or g)
    )
    torch.compiler.reset()
    trainer = make_trainer((stripes[0][:57], stripes[1][:57]), compile=True, **settings)
    assert len(trainer.train.y) % trainer.steps_per_epoch  # the batches are of two sizes
    for _ in range(2 * trainer.steps_per_epoch):
        trainer.advance()
    assert len(graphs) == 2 and trainer.means.read().sums["taken"] == trainer.step


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def test_a_compiled_run_learns_and_loads(stripes, tmp_path, device):
    torch.compiler.reset()
    recipe = replace(geolip.RECIPES["tuned"], push_every=5)
    run = geolip.fit(
        stripes, tmp_path, epochs=6, batch_size=8, head="geolip", recipe=recipe, compile=True, device=device
    )
    assert run.history[-1]["accuracy"] == 1
    assert geolip.load(tmp_path, device=device).predict(stripes[0]) == run.predict(stripes[0])


@NEEDS_CUDA
@pytest.mark.parametrize("settings", KINDS)
def test_a_step_does_not_wait_for_the_gpu(stripes, settings):
    trainer = make_trainer(stripes, "cuda", **settings)
    trainer.advance()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.advance()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.means.read().sums["taken"] == 2


def test_a_backbone_with_an_expanded_buffer_can_be_fine_tuned(stripes):
    backbone = torch.nn.Conv2d(1, 4, 3)
    backbone.register_buffer("positions", torch.arange(4.0).expand(3, 4))
    run = geolip.fit(stripes, backbone=backbone, fine_tune=True, epochs=1, device="cpu", progress=False)
    assert not torch.equal(run.model.backbone.weight, backbone.weight)


def test_a_failure_to_compile_is_one_line_and_the_run_resumes(stripes, tmp_path, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    torch.compiler.reset()
    compile, options = torch.compile, {"epochs": 1, "head": "linear", "device": "cpu", "progress": False}
    monkeypatch.setattr(torch, "compile", lambda f, **given: compile(f, **given, backend=broken))
    with pytest.raises(ValueError, match=r"^cannot compile .*without --compile$"):
        geolip.fit(stripes, tmp_path, compile=True, **options)
    assert len(geolip.fit(stripes, tmp_path, resume=True, **options).history) == 1


@pytest.mark.parametrize(("side", "early"), [((32, 24), (24, 18)), ((16, 16), (16, 16))])
def test_images_are_shrunk_only_early_in_a_run(side, early):
    data = torch.randint(256, (40, *side, 3), dtype=torch.uint8).numpy(), [0, 1] * 20
    trainer, seen = make_trainer(data, epochs=2, batch_size=8, recipe=geolip.Recipe(shrink_until=0.5)), []
    trainer.model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[2:]))
    for _ in range(trainer.total_steps):
        trainer.advance()
    assert seen == [early] * 4 + [side] * 4


@pytest.mark.parametrize(("changes", "decay"), [({}, 0.3), ({"decay_steps": 0}, 0.05), ({"weight_decay": 0}, 0)])
def test_the_weight_decay_of_muon_on_little_data(stripes, changes, decay):
    (group,) = make_trainer(stripes, recipe=geolip.Recipe(**changes)).optimizers["muon"].param_groups
    assert group["weight_decay"] == pytest.approx(decay)
