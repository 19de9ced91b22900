"""The model types that the decoder runs: how each turns its config.json into layer specifications."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from fp4rl.errors import UsageError, require, require_choice
from fp4rl.models.architecture.config_values import positive, size
from fp4rl.models.architecture.rope_settings import ORIGINAL, older_rope_spellings, read_rotary
from fp4rl.models.architecture.specs import (
    AttentionSpec,
    DenseMLPSpec,
    ExpertMLPSpec,
    LayerSpec,
    MLPSpec,
    NormSpec,
    RotarySpec,
    StackedExperts,
)

_MOST_LAYERS = 1 << 10
_WINDOW = "its sliding_window would hide earlier tokens from later ones, and fp4rl attends to all"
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
    layer_types: tuple[str, ...] = ("full_attention",)

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self.source = {**self.defaults, **stated}
        self.depth = size(self.source, "num_hidden_layers", most=_MOST_LAYERS)
        self.width = size(self.source, "hidden_size")
        self.intermediate_size = size(self.source, "intermediate_size")
        self.norm_eps = positive(self.source, "rms_norm_eps", 1e-6)
        self.stated_positions = size(self.source, "max_position_embeddings", self.default_positions)
        self.query_heads = size(self.source, "num_attention_heads")
        self.head_dim = size(self.source, "head_dim", self.default_head_dim())
        require(self.head_dim % 2 == 0, "the model's head_dim", self.head_dim, "be even")
        self.rotary = self.read_rotary()

    def default_head_dim(self) -> int:
        return self.width // self.query_heads

    def read_rotary(self) -> RotarySpec:
        return read_rotary(self.source, self.head_dim, self.stated_positions)

    def multiplier(self, key: str) -> float:
        """What the file's `key` scales the embedding, the residuals or the logits by."""
        return 1.0

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(
            mixer_norm=NormSpec("input_layernorm", self.width, self.norm_eps),
            mixer=self.attention(index),
            mlp_norm=NormSpec("post_attention_layernorm", self.width, self.norm_eps),
            mlp=self.mlp(index),
            residual_multiplier=self.multiplier("residual_multiplier"),
        )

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

    def has_sliding_layers(self) -> bool:
        """Whether any layer would take a window that use_sliding_window switches on."""
        return not self.source.get("layer_types")

    def window(self) -> int | None:
        """The sliding window that bounds the positions. By default, a file that switches one on is refused."""
        is_on = self.source.get("use_sliding_window") and self.source.get("sliding_window", 1)
        if is_on and self.has_sliding_layers():
            raise UsageError("the model has use_sliding_window = true, but only full attention is supported.")
        return None

    def positions(self) -> Positions:
        """Attention is always full, and a position's angles are fixed.

        A model that departs from that in long sequences is bounded to the positions where it does not.
        """
        kinds = self.source.get("layer_types") or []
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            require_choice("an entry of the model's layer_types", kind, self.layer_types)
        rope = self.rotary.settings
        stated = self.stated_positions
        if rope["rope_type"] == "yarn":
            # Those who add YaRN to a file seldom raise its max_position_embeddings.
            stated = max(stated, int(rope["factor"] * rope[ORIGINAL]))
        bounds = [(stated, "")]
        if window := self.window():
            bounds.append((window, _WINDOW))
        if rope["rope_type"] == "longrope" and rope["short_factor"] != rope["long_factor"]:
            bounds.append((rope[ORIGINAL], _LONGROPE))
        usable, reason = min(bounds)
        if not reason:
            return Positions(usable)
        return Positions(usable, f"Only {usable} of the model's {stated} positions are used: {reason}.")

    def older_spellings(self) -> dict[str, Any]:
        """transformers 4 reads only these, and silently takes its defaults without them."""
        return older_rope_spellings(self.rotary.settings, self.source)


class Qwen(Architecture):
    default_positions = 32768
    default_kv_heads = 32

    def __init__(self, stated: Mapping[str, Any]) -> None:
        super().__init__(stated)
        # transformers cannot run a model whose heads its default does not divide. Here each head then has its own.
        if self.query_heads % self.default_kv_heads == 0:
            self.source.setdefault("num_key_value_heads", self.default_kv_heads)

    def mlp(self, index: int) -> MLPSpec:
        return DenseMLPSpec(width=self.width, hidden=self.intermediate_size)

    def has_sliding_layers(self) -> bool:
        """Despite its name, max_window_layers counts the first layers, which have no window."""
        full_layers = self.source.get("max_window_layers", 28)
        covers_all = type(full_layers) is int and full_layers >= self.depth
        return super().has_sliding_layers() and not covers_all


