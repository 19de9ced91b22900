"""Whether a run fits its cards, judged before any weight is read, and which settings would make it fit."""

import dataclasses
import shlex
from typing import Any

import torch

from fp4rl.backends import get_backend
from fp4rl.backends.memory import total_bytes
from fp4rl.errors import UsageError
from fp4rl.models import Decoder, read_config
from fp4rl.models.adapters.files import read_adapter
from fp4rl.models.adapters.lora import empty_adapters
from fp4rl.models.automatic import W4A8
from fp4rl.policy.estimate import GIB, MemoryEstimate, StepSize, estimate_memory
from fp4rl.policy.optimizer import adapter_rate, default_rate
from fp4rl.policy.ranks.world import World
from fp4rl.train.config import TrainConfig
from fp4rl.train.inputs import Inputs

_LORA_RANKS_TO_TRY = (16, 4, 1)
_WHATEVER_THE_BATCH = ("master weights", "Adam's state", "gradients")


class NotEnoughMemoryError(UsageError):
    def __init__(self, message: str, changes: dict[str, Any] | None) -> None:
        super().__init__(f"{message} {advice(changes)}")
        self.fault = message
        self.changes = changes


def estimate(config: TrainConfig, inputs: Inputs, ranks: int, card_gib: float) -> MemoryEstimate:
    cpu = torch.device("cpu")
    shape = read_config(inputs.origin.base)
    backend = get_backend("reference", cpu, config.exact)
    models = [Decoder(shape, recipe, cpu, backend) for recipe in dict.fromkeys(config.recipes())]
    if inputs.origin.adapter:
        read_adapter(inputs.origin.adapter, models[0], config.lora())
    elif lora := config.lora():
        models[0].set_adapters(lora, empty_adapters(shape, models[0].projections(), lora, "meta"))
    teacher = Decoder(read_config(inputs.teacher.base), "bf16", cpu, backend) if inputs.teacher else None
    longest = max(len(prompt.ids) for prompt in inputs.prompts)
    step = StepSize(config.prompts_per_step, config.group_size, longest, config.longest_response)
    return estimate_memory(models, config.policy_settings(), step, ranks, card_gib, teacher)


def changes_that_fit(
    config: TrainConfig, inputs: Inputs, ranks: int, card_gib: float
) -> dict[str, Any] | None:
    """The settings of a LoRA run that fits where full training does not, with the same recipe if possible."""
    if inputs.has_adapters or config.sampler_noise:
        return None
    for rank in _LORA_RANKS_TO_TRY:
        for recipe in dict.fromkeys([config.recipe, W4A8]):
            changes: dict[str, Any] = {"lora_rank": rank}
            if recipe != config.recipe:
                changes["recipe"] = recipe
            if estimate(dataclasses.replace(config, **changes), inputs, ranks, card_gib).fits:
                rate = config.schedule().peak
                # The default rate follows the adapters by itself.
                is_default = rate == default_rate(read_config(inputs.origin.base), has_adapters=False)
                return changes if is_default else changes | {"lr": adapter_rate(rate)}
    return None


def advice(changes: dict[str, Any] | None, command: list[str] | None = None) -> str:
    """`command` is the one that was typed. Of a flag that is given twice, the last counts."""
    if changes is None:
        return "Use more cards, fewer --max-new-tokens, or a smaller model."
    flags = [word for name, value in changes.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    return f"With adapters on a frozen base it would fit: {shlex.join((command or ['add']) + flags)}"


def require_enough_memory(config: TrainConfig, inputs: Inputs, world: World) -> None:
    """Refuses only what cannot possibly run. What comes close is left to try."""
    if world.device.type != "cuda" or inputs.has_adapters:
        return
    card_gib = total_bytes(world.device) / GIB
    parts = estimate(config, inputs, world.size, card_gib).parts
    if (needed := sum(parts[name] for name in _WHATEVER_THE_BATCH)) > card_gib:
        raise NotEnoughMemoryError(
            f"full training needs {needed:.0f} GiB on each card for weights, gradients and the optimizer alone, "
            f"but the card has {card_gib:.0f}.",
            changes_that_fit(config, inputs, world.size, card_gib),
        )
