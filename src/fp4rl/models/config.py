"""A model's shape, read from a Hugging Face config.json. What the decoder cannot do is refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fp4rl.backends import Heads
from fp4rl.errors import UsageError, require, require_choice

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe")
_MOST_LAYERS, _MOST_SIZE = 1 << 10, 1 << 24
_QUANTIZATION_METHODS = ("compressed-tensors", "modelopt", "modelopt_fp4")
_LLAMA3_ROPE_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    renormalize: bool
    layers: frozenset[int]


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: Heads
    max_positions: int
    norm_eps: float
    rope: Mapping[str, Any]
    tied: bool
    head_norms: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    experts: Experts | None
    embedding_multiplier: float
    residual_multiplier: float
    logits_divisor: float
    source: Mapping[str, Any] = field(compare=False, repr=False)
    """The file's own contents, written back on saving."""

    @classmethod
    def from_dict(cls, source: Mapping[str, Any]) -> "ModelConfig":
        kind = source.get("model_type")
        if kind not in MODEL_TYPES:
            raise UsageError(
                f"the model's model_type is {kind!r} ({source.get('architectures', 'no architectures listed')}), "
                f"but the supported ones are: {', '.join(MODEL_TYPES)}."
            )
        _refuse_unsupported(source)
        layers, attention_bias = _size(source, "num_hidden_layers"), bool(source.get("attention_bias"))
        granite = source if kind == "granitemoe" else {}
        return cls(
            model_type=kind,
            vocabulary=_size(source, "vocab_size"),
            width=_size(source, "hidden_size"),
            mlp_width=_size(source, "intermediate_size"),
            layers=layers,
            heads=_heads(source),
            max_positions=_size(source, "max_position_embeddings", 32768 if "qwen" in kind else 2048),
            norm_eps=_positive(source, "rms_norm_eps", 1e-6),
            rope=_rope(source),
            tied=bool(source.get("tie_word_embeddings")),
            head_norms=kind.startswith("qwen3"),
            qkv_bias=attention_bias or kind == "qwen2",
            output_bias=attention_bias and kind != "qwen2",
            mlp_bias=bool(source.get("mlp_bias")) and kind == "llama",
            experts=_experts(source, layers) if "moe" in kind else None,
            embedding_multiplier=_positive(granite, "embedding_multiplier", 1.0),
            residual_multiplier=_positive(granite, "residual_multiplier", 1.0),
            logits_divisor=_positive(granite, "logits_scaling", 1.0),
            source=dict(source),
        )


def _setting(source: Mapping[str, Any], key: str, default: Any) -> Any:
    return default if source.get(key) is None else source[key]


def _size(source: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value: int = _setting(source, key, default)
    most = _MOST_LAYERS if key == "num_hidden_layers" else _MOST_SIZE
    require(
        type(value) is int and 0 < value <= most,
        f"the model's {key}",
        value,
        f"be a positive integer up to {most}",
    )
    return value


def _positive(source: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = _setting(source, key, default)
    require(isinstance(value, int | float) and value > 0, f"the model's {key}", value, "be a positive number")
    return float(value)


def _refuse_unsupported(source: Mapping[str, Any]) -> None:
    require_choice("the model's hidden_act", source.get("hidden_act", "silu"), ("silu", "swish"))
    if stated := source.get("quantization_config"):
        method = stated.get("quant_method") if isinstance(stated, Mapping) else stated
        require_choice("the quant_method of the model's quantization_config", method, _QUANTIZATION_METHODS)
    if source.get("layer_types"):
        kinds = source["layer_types"]
        for layer_type in kinds if isinstance(kinds, list) else [kinds]:
            require_choice("an entry of the model's layer_types", layer_type, ["full_attention"])
    elif source.get("use_sliding_window") and source.get("sliding_window", 1):
        raise UsageError("the model has use_sliding_window = true, but only full attention is supported.")


def _heads(source: Mapping[str, Any]) -> Heads:
    query = _size(source, "num_attention_heads")
    kv = _size(source, "num_key_value_heads", query)
    dim = _size(
        source, "head_dim", 128 if source["model_type"] == "qwen3" else source["hidden_size"] // query
    )
    require(query % kv == 0, "the model's num_key_value_heads", kv, f"divide its {query} attention heads")
    require(dim % 2 == 0, "the model's head_dim", dim, "be even")
    is_granite = source["model_type"] == "granitemoe"
    return Heads(query, kv, dim, _positive(source, "attention_multiplier", 1.0) if is_granite else dim**-0.5)


def _rope(source: Mapping[str, Any]) -> dict[str, Any]:
    stated = source.get("rope_scaling") or source.get("rope_parameters") or {}
    require(isinstance(stated, Mapping), "the model's rope_parameters", stated, "be a mapping")
    kind = stated.get("rope_type", stated.get("type", "default"))
    require_choice("the model's rope_type", kind, ("default", "llama3"))
    share = _setting(stated, "partial_rotary_factor", _setting(source, "partial_rotary_factor", 1))
    require(share == 1, "the model's partial_rotary_factor", share, "be 1")
    theta = _positive(stated, "rope_theta", _positive(source, "rope_theta", 10000.0))
    return {"rope_type": kind, "rope_theta": theta} | {
        key: _positive(stated, key) for key in _LLAMA3_ROPE_KEYS if kind == "llama3"
    }


def _experts(source: Mapping[str, Any], layers: int) -> Experts:
    count = _size(source, "num_experts" if "num_experts" in source else "num_local_experts")
    top_k = _size(source, "num_experts_per_tok")
    require(top_k <= count, "the model's num_experts_per_tok", top_k, f"be at most its {count} experts")
    if source["model_type"] == "granitemoe":
        return Experts(count, top_k, source["intermediate_size"], True, frozenset(range(layers)))
    period, dense = _size(source, "decoder_sparse_step", 1), source.get("mlp_only_layers") or []
    require(isinstance(dense, list), "the model's mlp_only_layers", dense, "be a list")
    sparse = frozenset(layer for layer in range(period - 1, layers, period) if layer not in dense)
    return Experts(
        count, top_k, _size(source, "moe_intermediate_size"), bool(source.get("norm_topk_prob")), sparse
    )
