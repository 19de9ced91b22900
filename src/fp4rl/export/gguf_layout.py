"""A decoder in llama.cpp's terms: its architecture, its settings, and where each tensor's rows come from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.models import Decoder, ModelConfig
from fp4rl.models.architecture.rope_settings import ORIGINAL, SHARE, Rope
from fp4rl.models.architecture.specs import AttentionSpec, DenseMLPSpec, ExpertMLPSpec, LayerSpec
from fp4rl.models.network.rotary import rotary_tables

SUPERBLOCK = 64
"""The weights that share one record of four block scales."""
ARCHITECTURES = {
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    # llama.cpp's own qwen2, phi3, granite and granitemoe leave out some outer scales. These models are Llamas too.
    **dict.fromkeys(("llama", "mistral", "ministral", "qwen2", "phi3", "granite", "granitemoe"), "llama"),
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
_WITH_MULTIPLIERS = ("granite", "granitemoe")
_PLAIN_ROPE = {"rope_type", "rope_theta", "factor", ORIGINAL, "low_freq_factor", "high_freq_factor"}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1}


class Part(NamedTuple):
    module: str
    """As llama.cpp names it."""
    rows: Tensor
    """Which of the parameter's rows it holds, in order."""
    factor: float
    """What its outer scale is multiplied by, or its values if it has none."""


def _attention(config: ModelConfig) -> AttentionSpec:
    mixer = config.layers[0].mixer
    assert isinstance(mixer, AttentionSpec)
    return mixer


def _rope(config: ModelConfig) -> Rope:
    rotary = _attention(config).rotary
    assert rotary is not None
    return rotary.settings


def _without_window(layer: LayerSpec) -> LayerSpec:
    assert isinstance(layer.mixer, AttentionSpec)
    return replace(layer, mixer=replace(layer.mixer, window=None))


def context_length(config: ModelConfig) -> int:
    """llama.cpp's Llama has no sliding window, so the context ends where one would start to matter."""
    windows = (layer.mixer.window for layer in config.layers if isinstance(layer.mixer, AttentionSpec))
    return min(filter(None, windows), default=config.max_positions)


def _obstacles_in_config(config: ModelConfig) -> Iterator[tuple[str, str]]:
    """What the model has, and what llama.cpp does about it. Only the first of them counts."""
    if config.model_type not in ARCHITECTURES:
        yield f"model_type {config.model_type}", "drops outer scales for it"
    is_llama = ARCHITECTURES[config.model_type] == "llama"
    for layer in config.layers:
        if isinstance(layer.mlp, DenseMLPSpec) and layer.mlp.bias:
            yield "mlp_bias", "multiplies those biases by the outer scales"
        assert isinstance(layer.mixer, AttentionSpec)
        if layer.mixer.output_bias and not is_llama:
            yield "attention_bias", "reads no such output bias for Qwen3"
        if isinstance(layer.mlp, ExpertMLPSpec) and not layer.mlp.renormalize:
            yield "norm_topk_prob false", "always renormalizes the gates"
    has_dense_layers = any(isinstance(layer.mlp, DenseMLPSpec) for layer in config.layers)
    if config.model_type == "qwen3_moe" and has_dense_layers:
        yield "dense layers, by mlp_only_layers or decoder_sparse_step", "needs experts in every layer"
    first, *others = map(_without_window, config.layers)
    if any(layer != first for layer in others):
        yield "layers that differ", "is given one shape for all"
    rope = _rope(config)
    kind = rope["rope_type"]
    if SHARE in rope:
        yield SHARE, "rotates whole heads wherever it applies outer scales"
    if kind == "longrope" or (kind == "llama3" and not is_llama):
        yield f"rope_type {kind}", "is not given it"
    unread = [key for key in rope if key not in _PLAIN_ROPE and rope[key] != _YARN_DEFAULTS.get(key)]
    if unread:
        yield f"{' and '.join(unread)} in its rope_parameters", "is given only plain YaRN"


