"""A decoder in llama.cpp's terms: its architecture, its settings, and where each tensor's rows come from."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.models import Decoder, ModelConfig
from fp4rl.models.architecture.rope_settings import ORIGINAL, SHARE
from fp4rl.models.network.rotary import rotary_tables

SUPERBLOCK = 64
"""The weights that share one record of four block scales."""
ARCHITECTURES = {
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    # llama.cpp's own qwen2, phi3, granite and granitemoe leave out some outer scales. These models are Llamas too.
    **dict.fromkeys(("llama", "mistral", "qwen2", "phi3", "granite", "granitemoe"), "llama"),
}
_NAMES = {
    "embed_tokens": ["token_embd"],
    "norm": ["output_norm"],
    "lm_head": ["output"],
    "input_layernorm": ["attn_norm"],
    "qkv_proj": ["attn_q", "attn_k", "attn_v"],
    "q_norm": ["attn_q_norm"],
    "k_norm": ["attn_k_norm"],
    "o_proj": ["attn_output"],
    "post_attention_layernorm": ["ffn_norm"],
    "gate": ["ffn_gate_inp"],
    "gate_up_proj": ["ffn_gate", "ffn_up"],
    "down_proj": ["ffn_down"],
}
_PLAIN_ROPE = {"rope_type", "rope_theta", "factor", ORIGINAL, "low_freq_factor", "high_freq_factor"}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1}


class Part(NamedTuple):
    module: str
    """As llama.cpp names it."""
    rows: Tensor
    """Which of the parameter's rows it holds, in order."""
    factor: float
    """What its outer scale is multiplied by, or its values if it has none."""


def _obstacles(model: Decoder) -> list[tuple[object, str, str]]:
    """Whether the model has each, its name, and what llama.cpp does about it."""
    config, experts, kind = model.config, model.config.experts, model.config.rope["rope_type"]
    is_llama = ARCHITECTURES.get(config.model_type) == "llama"
    unread = [k for k, v in config.rope.items() if k not in _PLAIN_ROPE and v != _YARN_DEFAULTS.get(k)]
    found: list[tuple[object, str, str]] = [
        (
            config.model_type not in ARCHITECTURES,
            f"model_type {config.model_type}",
            "drops outer scales for it",
        ),
        (config.mlp_bias, "mlp_bias", "multiplies those biases by the outer scales"),
        (config.output_bias and not is_llama, "attention_bias", "reads no such output bias for Qwen3"),
        (experts and not experts.renormalize, "norm_topk_prob false", "always renormalizes the gates"),
        (
            experts and len(experts.layers) < config.layers,
            "dense layers, by mlp_only_layers or decoder_sparse_step",
            "needs experts in every layer",
        ),
        (SHARE in config.rope, SHARE, "rotates whole heads wherever it applies outer scales"),
        (kind == "longrope" or (kind == "llama3" and not is_llama), f"rope_type {kind}", "is not given it"),
        (unread, f"{' and '.join(unread)} in its rope_parameters", "is given only plain YaRN"),
    ]
    for name, layer in model.projections().items():
        weight, width = layer.recipe.weight, layer.weight.shape[-1]
        is_nvfp4 = weight.format == "nvfp4"
        found += [
            (
                weight.format != "bf16" and (not is_nvfp4 or weight.outer == "row"),
                f"{name} in {weight.describe()}",
                "takes BF16, or NVFP4 with one outer scale a matrix",
            ),
            (
                is_nvfp4 and width % SUPERBLOCK,
                f"{name} with {width} inputs",
                f"needs a multiple of {SUPERBLOCK}",
            ),
        ]
    return found


def check_model(model: Decoder) -> None:
    for is_there, name, reason in _obstacles(model):
        if is_there:
            raise UsageError(
                f"the model has {name}, but llama.cpp {reason}. Choose another format than gguf."
            )


def _factor(config: ModelConfig, name: str) -> float:
    """Granite's multipliers, in a Llama whose residual stream is smaller by the embedding's."""
    if not config.family.multipliers:
        return 1.0
    update = config.residual_multiplier / config.embedding_multiplier
    query, logits = config.heads.softmax_scale * config.head_dim**0.5, 1 / config.logits_divisor
    return {"attn_q": query, "attn_output": update, "ffn_down": update, "output_norm": logits}.get(name, 1.0)


def _interleaved(rows: Tensor, head_dim: int) -> Tensor:
    """We rotate channel i with channel i + dim / 2, and llama.cpp's Llama with channel i + 1."""
    return rows.view(-1, 2, head_dim // 2).transpose(1, 2).flatten()


def parts_of(config: ModelConfig, parameter: str, shape: torch.Size) -> list[Part]:
    *parents, leaf, _ = parameter.split(".")
    rows = torch.arange(shape[-2] if len(shape) > 1 else shape[0])
    spans = list(rows.chunk(len(_NAMES[leaf])))
    if leaf == "qkv_proj":
        heads = (config.heads.query, config.heads.kv, config.heads.kv)
        spans = list(rows.split([count * config.head_dim for count in heads]))
        if ARCHITECTURES[config.model_type] == "llama":
            spans[:2] = (_interleaved(span, config.head_dim) for span in spans[:2])
    block, stacked = f"blk.{parents[1]}." if parents else "", "_exps" * (len(shape) == 3)
    return [
        Part(f"{block}{name}{stacked}", span, _factor(config, name))
        for name, span in zip(_NAMES[leaf], spans, strict=True)
    ]


def settings(config: ModelConfig) -> dict[str, int | float | str]:
    """Each key follows the architecture's name."""
    rope, experts = config.rope, config.experts
    stated: dict[str, int | float | str] = {
        "context_length": config.max_positions,
        "vocab_size": config.vocabulary,
        "embedding_length": config.width,
        "feed_forward_length": config.mlp_width,
        "block_count": config.layers,
        "attention.head_count": config.heads.query,
        "attention.head_count_kv": config.heads.kv,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.norm_eps / config.embedding_multiplier**2,
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        stated |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        stated["rope.scaling.original_context_length"] = rope[ORIGINAL]
    if experts:
        stated |= {"expert_count": experts.count, "expert_used_count": experts.top_k}
        stated["expert_feed_forward_length"] = experts.width
    return stated


def rope_divisors(config: ModelConfig) -> Tensor | None:
    """By how much Llama 3 slows each pair of channels."""
    if config.rope["rope_type"] != "llama3":
        return None
    pairs = torch.arange(config.head_dim // 2)
    cos, sin = (table[1, pairs] for table in rotary_tables(config, torch.device("cpu")))
    return config.rope["rope_theta"] ** (-pairs / len(pairs)) / sin.atan2(cos)
