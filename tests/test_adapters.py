import copy
import inspect
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, LoraModel, PeftConfig, PeftModel, get_peft_model
from peft.tuners import lora
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    OPTConfig,
    OPTForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
)

from geolip.adapters import GateCallback, gate_lora, load_gated_lora, save_plain_lora
from geolip.controller import GateController, find_gates
from geolip.tethergate import advance_gates

pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")  # how peft reports state that it has dropped

IDS = torch.arange(1, 25).view(3, 8)
MASK = (torch.arange(8) < torch.tensor([[8], [5], [2]])).long()
ROWS = [
    {"input_ids": (ids + k) % 32, "attention_mask": mask, "labels": ((ids + k) % 32).where(mask.bool(), -100)}
    for k in range(4)
    for ids, mask in zip(IDS, MASK, strict=True)
]


def base():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, pad_token_id=0))


def config(**options):
    defaults = {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "init_lora_weights": False, "r": 4}
    return LoraConfig(task_type="CAUSAL_LM", **defaults | options)


def plain(**options):
    return get_peft_model(base(), config(**options))


def wake(model):
    "Give the gates statistics, a low floor and thresholds that all differ."
    model.train()(IDS, attention_mask=MASK)
    gates = list(find_gates(model).values())
    advance_gates(gates, 0.1, 1.0)
    for k, gate in enumerate(gates):
        gate.theta.data += 0.03 * (k + 1)
    return model


def gated(signal="peak", **options):
    return wake(gate_lora(plain(), signal, **options))


@torch.no_grad()
def logits(model, **kwargs):
    return model.eval()(IDS, attention_mask=MASK, **kwargs).logits


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def counts(model):
    return {name: gate.pending[0].item() for name, gate in find_gates(model).items()}


