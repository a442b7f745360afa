"""No gate, a ReZero scalar, a free sigmoid gate and TetherGate, on a LoRA fine-tune of distilgpt2.

    python benchmarks/gates_lora.py

The text is the Python language reference, which every Python carries as `pydoc_data.topics`. The model is downloaded
from Hugging Face. It needs the `adapters` extra, takes about five minutes on one core with fast bfloat16, and writes
benchmarks/results/gates_lora.json.
"""

import argparse
import copy
from functools import partial
from pydoc_data.topics import topics

import torch
from gates import METHODS, Scalar, gate_stepper, tune_and_test, write
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from geolip.adapters import gate_lora
from geolip.controller import find_gates

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, EVERY = 80, 8, 4
LENGTH, SCORED, TOP = 20, 10, 2  # tokens in a window, how many of its last are scored, and blocks that are adapted
WINDOWS = {"train": STEPS * BATCH, "validation": 96, "test": 256}
RATES = (1e-3, 3e-3, 1e-2, 3e-2)


def read_text() -> dict[str, str]:
    "Topics quote one another, so repeated paragraphs are dropped. The rest are dealt out in runs of twenty."
    paragraphs = list(
        dict.fromkeys(" ".join(p.split()) for _, text in sorted(topics.items()) for p in text.split("\n\n"))
    )
    deal = ("train", "train", "validation", "train", "test")
    return {split: "\n".join(p for i, p in enumerate(paragraphs) if deal[i // 20 % 5] == split) for split in WINDOWS}


@torch.no_grad()
def prepare() -> tuple[nn.Module, dict[str, tuple[Tensor, Tensor]]]:
    "The model's top blocks, and for each window their input and its targets. The frozen blocks below run only once."
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    )
    body, data = model.transformer, {}
    blocks, norm = body.h, body.ln_f
    body.h, body.ln_f = blocks[:-TOP], nn.Identity()
    torch.manual_seed(1000)
    for split, text in read_text().items():
        windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, LENGTH + 1, LENGTH + 1)
        windows = windows[torch.randperm(len(windows))[: WINDOWS[split]]]
        assert len(windows) == WINDOWS[split]
        data[split] = torch.cat([body(ids[:, :-1])[0] for ids in windows.split(32)]), windows[:, -SCORED:]
    body.h, body.ln_f = blocks[-TOP:], norm
    body.wpe.weight.zero_()  # the stored states already hold their positions
    model.lm_head.weight -= model.lm_head.weight.mean(0)  # the same softmax, from logits small enough for bfloat16
    model.lm_head.register_forward_pre_hook(lambda _, x: x[0].contiguous())  # a sliced input is far slower
    return model.requires_grad_(False), data


def loss_on(model: nn.Module, states: Tensor, targets: Tensor) -> Tensor:
    logits = model(inputs_embeds=states, logits_to_keep=SCORED).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


@torch.no_grad()
def evaluate(model: nn.Module, states: Tensor, targets: Tensor) -> float:
    batches = zip(states.split(BATCH), targets.split(BATCH), strict=True)
    return torch.stack([loss_on(model.eval(), *batch) for batch in batches]).mean().item()


def train(base: nn.Module, data: dict[str, tuple[Tensor, Tensor]], method: str, lr: float, seed: int) -> dict:
    "One pass over the training windows, so that each step's loss is on text that the adapter has not seen."
    torch.manual_seed(seed)
    order = torch.randperm(STEPS * BATCH).view(STEPS, BATCH)
    # A zero scalar on a zero B would have no gradient at all, so ReZero starts from a random B.
    config = LoraConfig(
        r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True, init_lora_weights=method != "ReZero"
    )
    model = get_peft_model(copy.deepcopy(base, {id(p): p for p in base.parameters()}), config).train()
    if method == "ReZero":
        for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
            layer.rezero = Scalar(0.0, learned=True)
            layer.lora_A["default"].register_forward_hook(lambda _, x, out, gate=layer.rezero: out * gate(x))
    elif method != "no gate":
        gate_lora(model, signal=0.0 if method.endswith("constant") else "peak")
    openings, losses = [], []
    for gate in [*find_gates(model).values(), *(m for m in model.modules() if isinstance(m, Scalar))]:
        gate.register_forward_hook(lambda _, signal, g: openings.append(g.detach().abs().mean()))

    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trainable, lr, fused=True)
    step_gates = gate_stepper(method, model, STEPS, optimizer)
    for step, rows in enumerate(order):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 5, 1 - step / STEPS)
        optimizer.zero_grad()
        loss = loss_on(model, *(column[rows] for column in data["train"]))
        loss.backward()
        nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        step_gates()
        losses.append(loss.item())
    curves = {"loss": torch.tensor(losses), "opening": torch.stack(openings) if openings else torch.ones(STEPS)}
    result = {name: curve.view(STEPS // EVERY, -1).mean(1).tolist() for name, curve in curves.items()}
    result |= {split: {"final": evaluate(model, *data[split])} for split in ("validation", "test")}
    print(method, lr, seed, result["validation"], flush=True)
    return result


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    torch.set_num_threads(1)
    base, data = prepare()
    results = {"rates": RATES, "step": list(range(EVERY, STEPS + 1, EVERY)), "untuned": evaluate(base, *data["test"])}
    results["scale"] = {"windows": WINDOWS, "length": LENGTH, "scored": SCORED, "batch": BATCH, "blocks": TOP}
    runs = {method: tune_and_test(partial(train, base, data, method), RATES, 1, seeds=3) for method in METHODS}
    write("gates_lora", results | {"tasks": {"lora": runs}}, ("torch", "transformers", "peft"))


if __name__ == "__main__":
    main()