def _obstacles(model: Decoder) -> Iterator[tuple[str, str]]:
    yield from _obstacles_in_config(model.config)
    for name, layer in model.projections().items():
        weight = layer.recipe.weight
        width = layer.weight.shape[-1]
        is_nvfp4 = weight.format == "nvfp4"
        if weight.format != "bf16" and (not is_nvfp4 or weight.outer == "row"):
            yield f"{name} in {weight.describe()}", "takes BF16, or NVFP4 with one outer scale a matrix"
        if is_nvfp4 and width % SUPERBLOCK:
            yield f"{name} with {width} inputs", f"needs a multiple of {SUPERBLOCK}"


def check_model(model: Decoder) -> None:
    """A passing model's layers differ only in their windows, so the rest of this file reads the first."""
    if obstacle := next(_obstacles(model), None):
        name, reason = obstacle
        raise UsageError(f"the model has {name}, but llama.cpp {reason}. Choose another format than gguf.")


def _factor(config: ModelConfig, name: str) -> float:
    """Granite's multipliers, in a Llama whose residual stream is smaller by the embedding's."""
    if config.model_type not in _WITH_MULTIPLIERS:
        return 1.0
    layer = config.layers[0]
    update = layer.residual_multiplier / config.embedding_multiplier
    query = _attention(config).softmax_scale * _attention(config).head_dim ** 0.5
    logits = 1 / config.logits_divisor
    return {"attn_q": query, "attn_output": update, "ffn_down": update, "output_norm": logits}.get(name, 1.0)


def _interleaved(rows: Tensor, head_dim: int) -> Tensor:
    """We rotate channel i with channel i + dim / 2, and llama.cpp's Llama with channel i + 1."""
    return rows.view(-1, 2, head_dim // 2).transpose(1, 2).flatten()


def parts_of(config: ModelConfig, parameter: str, shape: torch.Size) -> list[Part]:
    *parents, leaf, _ = parameter.split(".")
    rows = torch.arange(shape[-2] if len(shape) > 1 else shape[0])
    spans = list(rows.chunk(len(_NAMES[leaf])))
    if leaf == "qkv_proj":
        attention = _attention(config)
        heads = (attention.query_heads, attention.kv_heads, attention.kv_heads)
        spans = list(rows.split([count * attention.head_dim for count in heads]))
        if ARCHITECTURES[config.model_type] == "llama":
            spans[:2] = [_interleaved(span, attention.head_dim) for span in spans[:2]]
    block = f"blk.{parents[1]}." if parents else ""
    stacked = "_exps" if len(shape) == 3 else ""
    return [
        Part(f"{block}{name}{stacked}", span, _factor(config, name))
        for name, span in zip(_NAMES[leaf], spans, strict=True)
    ]


def settings(config: ModelConfig) -> dict[str, int | float | str]:
    """Each key follows the architecture's name."""
    rope = _rope(config)
    attention = _attention(config)
    mlp = config.layers[0].mlp
    stated: dict[str, int | float | str] = {
        "context_length": context_length(config),
        "vocab_size": config.vocabulary,
        "embedding_length": config.width,
        "feed_forward_length": config.source["intermediate_size"],
        "block_count": len(config.layers),
        "attention.head_count": attention.query_heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": config.final_norm.eps / config.embedding_multiplier**2,
        "rope.dimension_count": attention.head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        stated |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        stated["rope.scaling.original_context_length"] = rope[ORIGINAL]
    if isinstance(mlp, ExpertMLPSpec):
        stated["expert_count"] = mlp.count
        stated["expert_used_count"] = mlp.top_k
        stated["expert_feed_forward_length"] = mlp.hidden
    return stated


def rope_divisors(config: ModelConfig) -> Tensor | None:
    """By how much Llama 3 slows each pair of channels."""
    rope = _rope(config)
    if rope["rope_type"] != "llama3":
        return None
    attention = _attention(config)
    pairs = torch.arange(attention.head_dim // 2)
    tables = rotary_tables(attention, config.max_positions, torch.device("cpu"))
    frequencies = tables.sin[1, pairs].atan2(tables.cos[1, pairs])
    return rope["rope_theta"] ** (-pairs / len(pairs)) / frequencies