def trainer(model, out, *callbacks, rows=ROWS, extra=None, **settings):
    defaults = {"max_steps": 6, "learning_rate": 0.01, "weight_decay": 0.1, "per_device_train_batch_size": 2}
    defaults |= {"gradient_accumulation_steps": 2, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    args = TrainingArguments(out, **defaults | settings)
    return Trainer(model, args, train_dataset=rows, eval_dataset=rows[:2], callbacks=list(callbacks), **extra or {})


@pytest.mark.parametrize("signal", ["peak", 0.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gating_changes_no_output_at_first(signal, dtype):
    model = plain(lora_dropout=0.3, use_rslora=True).to(dtype)
    reference = copy.deepcopy(model)
    gate_lora(model, signal)
    for training in (True, False):
        outputs = []
        for m in (model, reference):
            torch.manual_seed(1)
            outputs.append(m.train(training)(IDS, attention_mask=MASK).logits)
        assert_same(*outputs)


def test_a_layer_follows_the_equation():
    model = gated(standardize=False, beta=2.0).eval()
    layer, x = model.transformer.h[0].mlp.c_fc, torch.randn(2, 3, 16)
    theta = layer.lora_gate_bias["default"].theta
    g = 0.1 + 0.9 * torch.sigmoid(2 * (x.abs().amax(-1, keepdim=True) - theta))
    branch = x @ layer.lora_A["default"].weight.T @ layer.lora_B["default"].weight.T * 8 / 4
    torch.testing.assert_close(layer(x), layer.base_layer(x) + g * branch)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_statistics_count_each_real_token_once(reentrant):
    model = gate_lora(plain(), "peak").train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    alone = copy.deepcopy(model)
    for ids, mask in zip(IDS, MASK, strict=True):
        alone(ids[None, : mask.sum()])
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    losses = [model(IDS[rows], attention_mask=MASK[rows]).logits.sum() for rows in (slice(2), slice(2, 3))]
    sum(losses).backward()
    assert set(counts(model).values()) == {15}
    for a, b in zip(find_gates(model).values(), find_gates(alone).values(), strict=True):
        torch.testing.assert_close(a.pending, b.pending)


def test_a_mask_does_not_outlive_its_call():
    model = gate_lora(plain(), "peak").train()
    with pytest.raises(IndexError):
        model(IDS + 100, attention_mask=MASK)
    model.transformer.h[0].mlp(torch.randn(3, 8, 16))
    assert sorted(counts(model).values()) == [0, 0, 0, 24]


def test_encoder_decoder_and_cross_attention_get_their_own_masks():
    t5 = T5ForConditionalGeneration(T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2))
    model = gate_lora(get_peft_model(t5, LoraConfig(target_modules=["q", "v"])), "peak").train()
    model(IDS, MASK, decoder_input_ids=IDS, decoder_attention_mask=(torch.arange(8) < 3).expand(3, 8))
    for name, count in counts(model).items():
        assert count == (15 if ".encoder." in name or "EncDecAttention.v" in name else 9), name


def test_flattened_tokens_are_masked():
    sizes = {"vocab_size": 32, "hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = gate_lora(
        get_peft_model(OPTForCausalLM(OPTConfig(**sizes)), LoraConfig(target_modules=["fc1"])), "peak"
    ).train()
    model(IDS, attention_mask=MASK)
    assert list(counts(model).values()) == [15]


def test_generate_with_a_cache():
    model, options = gated().eval(), {"attention_mask": MASK.flip(1), "max_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    before = snapshot(model)
    torch.testing.assert_close(*(model.generate(IDS, use_cache=cache, **options).logits for cache in (True, False)))
    assert_same(snapshot(model), before)
    model.train().generate(IDS, use_cache=True, **options)
    assert set(counts(model).values()) == {15 + 3 * 2}


@pytest.mark.parametrize("signal", ["rms", 0.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_save_and_load(tmp_path, signal, dtype):
    model = wake(gate_lora(get_peft_model(base().to(dtype), config()), signal, beta=4.0, g_target=0.3))
    model.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "README.md",
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    loaded = load_gated_lora(base().to(dtype), tmp_path, adapter="renamed")
    assert not loaded.training and not any(p.requires_grad for p in loaded.parameters())
    assert_same(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "again")
    assert_same(logits(load_gated_lora(base().to(dtype), tmp_path / "again", subfolder="renamed")), logits(model))


def test_plain_peft_refuses_a_gated_adapter(tmp_path):
    gated().save_pretrained(tmp_path)
    for load in (
        lambda: PeftModel.from_pretrained(base(), tmp_path),
        lambda: PeftConfig.from_pretrained(tmp_path),
        lambda: plain().load_adapter(tmp_path, "other"),
        lambda: base().load_adapter(str(tmp_path)),
    ):
        with pytest.raises(KeyError, match="load_gated_lora"):
            load()
    with pytest.warns(UserWarning, match="unexpected adapter keys.*lora_gate"):
        plain().load_adapter(tmp_path, "default")


def test_loading_the_wrong_thing(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError):
            load_gated_lora(base(), folder)
    plain().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no gates"):
        load_gated_lora(base(), tmp_path)
    gated().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="saved gates have signal='peak'"):
        gated("rms").load_adapter(tmp_path, "default")
    weights = tmp_path / "adapter_model.safetensors"
    save_file({key: value.clone() for key, value in load_file(weights).items() if "floor" not in key}, weights)
    with pytest.raises(RuntimeError, match="missing adapter keys"):
        load_gated_lora(base(), tmp_path)
    gated().save_pretrained(tmp_path)
    save_file({"base_model.model.score.weight": torch.ones(1)} | copy.deepcopy(load_file(weights)), weights)
    with pytest.raises(RuntimeError, match=r"unexpected.*score"):
        load_gated_lora(base(), tmp_path)
    weights.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="safetensors"):
        load_gated_lora(base(), tmp_path)


@pytest.mark.parametrize("safe", [False, True])
def test_the_default_gates_are_constant_and_merge(safe):
    model = wake(gate_lora(plain()))
    expected, before = logits(model), snapshot(model)
    assert (expected - logits(plain())).abs().max() > 0.01
    model.train().merge_adapter(safe_merge=safe)
    torch.testing.assert_close(logits(model), expected)
    model.unmerge_adapter()
    torch.testing.assert_close(snapshot(model), before)
    merged = model.merge_and_unload(safe_merge=safe)
    torch.testing.assert_close(logits(merged), expected)
    assert merged.state_dict().keys() == base().state_dict().keys()
    assert not any(module._forward_pre_hooks for module in merged.modules())


@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_per_token_gates_refuse_to_merge_and_nothing_changes(method):
    model = plain()  # its ungated layers come first, and would be merged first
    model.add_adapter("late", config(layers_to_transform=[1]))
    model.base_model.set_adapter(["default", "late"])
    wake(gate_lora(model, "peak", adapter="late"))
    expected, before = logits(model), snapshot(model)
    for options in ({}, {"adapter_names": ["default", "late"]}):
        with pytest.raises(ValueError, match="each token has its own opening"):
            getattr(model, method)(**options)
    assert_same(snapshot(model), before)
    assert_same(logits(model), expected)
    getattr(model, method)(adapter_names=["default"])
    torch.testing.assert_close(logits(model), logits(plain()))


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True, "rank_pattern": {"c_fc": 2}, "modules_to_save": ["ln_f"]}]
)
def test_a_plain_adapter_gives_the_same_logits_and_the_model_is_untouched(tmp_path, options):
    model = wake(gate_lora(plain(**options), g_target=0.3))
    before = snapshot(model)
    save_plain_lora(model, tmp_path / "plain")
    assert model.training
    assert_same(snapshot(model), before)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base(), tmp_path / "plain")), logits(model))
    assert (logits(model) - logits(plain(**options))).abs().max() > 0.01

    plain(**options).save_pretrained(tmp_path / "peft")
    ours, theirs = (tmp_path / "plain", tmp_path / "peft")
    assert PeftConfig.from_pretrained(ours) == PeftConfig.from_pretrained(theirs)
    assert (
        load_file(ours / "adapter_model.safetensors").keys() == load_file(theirs / "adapter_model.safetensors").keys()
    )
    model.save_pretrained(tmp_path / "gated")
    assert_same(logits(load_gated_lora(base(), tmp_path / "gated")), logits(model))


