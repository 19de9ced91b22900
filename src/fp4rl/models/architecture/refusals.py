"""What the decoder lacks for the families that it does not run."""

from collections.abc import Iterable, Mapping
from typing import Any

_BY_MODEL_TYPE = {
    "gemma": "its layer specification",
    "gemma2": "soft caps on attention scores and logits",
    "gemma3n": "per-layer embeddings and caches that layers share",
    "gemma4": "heads of 512, per-layer embeddings and caches that layers share",
    "gpt_oss": "attention sinks and a clamped SwiGLU",
    "glm4": "a rotation of neighbouring channels",
    "glm4_moe": "a router with sigmoid scores and a bias",
    "llama4": "chunked attention and a router with sigmoid scores",
    "qwen3_next": "its interleaved layout of DeltaNet's projections",
    "qwen4": "several residual streams and indexed sparse attention",
}
_BY_KEY = {
    "kv_lora_rank": "latent attention",
    "mamba_d_state": "Mamba layers",
    "ssm_state_size": "Mamba layers",
    "state_size": "Mamba layers",
    "is_encoder_decoder": "an encoder",
    "layer_norm_eps": "LayerNorm",
    "layer_norm_epsilon": "LayerNorm",
}


def _missing(source: Mapping[str, Any]) -> str:
    text = source.get("text_config")
    stated = {**source, **text} if isinstance(text, Mapping) else source
    family = str(source.get("model_type")).removesuffix("_text")
    if family in _BY_MODEL_TYPE:
        return _BY_MODEL_TYPE[family]
    return next((feature for key, feature in _BY_KEY.items() if stated.get(key)), "its layer specification")


def unsupported_family(source: Mapping[str, Any], supported: Iterable[str]) -> str:
    """The message for a config.json of an unknown model_type."""
    return (
        f"the model's model_type is {source.get('model_type')!r} "
        f"({source.get('architectures', 'no architectures listed')}), and fp4rl's decoder lacks {_missing(source)}. "
        f"The supported ones are: {', '.join(supported)}. Any other model can train in NVFP4 without a zero gap, "
        "through fp4rl.convert or fp4rl.integrations.trl."
    )
