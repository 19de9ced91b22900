"""Preparing a model that is new to four bits, in memory, before it is exported."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fp4rl.export.config import ExportConfig
from fp4rl.export.plan import Plan
from fp4rl.models import Decoder, read_config
from fp4rl.preparation import KL_BY_STAGE, Preparation, PrepareConfig
from fp4rl.preparation.automatic import RESPONSES_A_PROMPT, describe_plan, level_for, repeated, sized
from fp4rl.tasks import Prompt

# On a GPU, as before a run with the default sizes.
_RESPONSES_ON_A_GPU = 25_600


def _planned(config: ExportConfig, plan: Plan, prompts: Sequence[Prompt], out: Path) -> PrepareConfig:
    """A CPU would take hours over a GPU's sizes, so there the export's own --prompts and length decide."""
    responses = config.prompts * RESPONSES_A_PROMPT
    length = config.max_new_tokens
    if plan.device.type == "cuda":
        room = read_config(plan.source.base).max_positions - max(len(prompt.ids) for prompt in prompts)
        responses = max(responses, _RESPONSES_ON_A_GPU)
        length = max(length, min(PrepareConfig.max_new_tokens, room))
    unsized = PrepareConfig(
        model=plan.source.name,
        out=str(out),
        recipe=plan.recipe.name,
        kv_cache=plan.recipe.kv_cache,
        static_scales=False,
        exact=plan.backend.exact,
        weights="packed",
        backend=config.backend,
        device=config.device,
        seed=config.seed,
        max_new_tokens=length,
        save_every=0,
    )
    level = level_for(config.prepare, unsized, plan.source, responses)
    return sized(unsized, level, plan.source, prompts, responses)


def prepared_model(
    config: ExportConfig, plan: Plan, prompts: Sequence[Prompt], notify: Callable[[str], None]
) -> tuple[Decoder, dict[str, Any]]:
    """The model, and the KL after each stage."""
    with tempfile.TemporaryDirectory() as scratch:
        planned = _planned(config, plan, prompts, Path(scratch) / "prepared")
        notify(describe_plan(planned))
        preparation = Preparation(planned, notify, repeated(prompts, planned), saves=False)
        report = preparation.prepare()
    return preparation.student, {
        name: report[name] for name in (*KL_BY_STAGE, "is_compensated", "is_distilled")
    }
