"""fp4rl train --dry-run"""

from collections.abc import Sequence
from typing import Any

import yaml

from fp4rl.cli.terminal import say, show_table
from fp4rl.errors import required
from fp4rl.train import TrainConfig, memory_check
from fp4rl.train.inputs import Inputs
from fp4rl.train.record import resolved


def dry_run(
    config: TrainConfig, ranks: Sequence[int], card_gib: float, command: list[str] | None = None
) -> dict[str, Any]:
    """Prints the settings, the stop ids and the memory, and returns them. No weights are read."""
    required("model", config.model or config.adapter)
    config = resolved(config)
    inputs = Inputs(config, say, weights=False)
    estimates = {count: memory_check.estimate(config, inputs, count, card_gib) for count in ranks}
    settings = {name: value for name, value in inputs.record.items() if hasattr(config, name)}
    stop_ids = list(inputs.tokenizer.stop_ids)
    say(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), *inputs.describe())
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
