"""fp4rl train --dry-run"""

from collections.abc import Sequence
from typing import Any

import torch
import yaml

from fp4rl.backends import get_backend
from fp4rl.cli.terminal import say, show_table
from fp4rl.errors import required
from fp4rl.models import Decoder, read_config
from fp4rl.train import TrainConfig
from fp4rl.train.loop.inputs import Inputs
from fp4rl.train.ranks.estimate import estimate_memory
from fp4rl.train.record import resolved


def dry_run(config: TrainConfig, ranks: Sequence[int], card_gib: float) -> dict[str, Any]:
    """Prints the settings, the stop ids and the memory, and returns them. No weights are read."""
    required("model", config.model)
    config = resolved(config)
    inputs, cpu = Inputs(config, say, weights=False), torch.device("cpu")
    backend = get_backend("reference", cpu, config.exact)
    shape = read_config(inputs.source)
    models = [Decoder(shape, recipe, cpu, backend) for recipe in dict.fromkeys(config.recipes())]
    teacher = Decoder(read_config(inputs.teacher), "bf16", cpu, backend) if inputs.teacher else None
    longest = max(len(prompt.ids) for prompt in inputs.prompts)
    estimates = {count: estimate_memory(models, config, longest, count, card_gib, teacher) for count in ranks}
    settings = {name: value for name, value in inputs.record.items() if hasattr(config, name)}
    stop_ids = list(inputs.tokenizer.stop_ids)
    say(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), *inputs.describe())
    say(
        f"Stop ids: {stop_ids}: {inputs.tokenizer.decode([[token] for token in stop_ids], special_tokens=True)}"
    )
    columns = [e.parts | {"least needed": e.least, "expected peak": e.peak} for e in estimates.values()]
    show_table(
        ["GiB for each rank", *(f"{count} GPU{'s' * (count > 1)}" for count in estimates)],
        [[name, *(f"{column[name]:.1f}" for column in columns)] for name in columns[0]],
        f"Estimated memory on cards of {card_gib:g} GiB",
    )
    for count, estimate in estimates.items():
        largest = max(estimate.parts, key=estimate.parts.__getitem__)
        say(
            f"On {count}: it fits."
            if estimate.fits
            else f"On {count}: it does not fit, by {estimate.least - estimate.available:.1f} GiB. The largest part is "
            f"{largest}. Use more cards, fewer --max-new-tokens, or a smaller model."
        )
    memory = {str(count): e._asdict() | {"fits": e.fits, "peak": e.peak} for count, e in estimates.items()}
    return {"settings": settings, "stop_ids": stop_ids, "memory_gib": memory}
