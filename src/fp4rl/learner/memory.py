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


def _keeps_bf16_inputs(model: Decoder) -> bool:
    if model.lora is not None:
        # Adapters read the inputs as they were before rounding.
        return True
    recipe = model.recipe
    is_mixed = bool(recipe.overrides or recipe.bf16_first or recipe.bf16_last or recipe.bf16_attention)
    return is_mixed or recipe.activation.format == "bf16" or recipe.wgrad_activation.source == "original"


def bytes_per_token(model: Decoder, recompute: Recompute) -> int:
    """Saved activations, plus the temporaries of the layer whose backward pass is running."""
    layers = model.config.layers
    bf16_inputs = _keeps_bf16_inputs(model)
    largest = max(layer.saved_bytes(bf16_inputs, recomputes_mlp=False) for layer in layers)
    temporaries = 2 * largest
    if recompute == "layers":
        # Each layer keeps its two BF16 inputs, and one of them has been run again.
        return len(layers) * 4 * model.config.width + largest + temporaries
    saved = sum(layer.saved_bytes(bf16_inputs, recomputes_mlp=recompute == "mlp") for layer in layers)
    return saved + temporaries


def missing_gradient_bytes(parameters: Iterable[Tensor]) -> int:
    return sum(p.nbytes for p in parameters if p.requires_grad and p.grad is None)


def tokens_that_fit(model: Decoder, gradient_bytes: int) -> dict[Recompute, int]:
    """On a CPU a fixed number, so that a run's rounding does not depend on the machine's load."""
    if model.device.type != "cuda":
        return dict.fromkeys(get_args(Recompute), CPU_TOKENS)
    room = free_bytes(model.device) - gradient_bytes - FIXED_BYTES
    multiple = model.backend.row_multiple
    fitting = {}
    for recompute in get_args(Recompute):
        multiples = max(room // bytes_per_token(model, recompute) // multiple, 1)
        fitting[recompute] = min(multiples * multiple, _MOST_TOKENS)
    return fitting


def default_budget(model: Decoder, fitting: dict[Recompute, int]) -> int:
    """The size for the least recomputation that keeps the device busy."""
    busy = _BUSY_TOKENS["bf16" if model.recipe.dgrad_gradient.format == "bf16" else "quantized"]
    if fitting["none"] >= busy:
        return fitting["none"]
    return fitting["mlp"] if fitting["mlp"] >= _BUSY_TOKENS["bf16"] else fitting["layers"]


def least_recompute(rows: int, fitting: dict[Recompute, int]) -> Recompute:
    return next((recompute for recompute, tokens in fitting.items() if rows <= tokens), "layers")
