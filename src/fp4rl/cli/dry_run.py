"""--dry-run of `fp4rl train` and `fp4rl prepare`"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import yaml

from fp4rl.cli.terminal import say, show_table
from fp4rl.models import read_config
from fp4rl.preparation import PrepareConfig
from fp4rl.preparation.automatic import describe_plan
from fp4rl.preparation.inputs import Inputs as PreparationInputs
from fp4rl.preparation.memory import distillation_gib, holds_masters, resident_gib, streamed_gib
from fp4rl.train import TrainConfig, memory_check
from fp4rl.train.inputs import Inputs
from fp4rl.train.length import longest_allowed
from fp4rl.train.resolving import resolved


def dry_run(
    config: TrainConfig, ranks: Sequence[int], card_gib: float, command: list[str] | None = None
) -> dict[str, Any]:
    """Prints the settings, the stop ids and the memory, and returns them. No weights are read."""
    inputs = Inputs(resolved(config, weights=False), say, weights=False)
    config = inputs.config
    estimates = {count: memory_check.estimate(config, inputs, count, card_gib) for count in ranks}
    settings = {name: value for name, value in inputs.record.items() if hasattr(config, name)}
    stop_ids = list(inputs.tokenizer.stop_ids)
    say(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), *inputs.describe())
    if plan := inputs.preparation_plan():
        say(describe_plan(plan))
    if config.max_new_tokens is None:
        longest = longest_allowed(config, inputs, min(ranks), card_gib)
        say(
            f"Length limit: chosen from the first samples, up to {longest:,} tokens on such a card. The estimate is "
            f"for {config.length_limit}."
        )
    columns = [e.parts | {"least needed": e.least, "expected peak": e.peak} for e in estimates.values()]
    show_table(
        ["GiB for each rank", *("1 GPU" if count == 1 else f"{count} GPUs" for count in estimates)],
        [[name, *(f"{column[name]:.1f}" for column in columns)] for name in columns[0]],
        f"Estimated memory on cards of {card_gib:g} GiB",
    )
    for count, estimate in estimates.items():
        largest = max(estimate.parts, key=estimate.parts.__getitem__)
        say(
            f"On {count}: it fits."
            if estimate.fits
            else f"On {count}: it does not fit, by {estimate.least - estimate.available:.1f} GiB. The largest part is "
            f"{largest}. {memory_check.advice(memory_check.changes_that_fit(config, inputs, count, card_gib), command)}"
        )
    memory = {str(count): e._asdict() | {"fits": e.fits, "peak": e.peak} for count, e in estimates.items()}
    return {"settings": settings, "stop_ids": stop_ids, "memory_gib": memory}


def dry_preparation(config: PrepareConfig, card_gib: float) -> dict[str, Any]:
    """Prints the settings, the work and the memory, and returns them. No weights are read."""
    inputs = PreparationInputs(config, say, weights=False)
    config = inputs.config
    shape = read_config(inputs.start.base)
    settings = dataclasses.asdict(config)
    say(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), *inputs.describe())
    say(f"Sampling: {len(inputs.requests):,} responses of up to {config.max_new_tokens:,} tokens")
    estimate = resident_gib if holds_masters(shape, config, card_gib) else streamed_gib
    stages = {
        "calibration and compensation" if config.compensates else "calibration": estimate(shape, config)
    }
    if config.distill_steps:
        longest = max(len(request.prompt_ids) for request in inputs.requests)
        stages["distillation"] = distillation_gib(shape, config, longest)
    rows = [[stage, f"{gib:.1f}"] for stage, gib in stages.items()]
    show_table(["Stage", "GiB"], rows, f"Estimated memory on a card of {card_gib:g} GiB")
    excess = max(stages.values()) - card_gib
    if excess <= 0:
        say("It fits.")
    else:
        cure = "Use a larger card" if config.lora_rank else "Add --lora-rank 16 or --distill-steps 0"
        say(f"It does not fit, by {excess:.1f} GiB. {cure}.")
    return {"settings": settings, "memory_gib": stages, "fits": excess <= 0}
