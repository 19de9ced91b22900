"""A model's shape, read from a Hugging Face config.json. What the decoder cannot do is refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fp4rl.backends import Heads
from fp4rl.backends.records import HOPPER_HEAD_SIZES
from fp4rl.errors import UsageError, require, require_choice
from fp4rl.models.architecture.config_values import positive, size
from fp4rl.models.architecture.families import FAMILIES, Family
from fp4rl.models.architecture.positions import usable_positions
from fp4rl.models.architecture.rope_settings import older_rope_spellings, read_rope, rotated_channels

MODEL_TYPES = tuple(FAMILIES)
_MOST_LAYERS = 1 << 10
_QUANTIZATION_METHODS = ("compressed-tensors", "modelopt", "modelopt_fp4")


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
    """As attention and the cache hold them, with any padding."""
    max_positions: int
    """Those that can be used, which is not always max_position_embeddings."""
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
    head_padding: int = 0
    unrotated_layers: frozenset[int] = frozenset()
    position_bound: str = ""
    """A sentence on why max_positions is less than the file states, if it is."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def head_dim(self) -> int:
        """As the weights have it."""
        return self.heads.dim - self.head_padding

    @property
    def rotated_channels(self) -> int:
        return rotated_channels(self.rope, self.head_dim)

    def older_spellings(self) -> dict[str, Any]:
        """transformers 4 reads only these, and silently takes its defaults without them."""
        spellings = older_rope_spellings(self.rope, self.source, self.family)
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
        family, own = FAMILIES[kind], dict(source)
        source = {**family.defaults, **own}
        layers, width = size(source, "num_hidden_layers", most=_MOST_LAYERS), size(source, "hidden_size")
        heads, stated = (
            _heads(source, family),
            size(source, "max_position_embeddings", family.default_positions),
        )
        rope, padding = read_rope(source, family, heads.dim, stated), _head_padding(heads.dim, family)
        positions = usable_positions(source, family, rope, stated)
        biases = [bool(source.get(key)) if isinstance(key, str) else key for key in family.biases]
        multipliers = source if family.multipliers else {}
        return cls(
            model_type=kind,
            vocabulary=size(source, "vocab_size"),
            width=width,
            mlp_width=size(source, "intermediate_size"),
            layers=layers,
            heads=heads._replace(dim=heads.dim + padding),
            max_positions=positions.usable,
            norm_eps=positive(source, "rms_norm_eps", 1e-6),
            rope=rope,
            tied=bool(source.get("tie_word_embeddings")),
            head_norms=family.head_norms,
            qkv_bias=biases[0],
            output_bias=biases[1],
            mlp_bias=biases[2],
            experts=_experts(source, layers, family),
            embedding_multiplier=positive(multipliers, "embedding_multiplier", 1.0),
            residual_multiplier=positive(multipliers, "residual_multiplier", 1.0),
            logits_divisor=positive(multipliers, "logits_scaling", 1.0),
            source=own,
            head_padding=padding,
            unrotated_layers=_unrotated_layers(source, layers) if family.unrotated_layers else frozenset(),
            position_bound=positions.bound,
        )


def _refuse_unsupported(source: Mapping[str, Any]) -> None:
    require_choice("the model's hidden_act", source.get("hidden_act", "silu"), ("silu", "swish"))
    if stated := source.get("quantization_config"):
        method = stated.get("quant_method") if isinstance(stated, Mapping) else stated
        require_choice("the quant_method of the model's quantization_config", method, _QUANTIZATION_METHODS)


def _heads(source: Mapping[str, Any], family: Family) -> Heads:
    query = size(source, "num_attention_heads")
    kv = size(source, "num_key_value_heads", query)
    dim = size(source, "head_dim", family.default_head_dim or source["hidden_size"] // query)
    require(query % kv == 0, "the model's num_key_value_heads", kv, f"divide its {query} attention heads")
    require(dim % 2 == 0, "the model's head_dim", dim, "be even")
    scale = positive(source, "attention_multiplier", 1.0) if family.multipliers else dim**-0.5
    return Heads(query, kv, dim, scale)


def _head_padding(dim: int, family: Family) -> int:
    fitting = (kernel - dim for kernel in HOPPER_HEAD_SIZES if kernel >= dim)
    return min(fitting, default=0) if family.respaced_heads else 0


def _unrotated_layers(source: Mapping[str, Any], layers: int) -> frozenset[int]:
    """Despite its name, no_rope_layers has a 1 for each layer that does rotate."""
    if (rotates := source.get("no_rope_layers")) is None:
        period = size(source, "no_rope_layer_interval", 4)
        return frozenset(range(period - 1, layers, period))
    is_list = isinstance(rotates, list) and len(rotates) >= layers and all(flag in (0, 1) for flag in rotates)
    require(is_list, "the model's no_rope_layers", rotates, f"list a 0 or 1 for each of its {layers} layers")
    return frozenset(layer for layer in range(layers) if not rotates[layer])


def _experts(source: Mapping[str, Any], layers: int, family: Family) -> Experts | None:
    if family.expert_width_key is None:
        return None
    count = size(source, "num_experts" if "num_experts" in source else "num_local_experts")
    top_k = size(source, "num_experts_per_tok")
    require(top_k <= count, "the model's num_experts_per_tok", top_k, f"be at most its {count} experts")
    width = size(source, family.expert_width_key)
    if family.fixed_routing:
        return Experts(count, top_k, width, True, frozenset(range(layers)))
    period, dense = size(source, "decoder_sparse_step", 1), source.get("mlp_only_layers") or []
    require(isinstance(dense, list), "the model's mlp_only_layers", dense, "be a list")
    sparse = frozenset(layer for layer in range(period - 1, layers, period) if layer not in dense)
    return Experts(count, top_k, width, bool(source.get("norm_topk_prob")), sparse)
