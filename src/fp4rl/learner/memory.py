"""How many tokens fit in a micro-batch, and what to recompute so that enough do."""

from collections.abc import Iterable
from typing import Literal, get_args

from torch import Tensor

from fp4rl.backends.memory import free_bytes
from fp4rl.models import Decoder, Recompute

RecomputeChoice = Literal["auto", "none", "mlp", "layers"]

CPU_TOKENS = 4096
_MOST_TOKENS = 65536
# A chunk of logits, one layer's gradients in flight, and the allocator's slack.
FIXED_BYTES = 1800 << 20
# Below this many tokens a GPU waits for Python's launches, of which a quantized backward pass has twice as many.
_BUSY_TOKENS = {"bf16": 2048, "quantized": 6144}


def bytes_per_token(model: Decoder, recompute: Recompute) -> int:
    """Saved activations, plus the temporaries of the layer whose backward pass is running."""
    config, recipe, experts = model.config, model.recipe, model.config.experts
    attended = config.heads.query * config.heads.dim
    hidden = experts.top_k * experts.width if experts else config.mlp_width
    in_bf16 = 2 * config.width + config.heads.total * config.heads.dim + attended + 2 * hidden
    in_bf16 += (experts.top_k + 1) * config.width if experts else 0
    mixed = recipe.overrides or recipe.bf16_first or recipe.bf16_last or recipe.bf16_attention
    keeps_bf16 = mixed or recipe.activation.format == "bf16" or recipe.wgrad_activation.source == "original"
    # Adapters read the inputs as they were before rounding.
    keeps_bf16 = keeps_bf16 or model.lora is not None
    inputs = 2 * (2 * config.width + hidden) if keeps_bf16 else 2 * config.width + attended + hidden
    # Padded heads are copied without their padding.
    inputs += 2 * config.heads.query * config.head_dim if keeps_bf16 and config.family.respaced_heads else 0
    layer = 2 * in_bf16 + inputs + 4 * config.heads.query
    if recompute == "layers":
        return config.layers * 4 * config.width + 3 * layer
    saved = layer - 4 * hidden if recompute == "mlp" and not experts else layer
    return config.layers * saved + 2 * layer


def missing_gradient_bytes(parameters: Iterable[Tensor]) -> int:
    return sum(p.nbytes for p in parameters if p.requires_grad and p.grad is None)


def tokens_that_fit(model: Decoder, gradient_bytes: int) -> dict[Recompute, int]:
    """On a CPU a fixed number, so that a run's rounding does not depend on the machine's load."""
    if model.device.type != "cuda":
        return dict.fromkeys(get_args(Recompute), CPU_TOKENS)
    room = free_bytes(model.device) - gradient_bytes - FIXED_BYTES
    multiple = model.backend.row_multiple
    return {
        recompute: min(max(room // bytes_per_token(model, recompute) // multiple, 1) * multiple, _MOST_TOKENS)
        for recompute in get_args(Recompute)
    }


def default_budget(model: Decoder, fitting: dict[Recompute, int]) -> int:
    """The size for the least recomputation that keeps the device busy."""
    busy = _BUSY_TOKENS["bf16" if model.recipe.dgrad_gradient.format == "bf16" else "quantized"]
    if fitting["none"] >= busy:
        return fitting["none"]
    return fitting["mlp"] if fitting["mlp"] >= _BUSY_TOKENS["bf16"] else fitting["layers"]


def least_recompute(rows: int, fitting: dict[Recompute, int]) -> Recompute:
    return next((recompute for recompute, tokens in fitting.items() if rows <= tokens), "layers")
