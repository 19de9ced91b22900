"""The model types that the decoder runs, and those of them that differ little from Llama."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from fp4rl.errors import require
from fp4rl.models.architecture.base import FULL, SLIDING, Architecture
from fp4rl.models.architecture.config_values import positive, size
from fp4rl.models.architecture.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe
from fp4rl.models.architecture.rope_settings import read_rotary
from fp4rl.models.architecture.sliding import Gemma3, Olmo3
from fp4rl.models.architecture.specs import (
    AttentionSpec,
    DenseMLPSpec,
    MLPSpec,
    RotarySpec,
    StackedExperts,
)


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
        return replace(
            self.expert_mlp(self.intermediate_size, renormalize=True),
            stacked=names,
            has_stacked_adapters=True,
        )


class Mistral(Architecture):
    defaults: ClassVar[Mapping[str, Any]] = {"num_key_value_heads": 8, "sliding_window": 4096}
    default_positions = 131072
    layer_types = (FULL, SLIDING)

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), qkv_bias=False, output_bias=False)

    def mlp(self, index: int) -> MLPSpec:
        return DenseMLPSpec(width=self.width, hidden=self.intermediate_size)

    def default_layer_type(self, index: int) -> str:
        return SLIDING


class SmolLM3(Architecture):
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "sliding_window": None,
    }
    default_positions = 32768
    layer_types = (FULL, SLIDING)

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

    def default_layer_type(self, index: int) -> str:
        return SLIDING if self.source.get("use_sliding_window") and not self._rotates(index) else FULL

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), rotary=self.rotary if self._rotates(index) else None)


class Phi3(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    default_positions = 4096

    def layer_type(self, index: int) -> str:
        """It does not read layer_types."""
        return SLIDING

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
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gemma3_text": Gemma3,
    "olmo3": Olmo3,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "mistral": Mistral,
    # What transformers calls a Mistral with layer_types, and saves it as.
    "ministral": Mistral,
    "smollm3": SmolLM3,
    "phi3": Phi3,
}
"""By model_type."""
