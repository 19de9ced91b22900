"""How many tokens fit in a micro-batch."""

import torch

from fp4rl.backends.memory import free_bytes
from fp4rl.models import Decoder

CPU_TOKENS = 4096
_MOST_TOKENS = 65536
# The head's chunk of logits, which is gone before the layers' temporaries come, and the allocator's slack.
_FIXED_BYTES = 1600 << 20


def _layer_bytes(model: Decoder) -> float:
    """What one layer saves for its backward pass, per token."""
    config, recipe = model.config, model.recipe
    attended = config.heads.query * config.heads.dim
    experts = config.experts
    hidden = experts.top_k * experts.width if experts else config.mlp_width
    in_bf16 = 2 * config.width + config.heads.total * config.heads.dim + attended + 2 * hidden
    in_bf16 += (experts.top_k + 1) * config.width if experts else 0
    mixed = recipe.overrides or recipe.bf16_first or recipe.bf16_last or recipe.bf16_attention
    keeps_bf16 = mixed or recipe.activation.format == "bf16" or recipe.wgrad_activation.source == "original"
    inputs = 2.0 * (2 * config.width + hidden) if keeps_bf16 else (2 * config.width + attended + hidden)
    return 2 * in_bf16 + inputs + 4 * config.heads.query


def bytes_per_token(model: Decoder, recompute: bool) -> float:
    """Saved activations, plus the temporaries of the layer whose backward pass is running."""
    layer, config = _layer_bytes(model), model.config
    return config.layers * (4 * config.width if recompute else layer) + (
        3 * layer if recompute else 8 * config.width
    )


def tokens_that_fit(model: Decoder, recompute: bool) -> int:
    """On a CPU a fixed number, so that a run's rounding does not depend on the machine's load."""
    if model.device.type != "cuda":
        return CPU_TOKENS
    gradients = sum(p.nbytes for p in model.parameters() if p.requires_grad and p.grad is None)
    room = free_bytes(model.device) - (gradients if torch.is_grad_enabled() else 0) - _FIXED_BYTES
    tokens = (
        int(room / bytes_per_token(model, recompute))
        // model.backend.row_multiple
        * model.backend.row_multiple
    )
    return min(max(tokens, model.backend.row_multiple), _MOST_TOKENS)