class Qwen2(Qwen):
    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), qkv_bias=True, output_bias=False)


class Qwen3(Qwen):
    def default_head_dim(self) -> int:
        return 128

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), head_norm_eps=self.norm_eps)


class Qwen3Moe(Qwen3):
    default_kv_heads = 4

    def has_sliding_layers(self) -> bool:
        """It reads neither layer_types nor max_window_layers."""
        return True

    def default_head_dim(self) -> int:
        return self.width // self.query_heads

    def _experts(self) -> ExpertMLPSpec:
        hidden = size(self.source, "moe_intermediate_size")
        return self.expert_mlp(hidden, renormalize=bool(self.source.get("norm_topk_prob")))

    def mlp(self, index: int) -> MLPSpec:
        period = size(self.source, "decoder_sparse_step", 1)
        dense_layers = self.source.get("mlp_only_layers") or []
        require(isinstance(dense_layers, list), "the model's mlp_only_layers", dense_layers, "be a list")
        if (index + 1) % period or index in dense_layers:
            return super().mlp(index)
        return self._experts()

    def older_spellings(self) -> dict[str, Any]:
        return super().older_spellings() | {"num_experts": self._experts().count}


class Granite(Architecture):
    def multiplier(self, key: str) -> float:
        return positive(self.source, key, 1.0)

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), softmax_scale=self.multiplier("attention_multiplier"))


class GraniteMoe(Granite):
    def mlp(self, index: int) -> MLPSpec:
        names = StackedExperts(
            router="block_sparse_moe.router.layer",
            gate_up="block_sparse_moe.input_linear",
            down="block_sparse_moe.output_linear",
        )
        return replace(self.expert_mlp(self.intermediate_size, renormalize=True), stacked=names)


class Mistral(Architecture):
    defaults: ClassVar[Mapping[str, Any]] = {"num_key_value_heads": 8, "sliding_window": 4096}
    default_positions = 131072
    layer_types = ("full_attention", "sliding_attention")

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), qkv_bias=False, output_bias=False)

    def mlp(self, index: int) -> MLPSpec:
        return DenseMLPSpec(width=self.width, hidden=self.intermediate_size)

    def has_sliding_layers(self) -> bool:
        kinds = self.source.get("layer_types")
        return not kinds or "sliding_attention" in kinds

    def window(self) -> int | None:
        if self.source.get("sliding_window") is None or not self.has_sliding_layers():
            return None
        return size(self.source, "sliding_window")


class SmolLM3(Architecture):
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "sliding_window": None,
    }
    default_positions = 32768

    def _rotates(self, index: int) -> bool:
        """Despite its name, no_rope_layers has a 1 for each layer that does rotate."""
        flags = self.source.get("no_rope_layers")
        if flags is None:
            return (index + 1) % size(self.source, "no_rope_layer_interval", 4) != 0
        is_list = (
            isinstance(flags, list) and len(flags) >= self.depth and all(flag in (0, 1) for flag in flags)
        )
        require(
            is_list, "the model's no_rope_layers", flags, f"list a 0 or 1 for each of its {self.depth} layers"
        )
        return bool(flags[index])

    def has_sliding_layers(self) -> bool:
        return super().has_sliding_layers() and not all(map(self._rotates, range(self.depth)))

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), rotary=self.rotary if self._rotates(index) else None)


class Phi3(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    default_positions = 4096

    def has_sliding_layers(self) -> bool:
        """It does not read layer_types."""
        return True

    def read_rotary(self) -> RotarySpec:
        return read_rotary(
            self.source,
            self.head_dim,
            self.stated_positions,
            may_be_partial=True,
            longrope_names=("su", "yarn"),
        )

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), pads_heads=True, fused_in_files=True)

    def mlp(self, index: int) -> MLPSpec:
        return DenseMLPSpec(width=self.width, hidden=self.intermediate_size, fused_in_files=True)

    def older_spellings(self) -> dict[str, Any]:
        spellings = super().older_spellings()
        if scaling := spellings.get("rope_scaling"):
            # Phi-3 in transformers 4 refuses any other name for it.
            scaling["type"] = scaling.pop("rope_type")
        return spellings


ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Architecture,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "mistral": Mistral,
    # What transformers calls a Mistral with layer_types, and saves it as.
    "ministral": Mistral,
    "smollm3": SmolLM3,
    "phi3": Phi3,
}
"""By model_type."""
