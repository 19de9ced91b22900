"""A GPU rank's memory, from the model's shape alone."""

import math
from typing import NamedTuple

from fp4rl.backends import PAGE_TOKENS
from fp4rl.learner.memory import FIXED_BYTES, bytes_per_token
from fp4rl.models import Decoder
from fp4rl.models.network.decoder import PACKED_BYTES
from fp4rl.nn import QuantizedLayer
from fp4rl.nn.vocabulary import LOGITS_BYTES
from fp4rl.policy.ranks.sharding import shard_length, whole_gradient_bytes
from fp4rl.train.config import TrainConfig

GIB = 2**30
# The CUDA context, libraries and graphs, which torch's own count of its peak leaves out.
_OUTSIDE_TORCH = 1.5 * GIB


class MemoryEstimate(NamedTuple):
    """GiB for each rank."""

    parts: dict[str, float]
    least: float
    """With one response at a time, and every layer recomputed."""
    wanted: float
    """With the whole step in the cache and in one micro-batch. A run takes this, or as much as the card has."""
    available: float

    @property
    def fits(self) -> bool:
        return self.least <= self.available

    @property
    def peak(self) -> float:
        return max(min(self.wanted, self.available), self.least)


def _held_bytes(layer: QuantizedLayer, config: TrainConfig) -> float:
    operand, size = layer.recipe.weight, layer.weight.numel()
    expanded = size * (1 if operand.fits_e4m3 else 2)
    # `auto` packs when it must, so what it needs at least is the packed size.
    return size * PACKED_BYTES if operand.format == "nvfp4" and config.weights != "expanded" else expanded


def _transposed_bytes(layer: QuantizedLayer) -> int:
    """The backward pass transposes a weight's own values, or dequantizes them and perhaps quantizes again."""
    weight, backward = layer.recipe.weight, layer.recipe.dgrad_weight
    if backward.source == "reused":
        return layer.weight.numel() * (2 - weight.fits_e4m3)
    return layer.weight.numel() * 2 * sum(operand.format != "bf16" for operand in (weight, backward))


def _workspace_bytes(model: Decoder, tokens: int) -> int:
    if not model.lora:
        return FIXED_BYTES
    # A frozen layer has no gradient in flight, and the logits are gone by the time that it runs backward.
    logits = min(2 * model.config.vocabulary * tokens, LOGITS_BYTES)
    return max(logits, *map(_transposed_bytes, model.projections().values()))


def estimate_memory(
    models: list[Decoder],
    config: TrainConfig,
    prompt_tokens: int,
    ranks: int,
    card_gib: float,
    teacher: Decoder | None = None,
) -> MemoryEstimate:
    """`models` are the learner's decoder and, if it differs, the sampler's. Their weights need not be loaded."""
    model, shapes = models[0], [parameter.shape for parameter in models[0].parameters()]
    shard = 4 * sum(shard_length(s, ranks) * math.prod(s[1:]) if len(s) > 1 else s[0] for s in shapes)
    if model.lora:
        shard = sum(parameter.nbytes for parameter in model.adapter_parameters().values())
    replicas = [
        *models,
        *models[: bool(config.kl_weight and not model.lora)],
        *([teacher] if teacher else []),
    ]
    copies = sum(_held_bytes(layer, config) for held in replicas for _, layer in held.quantized_layers())
    adam, in_flight = 2 * shard * (config.optimizer == "adamw"), 0
    if model.lora:
        copies += sum(buffer.nbytes for buffer in model.buffers())
        in_flight = shard * (ranks > 1)
    elif ranks > 1:
        layers = [layer for _, layer in model.quantized_layers()]
        copies += sum(2 * q.weight.numel() for q in layers if q.recipe.dgrad_weight.source == "original")
        in_flight = whole_gradient_bytes(model)
    groups, length = -(-config.prompts_per_step // ranks), prompt_tokens + config.longest_response
    step_tokens = groups * (prompt_tokens + config.group_size * config.longest_response)
    cache_token = models[-1].new_cache().page_bytes / PAGE_TOKENS
    parts = {
        "adapters" if model.lora else "master weights": shard,
        "Adam's state": adam,
        "quantized weights, embedding and head": copies,
        "gradients": shard + in_flight,
        "logits and workspace": _workspace_bytes(model, length),
        "activations of one response, recomputed": length * bytes_per_token(model, "layers"),
    }
    resident = shard + adam + copies
    micro_batch = min(config.micro_batch_tokens or step_tokens, step_tokens)
    activations = micro_batch * bytes_per_token(
        model, "none" if config.recompute == "auto" else config.recompute
    )
    learning = parts["gradients"] + _workspace_bytes(model, micro_batch) + activations
    # The cache and the update take turns in the same memory.
    least = max(sum(parts.values()), resident + length * cache_token)
    wanted = resident + max(learning, min(config.cache_tokens or step_tokens, step_tokens) * cache_token)
    in_gib = {name: size / GIB for name, size in parts.items()}
    return MemoryEstimate(in_gib, least / GIB, wanted / GIB, card_gib - _OUTSIDE_TORCH / GIB)
