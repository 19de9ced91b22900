"""What a preparation needs of one card, from the model's shape alone."""

import math

import torch

from fp4rl.backends import get_backend
from fp4rl.backends.memory import total_bytes
from fp4rl.learner.memory import FIXED_BYTES
from fp4rl.models import Decoder, ModelConfig
from fp4rl.models.adapters.lora import empty_adapters
from fp4rl.models.network.decoder import MASTER_BYTES, PACKED_BYTES
from fp4rl.policy.estimate import GIB, OUTSIDE_TORCH, StepSize, estimate_memory
from fp4rl.preparation.compensation import layer_bytes
from fp4rl.preparation.config import PrepareConfig

_BF16_BYTES = 2


def card_gib(config: PrepareConfig) -> float:
    """A CPU counts as large enough for anything."""
    device, _ = config.hardware()
    return total_bytes(device) / GIB if device.type == "cuda" else math.inf


def _empty(shape: ModelConfig, config: PrepareConfig, recipe: str | None = None) -> Decoder:
    cpu = torch.device("cpu")
    return Decoder(shape, config.with_cache(recipe), cpu, get_backend("reference", cpu, config.exact))


def _weights(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def resident_gib(shape: ModelConfig, config: PrepareConfig) -> float:
    """To calibrate and compensate with the master weights, and the BF16 model beside them."""
    model = _empty(shape, config)
    # The quantized weights may be held both packed and expanded.
    each = MASTER_BYTES + _BF16_BYTES + PACKED_BYTES + _BF16_BYTES
    return (each * _weights(model) + 3 * layer_bytes(model, holds_masters=True) + FIXED_BYTES) / GIB


def holds_masters(shape: ModelConfig, config: PrepareConfig, card: float, saves: bool = True) -> bool:
    """Whether the student keeps its master weights in memory. If not, it is frozen, and the teacher streamed."""
    if config.lora_rank or config.distill_steps:
        return not config.lora_rank
    return saves and resident_gib(shape, config) <= card


def streamed_gib(shape: ModelConfig, config: PrepareConfig) -> float:
    """To calibrate and compensate a frozen model, whose BF16 weights are read a layer at a time."""
    model = _empty(shape, config)
    # Student and teacher each hold the embedding and the head in BF16.
    vocabulary = _weights(model.embed_tokens) + (_weights(model.lm_head) if model.lm_head else 0)
    held = PACKED_BYTES * (_weights(model) - vocabulary) + 2 * _BF16_BYTES * vocabulary
    return (held + 2 * layer_bytes(model, holds_masters=False)) / GIB


def distillation_gib(shape: ModelConfig, config: PrepareConfig, prompt_tokens: int) -> float:
    student = _empty(shape, config)
    teacher = None
    if lora := config.lora():
        student.set_adapters(lora, empty_adapters(shape, student.projections(), lora, "meta"))
    else:
        teacher = _empty(shape, config, "bf16")
    step = StepSize(1, 1, prompt_tokens, config.max_new_tokens)
    estimate = estimate_memory([student], config.distillation(), step, 1, math.inf, teacher)
    return estimate.least + OUTSIDE_TORCH / GIB
