"""How a config.json becomes layer specifications, unless a family says otherwise."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from fp4rl.errors import require, require_choice
from fp4rl.models.architecture.config_values import positive, size
from fp4rl.models.architecture.rope_settings import ORIGINAL, older_rope_spellings, read_rotary
from fp4rl.models.architecture.specs import (
    AttentionSpec,
    DenseMLPSpec,
    ExpertMLPSpec,
    LayerSpec,
    MixerSpec,
    MLPSpec,
    NormSpec,
    RotarySpec,
)

# The entries of layer_types.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"

_MOST_LAYERS = 1 << 10
_LONGROPE = (
    "longrope changes every token's angles once a sequence is longer, and a token may depend on its prefix alone. "
    "To use the long angles throughout, copy long_factor over short_factor in config.json"
)


class Positions(NamedTuple):
    usable: int
    bound: str = ""
    """Why they are fewer than the file states, if they are."""


class Architecture:
    """Reads a config.json as Llama's. Every other architecture overrides what it does differently."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """What transformers takes for a key that the file lacks, where that is not Llama's value."""
    default_positions = 2048
    layer_types: tuple[str, ...] = (FULL,)
    """Those that it can have."""
    has_zero_centered_norms = False

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self.source = {**self.defaults, **stated}
        self.check_features()
        self.depth = size(self.source, "num_hidden_layers", most=_MOST_LAYERS)
        self.width = size(self.source, "hidden_size")
        self.norm_eps = positive(self.source, "rms_norm_eps", 1e-6)
        self.stated_positions = size(self.source, "max_position_embeddings", self.default_positions)
        self.query_heads = size(self.source, "num_attention_heads")
        self.head_dim = size(self.source, "head_dim", self.default_head_dim())
        require(self.head_dim % 2 == 0, "the model's head_dim", self.head_dim, "be even")
        self.rotary = self.read_rotary()

    def check_features(self) -> None:
        """Refuses what the file switches on and the decoder lacks."""
        require_choice("the model's hidden_act", self.source.get("hidden_act", "silu"), ("silu", "swish"))

    @property
    def intermediate_size(self) -> int:
        return size(self.source, "intermediate_size")

    def default_head_dim(self) -> int:
        return self.width // self.query_heads

    def read_rotary(self) -> RotarySpec:
        return read_rotary(self.source, self.head_dim, self.stated_positions)

    def multiplier(self, key: str) -> float:
        """What the file's `key` scales the embedding, the residuals or the logits by."""
        return 1.0

    def default_layer_type(self, index: int) -> str:
        """For a file without layer_types."""
        return FULL

    @functools.cached_property
    def _stated_layer_types(self) -> list[str]:
        kinds = self.source.get("layer_types") or []
        require(isinstance(kinds, list), "the model's layer_types", kinds, "be a list")
        for kind in kinds:
            require_choice("an entry of the model's layer_types", kind, self.layer_types)
        rule = f"be at least its {self.depth} layers"
        require(not 0 < len(kinds) < self.depth, "the length of the model's layer_types", len(kinds), rule)
        return list(kinds)

    def layer_type(self, index: int) -> str:
        return self._stated_layer_types[index] if self._stated_layer_types else self.default_layer_type(index)

    def window(self, index: int) -> int | None:
        """None also for a window that no sequence can outgrow."""
        if self.layer_type(index) != SLIDING or self.source.get("sliding_window") is None:
            return None
        window = size(self.source, "sliding_window")
        return window if window < self.positions().usable else None

    def norm(self, name: str) -> NormSpec:
        return NormSpec(name, self.width, self.norm_eps, self.has_zero_centered_norms)

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(
            mixer_norm=self.norm("input_layernorm"),
            mixer=self.mixer(index),
            mlp_norm=self.norm("post_attention_layernorm"),
            mlp=self.mlp(index),
            residual_multiplier=self.multiplier("residual_multiplier"),
        )

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(index)

    def attention(self, index: int) -> AttentionSpec:
        kv_heads = size(self.source, "num_key_value_heads", self.query_heads)
        rule = f"divide its {self.query_heads} attention heads"
        require(self.query_heads % kv_heads == 0, "the model's num_key_value_heads", kv_heads, rule)
        bias = bool(self.source.get("attention_bias"))
        return AttentionSpec(
            width=self.width,
            query_heads=self.query_heads,
            kv_heads=kv_heads,
            head_dim=self.head_dim,
            softmax_scale=self.head_dim**-0.5,
            rotary=self.rotary,
            window=self.window(index),
            has_zero_centered_norms=self.has_zero_centered_norms,
            qkv_bias=bias,
            output_bias=bias,
        )

    def mlp(self, index: int) -> MLPSpec:
        bias = bool(self.source.get("mlp_bias"))
        return DenseMLPSpec(width=self.width, hidden=self.intermediate_size, bias=bias)

    def expert_mlp(self, hidden: int, renormalize: bool) -> ExpertMLPSpec:
        count = size(self.source, "num_experts" if "num_experts" in self.source else "num_local_experts")
        top_k = size(self.source, "num_experts_per_tok")
        require(top_k <= count, "the model's num_experts_per_tok", top_k, f"be at most its {count} experts")
        return ExpertMLPSpec(
            width=self.width, hidden=hidden, count=count, top_k=top_k, renormalize=renormalize
        )

    def positions(self) -> Positions:
        """A position's angles are fixed. A model that changes them in long sequences is bounded to short ones."""
        rope = self.rotary.settings
        stated = self.stated_positions
        if rope["rope_type"] == "yarn":
            # Those who add YaRN to a file seldom raise its max_position_embeddings.
            stated = max(stated, int(rope["factor"] * rope[ORIGINAL]))
        changes_angles = rope["rope_type"] == "longrope" and rope["short_factor"] != rope["long_factor"]
        if not changes_angles or rope[ORIGINAL] >= stated:
            return Positions(stated)
        usable = rope[ORIGINAL]
        return Positions(usable, f"Only {usable} of the model's {stated} positions are used: {_LONGROPE}.")

    def older_spellings(self) -> dict[str, Any]:
        """transformers 4 reads only these, and silently takes its defaults without them."""
        return older_rope_spellings(self.rotary.settings, self.source)
