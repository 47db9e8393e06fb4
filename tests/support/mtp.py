"""Checkpoints with a multi-token prediction head, and transformers' version of that head."""

import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_config
from tests.support.families import SHAPE, save_family
from tests.support.oracle import model_of

HIDDEN = SHAPE["hidden_size"]
# The head as a model of one layer, the config's key, and the names that publishers give its parts.
_DEEPSEEK = (
    {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "num_nextn_predict_layers",
    ["model.layers.3." + one for one in ("", "enorm", "hnorm", "eh_proj", "shared_head.norm")],
)
HEADS = {
    "deepseek_v32": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "qwen3_5_moe_text": (
        {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
        "mtp_num_hidden_layers",
        [
            "mtp." + one
            for one in ("layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        ],
    ),
    "nemotron_h": (
        {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
        "num_nextn_predict_layers",
        [
            "mtp.layers." + one
            for one in ("{}.", "0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")
        ],
    ),
}


def save_with_head(folder, family, **settings):
    """Gives the folder, and transformers' logits of the head after some tokens and its drafts."""
    changes, key, (layer, *names) = HEADS[family]
    edit_config(model := save_family(folder / "model", family, **settings), **{key: 1})
    head = save_family(folder / "head", family, seed=2, **settings | changes)
    weights, offset = load_file(model / "model.safetensors"), family.startswith("qwen")
    own = [0.2 * torch.randn(shape).half() for shape in (HIDDEN, HIDDEN, (HIDDEN, 2 * HIDDEN))]
    own[0], own[1] = (one + (not offset) for one in own[:2])
    for name, tensor in load_file(head / "model.safetensors").items():
        if match := re.search(r"layers\.(\d)\.(.*)", name):
            weights[layer.format(match[1]) + match[2]] = tensor
        elif "norm" in name:
            own.append(tensor)
        elif layer.startswith("model"):  # DeepSeek stores these two a second time
            copy = "shared_head.head" if "lm_head" in name else "embed_tokens"
            weights[f"{layer}{copy}.weight"] = tensor
    whole = model_of(model)
    weights |= {f"{name}.weight": tensor for name, tensor in zip(names, own, strict=True)}
    save_file(weights, model / "with_head", {"format": "pt"})
    (model / "with_head").replace(model / "model.safetensors")

    @torch.inference_mode()
    def logits(tokens, drafts):
        states = whole.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(drafts) + 1):
            embedded = whole.get_input_embeddings()(torch.tensor([tokens[1:] + drafts[:count]]))
            parts = [
                F.rms_norm(x, [HIDDEN], weight.float() + offset, 1e-6)
                for x, weight in zip((embedded, states), own, strict=False)
            ]
            inputs = torch.cat(parts, -1) @ own[2].float().T
            last = model_of(head).model(inputs_embeds=inputs, use_cache=False)[0][:, -1:]
            states = torch.cat([states, last], 1)
        return whole.lm_head(last[0, 0])

    return model, logits
