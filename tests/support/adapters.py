"""LoRA adapters that PEFT writes, and the models that it merges them into."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.oracle import PLAIN

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
# For a Llama. Between them, they have each setting that changes the arithmetic.
KINDS = {
    "everything": {"r": 16, "lora_alpha": 8, "target_modules": "all-linear"},
    "patterns": {
        "r": 3,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "rank_pattern": {"v_proj": 20, r"layers\.1\.mlp\.up_proj": 1},
        "alpha_pattern": {"q_proj": 2},
    },
    "one layer": {"r": 8, "target_modules": ["k_proj", "down_proj"], "layers_to_transform": [0]},
}


def save_adapter(
    base,
    folder,
    *,
    seed=0,
    spread=0.1,
    kind=AutoModelForCausalLM,
    saving=None,
    merges=True,
    **settings,
):
    """Its weights are random. The merged model is saved too, in `merged(folder)`."""
    from peft import LoraConfig, get_peft_model  # it takes seconds to import

    torch.manual_seed(seed)
    model = kind.from_pretrained(base, dtype=torch.float32, **PLAIN)
    adapted = get_peft_model(model, LoraConfig(**settings))
    for name, parameter in adapted.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            parameter.data.normal_(0, spread)
    adapted.save_pretrained(folder, **{"save_embedding_layers": False} | (saving or {}))
    if merges:
        shutil.copytree(base, merged(folder), ignore=shutil.ignore_patterns("*.safetensors*"))
        adapted.merge_and_unload().save_pretrained(merged(folder))
    return folder


def merged(folder):
    return folder.with_name(f"{folder.name} merged")


def save_kinds(base, folder):
    return {
        name: save_adapter(base, folder / name, seed=seed, **settings)
        for seed, (name, settings) in enumerate(KINDS.items())
    }


def modules_flag(adapters):
    return ",".join(f"{name}={folder}" for name, folder in adapters.items())


def save_by_hand(base, folder, rank, targets, spread=0.1):
    """For a GPU host, which may lack PEFT. Returns the merged model's folder."""
    torch.manual_seed(rank)
    tensors, factors = load_file(base / "model.safetensors"), {}
    for name in filter(re.compile(rf"{targets}\.weight").search, tensors):
        outputs, inputs = tensors[name].shape
        a, b = spread * torch.randn(rank, inputs), spread * torch.randn(outputs, rank)
        tensors[name] = tensors[name] + b @ a
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    shutil.copytree(base, merged(folder))
    save_file(tensors, merged(folder) / "model.safetensors", {"format": "pt"})
    return merged(folder)