@pytest.mark.parametrize("unload", ["merge_and_unload", "unload"])
def test_a_plain_adapter_is_refused_once_the_lora_layers_are_gone(tmp_path, unload):
    model = gated(0.0)
    getattr(model, unload)()
    with pytest.raises(ValueError, match="no LoRA layers left"):
        save_plain_lora(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_plain_adapter_is_refused_where_gates_would_be_lost(tmp_path):
    model = gated("peak")
    model.add_adapter("constant", config())
    model.set_adapter("constant")
    wake(gate_lora(model))
    with pytest.raises(ValueError, match="each token has its own opening"):
        save_plain_lora(model, tmp_path)
    assert not list(tmp_path.iterdir())
    save_plain_lora(model, tmp_path, selected_adapters=["constant"])
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base(), tmp_path / "constant")), logits(model))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds a gated adapter"):
        save_plain_lora(model, tmp_path, selected_adapters=["constant"])
    with pytest.raises(ValueError, match="must be a LoRA model"):
        save_plain_lora(base(), tmp_path)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:.*(tie_word_embeddings|weight_tying)")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["wte", "lm_head"]},
        {"modules_to_save": ["wte"], "ensure_weight_tying": True},
        {"trainable_token_indices": [33, 34]},
    ],
)
def test_an_adapter_with_added_tokens_comes_back(tmp_path, options):
    def grown(seed):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)  # the new rows are random, so they must come from the adapter
        model.resize_token_embeddings(36, mean_resizing=False)
        return model

    base().save_pretrained(tmp_path / "base")
    model, ids = wake(gate_lora(get_peft_model(grown(0), config(**options)))).eval(), torch.arange(28, 36)[None]
    for weight in model.parameters():
        weight.data += 0.1 * weight.requires_grad * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "gated")
    assert_same(load_gated_lora(grown(1), tmp_path / "gated")(ids).logits, model(ids).logits)
    save_plain_lora(model, tmp_path / "plain")
    with warnings.catch_warnings(action="ignore"):  # peft warns of the spare copies in its own adapters too
        loaded = PeftModel.from_pretrained(grown(1), tmp_path / "plain")
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)


