"""The model types that the decoder runs, and what each means beyond its config.json."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Family(NamedTuple):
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
    defaults: Mapping[str, Any] = MappingProxyType({})
    """What transformers takes for a key that the file lacks, where that is not Llama's value."""
    windowed: bool = False
    """Whether a sliding_window bounds the positions. Other families are refused if they switch one on."""
    unrotated_layers: bool = False
    """Whether no_rope_layers is read."""
    fused_files: bool = False
    """Whether checkpoints hold qkv_proj and gate_up_proj whole."""
    respaced_heads: bool = False
    """Whether a head may rotate only in part, and is padded to a size that the kernels take."""
    longrope_names: tuple[str, ...] = ()
    """What older files call longrope."""


_LLAMA_BIASES = ("attention_bias", "attention_bias", "mlp_bias")
_NO_BIASES = (False, False, False)
FAMILIES = {
    "llama": Family(biases=_LLAMA_BIASES),
    "qwen2": Family(biases=(True, False, False), default_positions=32768),
    "qwen3": Family(default_positions=32768, default_head_dim=128, head_norms=True),
    "qwen3_moe": Family(
        default_positions=32768,
        head_norms=True,
        expert_width_key="moe_intermediate_size",
    ),
    "granite": Family(biases=_LLAMA_BIASES, multipliers=True),
    "granitemoe": Family(
        multipliers=True,
        expert_width_key="intermediate_size",
        fixed_routing=True,
        stacked_experts={
            "gate": "block_sparse_moe.router.layer",
            "gate_up_proj": "block_sparse_moe.input_linear",
            "down_proj": "block_sparse_moe.output_linear",
        },
    ),
    "mistral": Family(
        biases=_NO_BIASES,
        default_positions=131072,
        defaults={"num_key_value_heads": 8, "sliding_window": 4096},
        windowed=True,
    ),
    "smollm3": Family(
        biases=_LLAMA_BIASES,
        default_positions=32768,
        defaults={"num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6},
        unrotated_layers=True,
    ),
    "phi3": Family(
        biases=_NO_BIASES,
        default_positions=4096,
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        windowed=True,
        fused_files=True,
        respaced_heads=True,
        longrope_names=("su", "yarn"),
    ),
}
