"""Qwen2, Qwen3 and Qwen3.5."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from fp4rl.backends import DeltaHeads
from fp4rl.backends.states import MOST_TAPS
from fp4rl.errors import require, require_choice
from fp4rl.models.architecture.base import FULL, LINEAR, SLIDING, Architecture
from fp4rl.models.architecture.config_values import size
from fp4rl.models.architecture.rope_settings import read_rotary
from fp4rl.models.architecture.specs import (
    AttentionSpec,
    DeltaNetSpec,
    DenseMLPSpec,
    ExpertMLPSpec,
    MixerSpec,
    MLPSpec,
    RotarySpec,
)


class Qwen(Architecture):
    defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096}
    default_positions = 32768
    default_kv_heads = 32
    layer_types = (FULL, SLIDING)

    def __init__(self, stated: Mapping[str, Any]) -> None:
        super().__init__(stated)
        # transformers cannot run a model whose heads its default does not divide. Here each head then has its own.
        if self.query_heads % self.default_kv_heads == 0:
            self.source.setdefault("num_key_value_heads", self.default_kv_heads)

    def mlp(self, index: int) -> MLPSpec:
        return DenseMLPSpec(width=self.width, hidden=self.intermediate_size)

    def default_layer_type(self, index: int) -> str:
        """Despite its name, max_window_layers counts the first layers, which have no window."""
        full_layers = self.source.get("max_window_layers", 28)
        require(type(full_layers) is int, "the model's max_window_layers", full_layers, "be an integer")
        return FULL if index < full_layers else SLIDING

    def window(self, index: int) -> int | None:
        window = super().window(index)
        return window if self.source.get("use_sliding_window") else None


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

    def layer_type(self, index: int) -> str:
        """It reads neither layer_types nor max_window_layers."""
        return SLIDING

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


class Qwen35(Architecture):
    """Gated DeltaNet, with gated attention in every fourth layer."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    default_positions = 32768
    layer_types = (FULL, LINEAR)
    has_zero_centered_norms = True

    def check_features(self) -> None:
        """transformers does not read these keys, but other engines do."""
        super().check_features()
        require_choice(
            "the model's output_gate_type", self.source.get("output_gate_type") or "silu", ("silu", "swish")
        )
        for key in ("attn_output_gate", "norm_topk_prob"):
            require(self.source.get(key, True), f"the model's {key}", self.source.get(key), "be true")

    def read_rotary(self) -> RotarySpec:
        """Its rotation has three axes for images. Text has one position on all of them, which is ordinary rotation."""
        return read_rotary(self.source, self.head_dim, self.stated_positions, may_be_partial=True)

    def default_layer_type(self, index: int) -> str:
        return LINEAR if (index + 1) % size(self.source, "full_attention_interval", 4) else FULL

    def mixer(self, index: int) -> MixerSpec:
        if self.layer_type(index) == FULL:
            return replace(self.attention(index), head_norm_eps=self.norm_eps, is_gated=True)
        heads = DeltaHeads(
            key_heads=size(self.source, "linear_num_key_heads", 16),
            value_heads=size(self.source, "linear_num_value_heads", 32),
            key_dim=size(self.source, "linear_key_head_dim", 128),
            value_dim=size(self.source, "linear_value_head_dim", 128),
            taps=size(self.source, "linear_conv_kernel_dim", 4, most=MOST_TAPS),
        )
        rule = f"divide its {heads.value_heads} linear_num_value_heads"
        require(
            heads.value_heads % heads.key_heads == 0,
            "the model's linear_num_key_heads",
            heads.key_heads,
            rule,
        )
        return DeltaNetSpec(width=self.width, heads=heads, norm_eps=self.norm_eps)

    def mlp(self, index: int) -> MLPSpec:
        return DenseMLPSpec(width=self.width, hidden=self.intermediate_size)

    def older_spellings(self) -> dict[str, Any]:
        """transformers 4 does not know this family."""
        return {}


class Qwen35Moe(Qwen35):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen35.defaults, "num_key_value_heads": 2}

    def mlp(self, index: int) -> MLPSpec:
        routed = self.expert_mlp(size(self.source, "moe_intermediate_size"), renormalize=True)
        hidden = size(self.source, "shared_expert_intermediate_size")
        return replace(
            routed, has_stacked_adapters=True, shared=DenseMLPSpec(width=self.width, hidden=hidden)
        )
