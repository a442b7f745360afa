import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import nn

import geolip

SMALL = {"num_classes": 5, "dim": 16, "n_anchors": 21, "n_comp": 4, "d_comp": 8}
VARIANTS = [{}, {"shortcut": True}, {"flow_steps": 2}, {"gate": geolip.TetherGate}]
TERMS = ["ce", "nce_emb", "nce_pw", "bridge", "assign", "assign_nce", "nce_tri", "attract", "cv", "spread"]


def make(**options):
    return geolip.InternalConstellationCore(**SMALL | options)


def test_forward_is_the_diagram():
    core, features = make().eval(), 3 * torch.randn(6, 16)
    emb = F.normalize(F.layer_norm(features, (16,)))
    cos = emb @ F.normalize(core.constellation.anchors).T
    _, scales = core.magnitude(emb, 1 - cos, features.norm(dim=1, keepdim=True))
    read = core.patchwork(torch.stack([(1 - cos[:, k]) * scales[:, k % 4] for k in range(21)], 1))
    logits = core.task_head(torch.cat([(cos / 0.1).softmax(1), read, emb], 1))
    expected = {"logits": logits, "cos": cos, "patchwork": read, "magnitude": scales, "nearest": cos.argmax(1)}
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            output = core(features)
        torch.testing.assert_close({name: output[name] for name in expected}, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("term", TERMS[:4])
def test_task_terms_train_the_features_and_never_the_anchors(options, paired, term):
    core, features = make(**options), torch.randn(10, 16, requires_grad=True)
    output = core.forward_paired(features, features + 0.3 * torch.randn(10, 16)) if paired else core(features)
    core.compute_loss(output, torch.arange(10) % 5, **{f"w_{t}": float(t == term) for t in TERMS})[0].backward()
    grad = core.constellation.anchors.grad
    assert grad is None or not grad.any()
    assert features.grad.norm() > 1e-4


def test_the_full_model_drops_anchors_in_training_only():
    core, features = make(anchor_drop=0.5), torch.randn(4, 16)
    assert 3 < (core(features)["triangulation"] == 1).all(0).sum() < 18
    assert not (core.eval()(features)["triangulation"] == 1).any()


def test_magnitude_flow_sees_the_length_from_before_the_layer_norm():
    core, features = make().eval(), torch.randn(4, 16)
    short, long = core(features), core(5 * features)
    torch.testing.assert_close(long["raw_magnitude"], 5 * short["raw_magnitude"])
    torch.testing.assert_close(long["embedding"], short["embedding"], atol=1e-4, rtol=0)
    assert (long["magnitude"] - short["magnitude"]).abs().max() > 0.01


def test_a_push_is_in_the_state_dict():
    core, twin, features = make(flow_steps=2).eval(), make(flow_steps=2).eval(), torch.randn(50, 16)
    core.push_anchors(geolip.AnchorPush("momentum", 21, 16), core(features)["embedding"].detach(), torch.arange(50) % 5)
    assert core.magnitude.bias.min() > 0
    twin.load_state_dict(core.state_dict())
    assert torch.equal(twin(features)["logits"], core(features)["logits"])


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("how", ["autocast", torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(options, how):
    core, features = make(**options).eval(), torch.randn(8, 16)
    other = core if how == "autocast" else copy.deepcopy(core).to(how)
    with torch.autocast("cpu", enabled=how == "autocast"):
        output = other(features if how == "autocast" else features.to(how))
        loss, _ = other.compute_loss(output, torch.arange(8) % 4)
    loss.backward()
    assert min(t.element_size() for t in (loss, output["cos"], output["embedding"], other.constellation.anchors)) >= 4
    assert all(p.grad.isfinite().all() for p in other.parameters() if p.grad is not None)
    torch.testing.assert_close(output["logits"].float(), core(features)["logits"], atol=0.1, rtol=0)


def test_a_training_step_is_one_graph():
    model = geolip.GeoLIPImageEncoder(
        5, 16, 16, channels=(4, 4), n_comp=2, d_comp=8, flow_steps=1, anchor_drop=0
    ).eval()
    views, targets = torch.randn(2, 6, 3, 8, 8), torch.arange(6) % 3

    def step():
        return model.compute_loss(model.forward_paired(*views), targets, w_cv=0)[0]

    torch.testing.assert_close(torch.compile(step, fullgraph=True, backend="eager")(), step())


def test_the_optimiser_decays_all_but_the_anchors():
    model = geolip.GeoLIPImageEncoder(5, 16, 16, backbone=nn.Linear(4, 16))
    decayed, spared = model.make_optimizer(weight_decay=0.2).param_groups
    anchors = {id(p) for name, p in model.named_parameters() if name.endswith("anchors")}
    assert {id(p) for p in spared["params"]} == anchors == model.get_anchor_param_ids()
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.2, 0)
    assert len(decayed["params"]) + len(anchors) == len(list(model.parameters()))


def test_a_hook_on_the_constellation_decides_what_the_classifier_reads():
    core, features = make().eval(), torch.randn(4, 16)
    before = core(features)["logits"]
    core.constellation.register_forward_hook(lambda _, inputs, out: (torch.ones_like(out[0]), out[1]))
    after = core(features)
    assert not after["cos"].any() and not torch.allclose(after["logits"], before)


def test_both_measurements_hide_the_same_anchors():
    core, seen = make(anchor_drop=0.5), []
    core.constellation.register_forward_hook(lambda _, inputs, out: seen.append(out[0]))
    core(torch.randn(4, 16))
    assert len(seen) == 2 and torch.equal(*seen)


@pytest.mark.parametrize("where", ["constructor", "call"])
def test_one_keyword_changes_one_setting_of_the_tuned_core(where):
    change, features, targets = {"w_bridge": 0.5}, torch.randn(10, 16), torch.arange(10) % 5
    core = geolip.InternalConstellationCore.tuned(5, 16, n_anchors=24, **change if where == "constructor" else {})
    output = core(features)
    loss, parts = core.compute_loss(output, targets, **change if where == "call" else {})
    ce = F.cross_entropy(output["logits"], targets, label_smoothing=0.1)
    torch.testing.assert_close(loss, ce + 0.5 * parts["bridge"] + 0.0125 * parts["attract"])
    assert output["cos"].shape == (10, 24) and core.shortcut is not None
    assert geolip.InternalConstellationCore.tuned(5, 16).loss_options["w_bridge"] == 0.05


@pytest.mark.parametrize("own_backbone", [False, True])
def test_a_reset_restores_the_cold_start_and_spares_a_backbone_of_ones_own(own_backbone):
    options = {"backbone": nn.Linear(4, 16)} if own_backbone else {"channels": (4,)}
    model = geolip.GeoLIPImageEncoder(5, 16, 16, shortcut=True, **options)
    for parameter in model.parameters():
        parameter.data.fill_(7)
    model.reset_parameters()
    assert not model.core.task_head[-1].weight.any()
    assert not any((p == 7).any() for p in model.core.parameters())
    assert {bool((p == 7).all()) for p in model.backbone.parameters()} == {own_backbone}


def test_the_image_encoder_gives_what_its_two_halves_give():
    model, images = geolip.GeoLIPImageEncoder(5, 16, 16, channels=(4, 4)).eval(), torch.randn(70, 3, 32, 32)
    expected = model.core(model.backbone(images))
    with torch.no_grad():  # channels-last, and in slices
        torch.testing.assert_close(model(images), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(model.forward_paired(*images.chunk(2)), expected, atol=1e-4, rtol=1e-4)
    assert {name.split(".")[0] for name in model.state_dict()} == {"backbone", "core"}
    save(model.state_dict())  # safetensors refuses channels-last weights


@pytest.mark.parametrize(
    ("timm_like", "conv", "channels_last"),
    [(False, (3, 1), False), (True, (3, 2), True), (True, (1, 2), False)],
    ids=["may call view", "timm", "strided 1x1 of few channels"],
)
def test_a_backbone_gets_channels_last_images_only_where_that_is_safe(timm_like, conv, channels_last):
    backbone, seen = nn.Conv2d(3, 16, *conv), []
    if timm_like:
        backbone.pretrained_cfg = {}
    backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].is_contiguous()))
    model, images = geolip.GeoLIPImageEncoder(5, 16, 16, backbone=backbone), torch.randn(2, 3, 8, 8)
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.testing.assert_close(model.features(images.to(memory_format=layout)), backbone(images).mean((2, 3)))
    assert seen[::2] == [not channels_last] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(num_classes=1), "num_classes"),
        (lambda: make(anchor_drop=1.0), "anchor_drop"),
        (lambda: make(anchor_init="random"), "'repulsion'"),
        (lambda: make(activation="tanh"), "'gelu'"),
        (lambda: make().forward_paired(torch.ones(2, 16), torch.ones(3, 16)), "one shape"),
        (lambda: geolip.GeoLIPImageEncoder(backbone=nn.Identity(), in_channels=1), "in_channels"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
