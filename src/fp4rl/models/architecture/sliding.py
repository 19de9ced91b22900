"""Gemma 3 and OLMo 3, in which most layers attend to a sliding window, and rotate in a way of their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch

from fp4rl.errors import require, require_choice
from fp4rl.models.architecture.base import FULL, SLIDING, Architecture
from fp4rl.models.architecture.config_values import positive, size
from fp4rl.models.architecture.rope_settings import read_rotary
from fp4rl.models.architecture.specs import AttentionSpec, DenseMLPSpec, LayerSpec, MLPSpec, RotarySpec


class _MostlySliding(Architecture):
    layer_types = (FULL, SLIDING)
    local_theta_key: str
    """Where transformers 4 finds the sliding layers' rope_theta."""

    def _rotary_of(self, kind: str, theta_key: str, scaling: Any) -> RotarySpec:
        """transformers 5 has settings for each type of layer. Older files scale the full layers alone."""
        by_kind = self.source.get("rope_parameters") or {}
        is_nested = isinstance(by_kind, Mapping) and set(by_kind) <= {FULL, SLIDING}
        require(is_nested, "the model's rope_parameters", by_kind, f"have only {FULL} and {SLIDING} as keys")
        parts = [by_kind.get(kind) or {}, scaling or {}]
        for part in parts:
            require(isinstance(part, Mapping), "a rotary setting of the model", part, "be a mapping")
        own = {
            "rope_parameters": {**parts[0], **parts[1]},
            "rope_scaling": None,
            "rope_theta": self.source[theta_key],
        }
        return read_rotary(self.source | own, self.head_dim, self.stated_positions)

    def read_rotary(self) -> RotarySpec:
        return self._rotary_of(FULL, "rope_theta", self.source.get("rope_scaling"))

    @property
    def local_rotary(self) -> RotarySpec:
        return self._rotary_of(SLIDING, self.local_theta_key, None)

    def attention(self, index: int) -> AttentionSpec:
        rotary = self.local_rotary if self.layer_type(index) == SLIDING else self.rotary
        return replace(super().attention(index), rotary=rotary, head_norm_eps=self.norm_eps)

    def older_spellings(self) -> dict[str, Any]:
        return {self.local_theta_key: self.local_rotary.settings["rope_theta"]} | super().older_spellings()


class Gemma3(_MostlySliding):
    # The published files of its larger sizes leave out all that has these values.
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    }
    default_positions = 131072
    has_zero_centered_norms = True
    local_theta_key = "rope_local_base_freq"

    def check_features(self) -> None:
        activation = self.source.get("hidden_activation", "gelu_pytorch_tanh")
        require_choice("the model's hidden_activation", activation, ("gelu_pytorch_tanh",))
        for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
            require(not self.source.get(key), f"the model's {key}", self.source.get(key), "be left out")

    def multiplier(self, key: str) -> float:
        if key != "embedding_multiplier":
            return 1.0
        # It was trained with this factor in BF16.
        return torch.tensor(self.width**0.5, dtype=torch.bfloat16, device="cpu").item()

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % size(self.source, "sliding_window_pattern", 6) else FULL

    def attention(self, index: int) -> AttentionSpec:
        scale = positive(self.source, "query_pre_attn_scalar") ** -0.5
        return replace(super().attention(index), softmax_scale=scale)

    def mlp(self, index: int) -> MLPSpec:
        return DenseMLPSpec(width=self.width, hidden=self.intermediate_size, gating="gelu")

    def layer(self, index: int) -> LayerSpec:
        return replace(
            super().layer(index),
            mixer_output_norm=self.norm("post_attention_layernorm"),
            mlp_norm=self.norm("pre_feedforward_layernorm"),
            mlp_output_norm=self.norm("post_feedforward_layernorm"),
        )


class Olmo3(_MostlySliding):
    defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096, "rope_theta": 5e5, "rms_norm_eps": 1e-5}
    local_theta_key = "rope_theta"

    def __init__(self, stated: Mapping[str, Any]) -> None:
        rope = stated.get("rope_parameters")
        if isinstance(rope, Mapping) and "rope_type" in rope:
            # Early versions of transformers 5 wrote the full layers' settings alone.
            theta = {key: rope[key] for key in ("rope_theta",) if key in rope}
            stated = {**stated, **theta, "rope_parameters": {FULL: rope}}
        super().__init__(stated)

    def older_spellings(self) -> dict[str, Any]:
        by_kind = {FULL: dict(self.rotary.settings), SLIDING: dict(self.local_rotary.settings)}
        return super().older_spellings() | {"rope_parameters": by_kind}

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % 4 else FULL

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), norms_span_heads=True)

    def mlp(self, index: int) -> MLPSpec:
        return DenseMLPSpec(width=self.width, hidden=self.intermediate_size)

    def layer(self, index: int) -> LayerSpec:
        return replace(
            super().layer(index),
            mixer_norm=None,
            mixer_output_norm=self.norm("post_attention_layernorm"),
            mlp_norm=None,
            mlp_output_norm=self.norm("post_feedforward_layernorm"),
        )
