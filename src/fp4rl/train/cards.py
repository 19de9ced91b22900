"""What a run's model card says. A warm start's shares its parts."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fp4rl.diagnostics.cards import Origin, Stage, code, data_name, model_name
from fp4rl.errors import UsageError
from fp4rl.models.settings import ModelSettings
from fp4rl.policy import Policy
from fp4rl.runs import RunFolder
from fp4rl.tasks.data.fingerprints import set_names
from fp4rl.tasks.rewards.weighted_sum import mean_of_known
from fp4rl.train.config import TrainConfig

Rows = Sequence[Mapping[str, Any]]


def stored_origin(run: RunFolder, config: ModelSettings) -> Origin:
    """As it was when the run began, since its model may have changed or gone. An older record has only its name."""
    stored = run.read_config().get("origin")
    if stored is None:
        # That may be a relative path, which must not pass for a hub id.
        return Origin(model_name(str(Path(config.model or config.adapter or "").absolute())))
    names = {field.name for field in dataclasses.fields(Origin)}
    if not isinstance(stored, dict) or stored.keys() != names:
        raise UsageError(f"origin in {run.path / 'config.json'} is damaged. Remove that entry.")
    return Origin(**stored)


def _known(rows: Rows, name: str) -> list[float]:
    return [row[name] for row in rows if isinstance(row.get(name), int | float) and math.isfinite(row[name])]


def trend(rows: Rows, name: str) -> str:
    values = _known(rows, name)
    if len(values) < 2:
        return "".join(f"{value:.3f}" for value in values)
    tenth = max(len(values) // 10, 1)
    first, last = mean_of_known(values[:tenth]), mean_of_known(values[-tenth:])
    return f"{first:.3f} in the first tenth of the steps, and {last:.3f} in the last"


def held_out_scores(rows: Rows, sources: Sequence[str], metric: str) -> str:
    """Only a score of the last step describes these weights."""
    scores = []
    for source, name in set_names(sources).items():
        before = _known(rows, f"start_{metric}/{name}")
        for after in _known(rows[-1:], f"{metric}/{name}"):
            start = f" (at the start {before[0]:.3f})" if before else ""
            scores.append(f"{after:.3f} on {data_name(source)}{start}")
    return "; ".join(scores)


def describe_adapters(policy: Policy) -> str:
    return f"LoRA of rank {policy.model.lora.rank}" if policy.model.lora else ""


def run_stage(
    config: TrainConfig,
    origin: Origin,
    rewards: Sequence[str],
    policy: Policy,
    step: int,
    rows: Rows,
    is_best: bool,
) -> Stage:
    """`rows` end with `step`."""
    by_reward = any(name.startswith("reward/") for row in rows[-1:] for name in row)
    gaps = _known(rows, "gap_max_abs")
    facts = {
        "Adapters": describe_adapters(policy),
        "Preparation": "" if config.prepare == "none" else config.prepare,
        "Steps": f"{step:,}, each with {config.group_size} responses to {config.prompts_per_step} prompts",
        "Chosen": "as the step with the best held-out score, so that score is optimistic" if is_best else "",
        "Loss": code(config.loss.rpartition(":")[2]),
        "Learning rate": f"{config.lr:g}",
        "Reward": ", ".join(code(name.rpartition(":")[2]) for name in rewards),
        "Teacher": model_name(config.teacher) if config.teacher else "",
        "Mean reward in training": trend(rows, "reward"),
        "KL to the teacher": trend(rows, "kl_to_teacher"),
        "Held-out reward" if by_reward else "Held-out accuracy": held_out_scores(
            rows, config.eval_data, "accuracy"
        ),
        "Largest gap between the sampler's and the learner's log-probs": f"{max(gaps):.3g}" if gaps else "",
    }
    return Stage("Reinforcement learning", origin, policy.sampler_model.recipe, config.data, facts)
