"""A GPU rank's memory, from the model's shape alone."""

import math
from typing import NamedTuple

from fp4rl.learner.memory import FIXED_BYTES, bytes_per_token
from fp4rl.models import Decoder
from fp4rl.models.network.decoder import ADAM_BYTES, GRADIENT_BYTES, MASTER_BYTES, PACKED_BYTES
from fp4rl.nn import QuantizedLayer
from fp4rl.nn.vocabulary import LOGITS_BYTES
from fp4rl.policy.ranks.sharding import shard_length, whole_gradient_bytes
from fp4rl.policy.settings import PolicySettings
from fp4rl.sampler.drafts import fitting

GIB = 2**30
# The CUDA context, libraries and graphs, which torch's own count of its peak leaves out.
OUTSIDE_TORCH = 1.5 * GIB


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


class StepSize(NamedTuple):
    prompts: int
    group_size: int
    prompt_tokens: int
    response_tokens: int


def _expanded_bytes(layer: QuantizedLayer) -> int:
    return layer.weight.numel() * (1 if layer.recipe.weight.fits_e4m3 else 2)


def _held_bytes(layer: QuantizedLayer, settings: PolicySettings) -> float:
    # `auto` packs when it must, so what it needs at least is the packed size.
    if layer.recipe.weight.format == "nvfp4" and settings.weights != "expanded":
        return layer.weight.numel() * PACKED_BYTES
    return _expanded_bytes(layer)


def _transposed_bytes(layer: QuantizedLayer) -> int:
    """The backward pass transposes a weight's own values, or dequantizes them and perhaps quantizes again."""
    recipe = layer.recipe
    if recipe.dgrad_weight.source == "reused":
        return _expanded_bytes(layer)
    copies = [operand for operand in (recipe.weight, recipe.dgrad_weight) if operand.format != "bf16"]
    return 2 * layer.weight.numel() * len(copies)


def _workspace_bytes(model: Decoder, tokens: int) -> int:
    if not model.lora:
        return FIXED_BYTES
    # A frozen layer has no gradient in flight, and the logits are gone by the time that it runs backward.
    logits = min(2 * model.config.vocabulary * tokens, LOGITS_BYTES)
    return max(logits, *map(_transposed_bytes, model.projections().values()))


def _trained_parameters(model: Decoder, ranks: int) -> int:
    """Those whose masters one rank holds."""
    if model.lora:
        return sum(parameter.numel() for parameter in model.adapter_parameters().values())
    count = 0
    for parameter in model.parameters():
        rows = len(parameter) if parameter.dim() == 1 else shard_length(parameter.shape, ranks)
        count += rows * math.prod(parameter.shape[1:])
    return count


def _replica_bytes(
    models: list[Decoder], settings: PolicySettings, ranks: int, teacher: Decoder | None
) -> float:
    """The weights that passes read, which every rank holds whole."""
    model = models[0]
    replicas = list(models)
    if settings.kl_weight and not model.lora:
        replicas.append(model)
    if teacher:
        replicas.append(teacher)
    total = sum(
        _held_bytes(layer, settings) for replica in replicas for _, layer in replica.quantized_layers()
    )
    if model.lora:
        total += sum(buffer.nbytes for buffer in model.buffers())
    elif ranks > 1:
        for _, layer in model.quantized_layers():
            if layer.recipe.dgrad_weight.source == "original":
                total += 2 * layer.weight.numel()
    return total


def estimate_memory(
    models: list[Decoder],
    settings: PolicySettings,
    step: StepSize,
    ranks: int,
    card_gib: float,
    teacher: Decoder | None = None,
) -> MemoryEstimate:
    """`models` are the learner's decoder and, if it differs, the sampler's. Their weights need not be loaded."""
    model = models[0]
    trained = _trained_parameters(model, ranks)
    masters = trained * MASTER_BYTES
    adam = trained * ADAM_BYTES if settings.optimizer == "adamw" else 0
    replicas = _replica_bytes(models, settings, ranks, teacher)
    gradients = trained * GRADIENT_BYTES
    if ranks > 1:
        # Those on their way to other ranks.
        gradients += gradients if model.lora else whole_gradient_bytes(model)
    length = step.prompt_tokens + step.response_tokens
    parts = {
        "adapters" if model.lora else "master weights": masters,
        "Adam's state": adam,
        "quantized weights, embedding and head": replicas,
        "gradients": gradients,
        "logits and workspace": _workspace_bytes(model, length),
        "activations of one response, recomputed": length * bytes_per_token(model, "layers"),
    }

    groups = math.ceil(step.prompts / ranks)
    step_tokens = groups * (step.prompt_tokens + step.group_size * step.response_tokens)
    micro_batch = min(settings.micro_batch_tokens or step_tokens, step_tokens)
    recompute = "none" if settings.recompute == "auto" else settings.recompute
    learning = (
        gradients + _workspace_bytes(model, micro_batch) + micro_batch * bytes_per_token(model, recompute)
    )
    empty_cache = models[-1].new_cache()
    prompt_cache = empty_cache.bytes_for(step.prompt_tokens)
    response_cache = empty_cache.bytes_for(step.response_tokens)
    cached_share = min((settings.cache_tokens or step_tokens) / step_tokens, 1)
    states = (
        groups
        * (1 + step.group_size)
        * sum(pool.page_bytes for pool in empty_cache.pools if pool.use.holds_states)
    )
    pages = groups * (prompt_cache + step.group_size * response_cache) - states
    cache = states + cached_share * pages

    # The cache and the update take turns in the same memory.
    resident = masters + adam + replicas
    least = max(sum(parts.values()), resident + prompt_cache + response_cache)
    wanted = resident + max(learning, cache)
    if settings.speculate == "auto":
        wanted += fitting.held_bytes(model.config.width)
    in_gib = {name: size / GIB for name, size in parts.items()}
    return MemoryEstimate(in_gib, least / GIB, wanted / GIB, card_gib - OUTSIDE_TORCH / GIB)