@pytest.mark.filterwarnings("ignore:You are trying to modify a model", "ignore:Already found a `peft_config`")
def test_running_a_cell_twice_starts_the_adapter_anew(tmp_path):
    shared = base()
    first = wake(gate_lora(get_peft_model(shared, config()), "peak"))
    expected = logits(first)
    first.save_pretrained(tmp_path)
    second = get_peft_model(shared, config(init_lora_weights=True, r=2))
    assert not find_gates(second)
    assert_same(logits(gate_lora(second)), logits(base()))
    second.train()(IDS, attention_mask=MASK)
    assert list(counts(second).values()) == [15] * 4
    for _ in range(2):
        assert_same(logits(load_gated_lora(shared, tmp_path)), expected)
    with pytest.raises(ValueError, match=r"already gated in .*c_fc: to start again"):  # peft leaves the old c_fc there
        gate_lora(get_peft_model(shared, config(target_modules=["c_attn"])))


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        (lora.layer.LoraVariant, "forward", "module active_adapter x result"),
        (lora.layer.LoraVariant, "merge_safe", "module active_adapter orig_weight"),
        (lora.layer.LoraVariant, "merge_unsafe", "module active_adapter orig_weight"),
        (lora.layer.LoraVariant, "unmerge", "module active_adapter orig_weight"),
        (lora.layer.LoraVariant, "supports_lora_conversion", "self"),
        (lora.Linear, "adapter_layer_names", None),
        (lora.Linear, "other_param_names", None),
        (lora.Linear, "update_layer", "self adapter_name"),
        (lora.Linear, "get_delta_weight", "self adapter"),
        (LoraModel, "merge_adapter", "self adapter_names"),
        (LoraModel, "merge_and_unload", "self progressbar safe_merge adapter_names"),
        (LoraModel, "unload", "self"),
        (LoraModel, "inject_adapter", "self model adapter_name"),
        (LoraModel, "add_weighted_adapter", "self adapters"),
        (LoraConfig, "to_dict", "self"),
    ],
)
def test_peft_still_has_what_we_override(owner, name, parameters):
    message = f"peft has changed {owner.__name__}.{name}, which geolip.adapters overrides"
    assert hasattr(owner, name), message
    if parameters:
        assert " ".join([*inspect.signature(getattr(owner, name)).parameters, ""]).startswith(parameters + " "), message


def test_disable_unload_and_deepcopy():
    model = gated()
    expected, twin = logits(model), copy.deepcopy(model)
    with model.disable_adapter():
        assert_same(logits(model), logits(base()))
    assert_same(logits(twin), expected)
    twin.train()(IDS, attention_mask=MASK)
    assert (set(counts(twin).values()), set(counts(model).values())) == ({15}, {0})
    assert_same(logits(twin.unload()), logits(base()))
    assert_same(logits(model), expected)
    model.train()(IDS, attention_mask=MASK)
    assert set(counts(model).values()) == {15}
    assert all(gate.theta.requires_grad for gate in find_gates(model).values())


def test_several_adapters(tmp_path):
    shared = config()
    model = wake(gate_lora(get_peft_model(base(), shared), "peak"))
    first = logits(model)
    model.add_adapter("ungated", shared)
    model.set_adapter("ungated")
    second = logits(model)
    assert not any(gate.theta.requires_grad for gate in find_gates(model).values())
    mixed = logits(model, adapter_names=["default", "ungated", "__base__"])
    torch.testing.assert_close(mixed, torch.stack([first[0], second[1], logits(base())[2]]))
    with pytest.raises(ValueError, match="gates would be lost"):
        model.add_weighted_adapter(["default", "ungated"], [1, 1], "sum")
    with pytest.raises(ValueError, match="belongs to a gated adapter"):
        model.add_adapter("copy", model.peft_config["default"])

    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(base(), tmp_path / "ungated", "ungated")
    assert_same(logits(load_gated_lora(loaded, tmp_path)), second)
    loaded.set_adapter("default")
    assert_same(logits(loaded), first)

    model.delete_adapter("default")
    assert not find_gates(model)
    model.add_adapter("default", shared)
    model.set_adapter("default")
    assert logits(model).isfinite().all()


