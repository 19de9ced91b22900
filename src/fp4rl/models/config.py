"""A model's shape, read from a Hugging Face config.json. What the decoder cannot do is refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp4rl.backends import Heads
from fp4rl.errors import UsageError, require, require_choice


class Family(NamedTuple):
    """What a model_type means beyond its config.json."""

    biases: tuple[str | bool, str | bool, str | bool] = ("attention_bias", "attention_bias", False)
    """Of q/k/v, the attention's output and the MLP: the key that switches each on, or the fixed answer."""
    default_positions: int = 2048
    default_head_dim: int | None = None
    head_norms: bool = False
    multipliers: bool = False
    """Whether the file scales the embedding, the residuals, the attention and the logits."""
    expert_width_key: str | None = None
    fixed_routing: bool = False
    """Every layer has experts, and gates are renormalized, whatever the file says."""
    stacked_experts: Mapping[str, str] | None = None
    """The checkpoint's names for the router and the experts' matrices, if all experts lie in one tensor."""
    export_caveat: str = ""


FAMILIES = {
    "llama": Family(biases=("attention_bias", "attention_bias", "mlp_bias")),
    "qwen2": Family(biases=(True, False, False), default_positions=32768),
    "qwen3": Family(default_positions=32768, default_head_dim=128, head_norms=True),
    "qwen3_moe": Family(
        default_positions=32768,
        head_norms=True,
        expert_width_key="moe_intermediate_size",
        export_caveat="transformers 5.27 ignores the outer scales of NVFP4 experts. For it, use --format bf16.",
    ),
    "granitemoe": Family(
        multipliers=True,
        expert_width_key="intermediate_size",
        fixed_routing=True,
        stacked_experts={
            "gate": "block_sparse_moe.router.layer",
            "gate_up_proj": "block_sparse_moe.input_linear",
            "down_proj": "block_sparse_moe.output_linear",
        },
        export_caveat="Granite's experts are written stacked, which no other reader is known to load in NVFP4.",
    ),
}
MODEL_TYPES = tuple(FAMILIES)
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

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def older_spellings(self) -> dict[str, Any]:
        """transformers 4 reads only these, and silently takes its defaults without them."""
        scaling = {key: value for key, value in self.rope.items() if key != "rope_theta"}
        stated = self.source.get("rope_scaling") or self.source.get("rope_parameters") or {}
        spellings: dict[str, Any] = {"rope_theta": self.rope["rope_theta"]}
        if scaling["rope_type"] != "default":
            spellings["rope_scaling"] = scaling | {key: stated[key] for key in _LLAMA3_ROPE_KEYS}
        if self.experts and self.model_type == "qwen3_moe":
            spellings["num_experts"] = self.experts.count
        return spellings

    @classmethod
    def from_dict(cls, source: Mapping[str, Any]) -> "ModelConfig":
        kind = source.get("model_type")
        if kind not in MODEL_TYPES:
            raise UsageError(
                f"the model's model_type is {kind!r} ({source.get('architectures', 'no architectures listed')}), "
                f"but the supported ones are: {', '.join(MODEL_TYPES)}."
            )
        _refuse_unsupported(source)
        family, layers = FAMILIES[kind], _size(source, "num_hidden_layers")
        biases = [bool(source.get(key)) if isinstance(key, str) else key for key in family.biases]
        multipliers = source if family.multipliers else {}
        return cls(
            model_type=kind,
            vocabulary=_size(source, "vocab_size"),
            width=_size(source, "hidden_size"),
            mlp_width=_size(source, "intermediate_size"),
            layers=layers,
            heads=_heads(source, family),
            max_positions=_size(source, "max_position_embeddings", family.default_positions),
            norm_eps=_positive(source, "rms_norm_eps", 1e-6),
            rope=_rope(source),
            tied=bool(source.get("tie_word_embeddings")),
            head_norms=family.head_norms,
            qkv_bias=biases[0],
            output_bias=biases[1],
            mlp_bias=biases[2],
            experts=_experts(source, layers, family),
            embedding_multiplier=_positive(multipliers, "embedding_multiplier", 1.0),
            residual_multiplier=_positive(multipliers, "residual_multiplier", 1.0),
            logits_divisor=_positive(multipliers, "logits_scaling", 1.0),
            source=dict(source),
        )


def _setting(source: Mapping[str, Any], key: str, default: Any) -> Any:
    return default if source.get(key) is None else source[key]


def _size(source: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value: int = _setting(source, key, default)
    most = _MOST_LAYERS if key == "num_hidden_layers" else _MOST_SIZE
    is_size = type(value) is int and 0 < value <= most
    require(is_size, f"the model's {key}", value, f"be a positive integer up to {most}")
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


def _heads(source: Mapping[str, Any], family: Family) -> Heads:
    query = _size(source, "num_attention_heads")
    kv = _size(source, "num_key_value_heads", query)
    dim = _size(source, "head_dim", family.default_head_dim or source["hidden_size"] // query)
    require(query % kv == 0, "the model's num_key_value_heads", kv, f"divide its {query} attention heads")
    require(dim % 2 == 0, "the model's head_dim", dim, "be even")
    scale = _positive(source, "attention_multiplier", 1.0) if family.multipliers else dim**-0.5
    return Heads(query, kv, dim, scale)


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


def _experts(source: Mapping[str, Any], layers: int, family: Family) -> Experts | None:
    if family.expert_width_key is None:
        return None
    count = _size(source, "num_experts" if "num_experts" in source else "num_local_experts")
    top_k = _size(source, "num_experts_per_tok")
    require(top_k <= count, "the model's num_experts_per_tok", top_k, f"be at most its {count} experts")
    width = _size(source, family.expert_width_key)
    if family.fixed_routing:
        return Experts(count, top_k, width, True, frozenset(range(layers)))
    period, dense = _size(source, "decoder_sparse_step", 1), source.get("mlp_only_layers") or []
    require(isinstance(dense, list), "the model's mlp_only_layers", dense, "be a list")
    sparse = frozenset(layer for layer in range(period - 1, layers, period) if layer not in dense)
    return Experts(count, top_k, width, bool(source.get("norm_topk_prob")), sparse)