def test_gates_stay_in_float32():
    model = gated().bfloat16()
    model.add_adapter("other", config())
    model.train()(IDS, attention_mask=MASK).logits.sum().backward()
    for gate in find_gates(model).values():
        assert gate.theta.dtype == gate.ema_s.dtype == gate.pending.dtype == torch.float32
        assert gate.theta.grad.isfinite() and gate.theta.grad != 0


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "Dora"),
        ({"target_modules": ["c_attn", "wpe"]}, "Embedding"),
        ({"lora_bias": True, "init_lora_weights": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "ALora"),
    ],
)
def test_unsupported_lora_is_refused_untouched(options, message):
    model = plain(**options)
    with pytest.raises(ValueError, match=message):
        gate_lora(model)
    assert not find_gates(model) and type(model.peft_config["default"]) is LoraConfig


def test_bad_input():
    conv = get_peft_model(nn.Sequential(nn.Conv2d(2, 2, 1)), LoraConfig(target_modules=["0"]))
    ia3 = get_peft_model(nn.Sequential(nn.Linear(2, 2)), IA3Config(target_modules=["0"], feedforward_modules=[]))
    merged = plain()
    merged.merge_adapter()
    for call, message in [
        (lambda: gate_lora(conv), "Conv2d"),
        (lambda: gate_lora(ia3), "must be a LoRA model"),
        (lambda: gate_lora(base()), "must be a LoRA model"),
        (lambda: gate_lora(merged), "is merged"),
        (lambda: gate_lora(gated()), "already gated"),
        (lambda: gate_lora(plain(), adapter="absent"), "'default'"),
        (lambda: gate_lora(plain(), "loudness"), "'peak'"),
        (lambda: gate_lora(plain(), torch.abs), "cannot be saved"),
        (lambda: gate_lora(plain(), beta=-1), "beta"),
        (lambda: GateCallback(mode="Exp"), "mode"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_callback_steps_once_per_optimiser_step(tmp_path):
    model, callback = gate_lora(plain(), "peak"), GateCallback()
    run = trainer(model, tmp_path, callback, max_steps=-1, num_train_epochs=4, activation_checkpointing=True)
    run.train()
    decay = {p: group["weight_decay"] for group in run.optimizer.param_groups for p in group["params"]}
    thetas = {gate.theta for gate in find_gates(model).values()}
    assert thetas < decay.keys() and all(value == (0 if p in thetas else 0.1) for p, value in decay.items())
    assert all(gate.spread[1] == run.state.global_step == 12 for gate in find_gates(model).values())
    for record in callback.controller.history.values():
        assert record["step"] == list(range(1, 13))
        assert record["floor"][0] == 1 and record["floor"][-1] == pytest.approx(0.05, abs=1e-4)


def test_an_optimiser_that_decays_thresholds_is_refused(tmp_path):
    model = gate_lora(plain(), "peak")
    extra = {"optimizers": (torch.optim.AdamW(model.parameters()), None)}
    with pytest.raises(ValueError, match="param_groups"):
        trainer(model, tmp_path, GateCallback(), extra=extra).train()


@pytest.mark.parametrize("restore", [False, True])
def test_resume_is_exact(tmp_path, restore):
    whole, callback = gate_lora(plain(), "peak"), GateCallback(wd=10.0)
    trainer(whole, tmp_path, callback, save_strategy="steps", save_steps=2).train()
    resumed = gate_lora(plain(), "peak")
    run = trainer(resumed, tmp_path, GateCallback(wd=10.0), restore_callback_states_from_checkpoint=restore)
    run.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(snapshot(resumed), snapshot(whole))
    assert run.pop_callback(GateCallback).controller.history == callback.controller.history
    assert_same(logits(load_gated_lora(base(), tmp_path / "checkpoint-6")), logits(whole))


def test_resuming_without_the_controllers_state_is_refused(tmp_path):
    trainer(gate_lora(plain(), "peak"), tmp_path, max_steps=1, save_strategy="steps").train()
    with pytest.raises(ValueError, match="without a GateCallback"):
        trainer(gate_lora(plain(), "peak"), tmp_path, GateCallback()).train(resume_from_checkpoint=True)


def test_the_best_model_comes_back_with_its_gates(tmp_path):
    model, seen = gate_lora(plain(), "peak"), []

    def score(_):
        seen.append(snapshot(model))
        return {"score": float(len(seen) == 1)}

    settings = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    trainer(model, tmp_path, GateCallback(), extra={"compute_metrics": score}, **settings).train()
    assert all(not torch.equal(seen[0][key], seen[-1][key]) for key in seen[0] if key.endswith(("theta", "floor")))
    assert_same(snapshot(model), seen[0])


def test_a_callback_with_nothing_to_drive_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no trainable gate"):
        trainer(plain(), tmp_path, GateCallback()).train()


@pytest.mark.parametrize("own_loop", [False, True])
def test_training_one_adapter_leaves_another_alone(tmp_path, own_loop):
    model = gated()
    expected = logits(model)
    model.add_adapter("new", config())
    model.set_adapter("new")
    gate_lora(model, "peak")
    if own_loop:
        GateController(model, 100, torch.optim.AdamW(model.parameters()), ramp_start=10).step()
    else:
        trainer(model, tmp_path, GateCallback(), max_steps=2).train()
    model.set_adapter("default")
    assert_same(logits(model), expected)


def test_a_trained_adapter_does_not_sleep_again(tmp_path):
    gated().save_pretrained(tmp_path)
    model, callback = load_gated_lora(base(), tmp_path, is_trainable=True), GateCallback()
    trainer(model, tmp_path, callback, max_steps=2).train()
    assert all(record["floor"] == pytest.approx([0.1, 0.1]) for record in callback.controller.history.values())


def test_without_the_extra():
    code = "import sys; sys.modules['peft'] = None; import geolip.adapters"
    assert (
        "pip install peft transformers accelerate"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("signal", ["peak", 0.0])
def test_compiles_whole(signal):
    model = gate_lora(plain(layers_to_transform=[0]), signal).train()
    torch.compile(model, fullgraph=True, backend="aot_eager")(
        IDS, attention_mask=MASK, use_cache=False
    ).logits.sum().backward()
    assert set(counts(model).values()) == {15}


@pytest.mark.slow
@pytest.mark.parametrize("signal", ["peak", 0.0])
def test_distilgpt2(tmp_path, signal):
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    texts = ["A gate is held open by a spring.", "Springs pull.", "The floor sinks as training goes on.", "It holds."]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    rows = [{key: value[k] for key, value in batch.items()} for k in range(4)]

    @torch.no_grad()
    def run(model):
        return model.eval()(**batch)

    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config(init_lora_weights=True))
    start, tallied = run(model), []
    assert_same(run(gate_lora(model, signal)).logits, start.logits)

    class Watching(GateCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            tallied.extend(counts(model).values())

    settings = {"max_steps": 4, "learning_rate": 3e-3, "activation_checkpointing": True, "save_strategy": "steps"}
    trainer(model, tmp_path, Watching(), rows=rows, **settings).train()
    assert tallied == [batch["attention_mask"].sum().item()] * 12 * 4
    end = run(model)
    assert end.loss < start.loss - 0.3
    loaded = load_gated_lora(AutoModelForCausalLM.from_pretrained(name), tmp_path / "checkpoint-4")
    assert_same(run(loaded).logits, end.logits)
    if signal == "peak":
        with pytest.raises(ValueError, match="each token"):
            loaded.merge_and_unload()
    else:
        torch.testing.assert_close(run(loaded.merge_and_unload()).logits, end.logits, rtol=1e-5, atol=1e-3)


def train_one_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, callback = gate_lora(plain(), "peak"), GateCallback()
    run = trainer(model, folder, callback, activation_checkpointing=True, ddp_find_unused_parameters=False)
    run.train()
    assert isinstance(run.model_wrapped, nn.parallel.DistributedDataParallel)
    Path(folder, f"{rank}.json").write_text(json.dumps(callback.controller.history))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_keep_the_same_gates(tmp_path):
    torch.multiprocessing.spawn(train_one_rank, (str(tmp_path),), nprocs=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second and all(len(set(record["theta"])) > 1 for record in first.values())
