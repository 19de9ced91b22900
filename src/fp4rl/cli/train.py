"""fp4rl train"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fp4rl.cli.dry_run import dry_run
from fp4rl.cli.inherited import code_flags, resumed_folder, with_one_length
from fp4rl.cli.options import (
    ConfigFlag,
    fields_for,
    file_settings,
    parse,
    show_grouped_help,
    typed_names,
    write_json,
)
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.prepare import watch_preparation
from fp4rl.cli.terminal import follow, say
from fp4rl.errors import UsageError, require_setting
from fp4rl.models.settings import LoRASettings
from fp4rl.objectives import LossSettings
from fp4rl.policy.optimizer import OptimizerSettings
from fp4rl.runs import RunFolder
from fp4rl.tasks import PromptSettings
from fp4rl.tasks.rewards.settings import DialogueSettings, RewardSettings
from fp4rl.train import TrainConfig, Trainer
from fp4rl.train.best import start_score
from fp4rl.train.config import AUTOMATIC, FIRST_DEFAULTS
from fp4rl.train.memory_check import NotEnoughMemoryError, advice
from fp4rl.train.preparing import PreparationStoppedError
from fp4rl.train.record import stored_settings, would_alter

_GROUPS = {
    "start_here": [
        "model",
        "data",
        "out",
        "recipe",
        "prepare",
        "steps",
        "lr",
        "reward",
        "config",
        "resume",
        "dry_run",
    ],
    "data": ["data_weights", "epochs", "skip_solved"],
    "sampling": [
        "prompts_per_step",
        "group_size",
        "max_new_tokens",
        "temperature",
        "top_p",
        "top_k",
        "seed",
        "speculate",
    ],
    "prompt": list(PromptSettings.__annotations__),
    "dialogue": list(DialogueSettings.__annotations__),
    "reward": [
        *RewardSettings.__annotations__,
        "baseline",
        "scale_advantages",
        "resample_rounds",
        "overlong_penalty",
        "mask_truncated",
    ],
    "adapters": [*LoRASettings.__annotations__, "adapter", "allow_other_base"],
    "teacher": ["teacher", "teacher_weight", "teacher_kl"],
    "loss": [
        "loss",
        "reduction",
        "reduction_length",
        "clip_low",
        "clip_high",
        "cispo_cap",
        "kl_weight",
        "entropy_weight",
    ],
    "correction": list(LossSettings.__annotations__),
    "optimizer": ["warmup_steps", "decay_steps", *OptimizerSettings.__annotations__, "updates_per_rollout"],
    "precision": ["static_scales", "sampler_recipe", "sampler_noise", "kv_cache", "exact", "routing_replay"],
    "memory": ["weights", "micro_batch_tokens", "recompute", "max_batch", "cache_tokens"],
    "hardware": ["backend", "device", "rank_timeout"],
    "evaluation": ["eval_data", "eval_every", "eval_samples", "eval_temperature", "keep_best"],
    "saving": [
        "save_every",
        "keep_checkpoints",
        "save_rollouts",
        "layer_stats_every",
        "sinks",
        "resume_if_exists",
        "allow_changes",
    ],
    "dry_run": ["ranks", "card_gib", "json"],
}


@dataclass(frozen=True, kw_only=True)
class Options(ConfigFlag, TrainConfig):
    """Train a language model with GRPO."""

    dry_run: bool = False
    """Print the resolved settings, the stop ids and a memory estimate, and do not train."""
    ranks: tuple[int, ...] = (1,)
    """The numbers of GPUs that --dry-run estimates for."""
    card_gib: float = 79.0
    """The memory of each. An 80 GB H100 has 79 GiB."""
    json: str | None = None
    """With --dry-run, also write what it prints to this file."""


def step_line(row: dict[str, Any]) -> str:
    means = [name for name in row if name.startswith(("reward/", "start_reward/"))]
    means = means or [name for name in row if name.startswith(("accuracy/", "start_accuracy/"))]
    accuracies = "".join(
        f"  {name} {row[name]:.3f}" for name in [*(n for n in row if n.startswith("rewards/")), *means]
    )
    reward = "" if "kl_to_teacher" in row and math.isnan(row["reward"]) else f"reward {row['reward']:.3f}  "
    turns = f"turns {row['turns']:.1f}  " if "turns" in row else ""
    teacher = f"KL to teacher {row['kl_to_teacher']:.3g}  " if "kl_to_teacher" in row else ""
    return (
        f"step {row['step']:>4}  {reward}{teacher}"
        f"gap {row['gap_mean_abs']:.3g} (max {row['gap_max_abs']:.3g})  "
        f"entropy {row['entropy']:.3f}  grad {row['grad_norm']:.3g}  length {row['response_length']:.1f}  "
        f"truncated {row['truncated_share']:.0%}  signal {row['groups_with_signal']}/{row['groups_sampled']}  "
        f"{turns}{row['time_step']:.2f} s{accuracies}"
    )


def run_training(config: TrainConfig) -> tuple[Trainer, list[dict[str, Any]]]:
    trainer = Trainer(config, say, watch=watch_preparation)
    if not trainer.world.is_writer:
        return trainer, trainer.train()
    say(*trainer.describe())
    rows = follow("Training", trainer.run(), trainer.progress.step, trainer.config.steps, step_line)
    if not exit_status(trainer):
        say(f"The trained {trainer.result.name} is in {trainer.result}")
    if (best := trainer.best) and best.step:
        say(f"The best step, {best.step}, has the held-out score {best.score:.3f}, and is in {best.place}")
        start = start_score(trainer.folder, trainer.inputs.eval_prompts)
        if start is not None and start > best.score:
            say(f"The model scored higher before training: {start:.3f}.")
    return trainer, rows


def exit_status(trainer: Trainer) -> int:
    if trainer.stop_signal is not None:
        return 128 + trainer.stop_signal
    return 1 if trainer.no_signal_cause else 0


def _command(arguments: Sequence[str]) -> list[str]:
    """As typed, but without the flags of a dry run."""
    kept = ["fp4rl", "train"]
    is_dropped = False
    for word in arguments:
        for name in typed_names([word]):
            is_dropped = name in ("dry_run", *_GROUPS["dry_run"])
        if not is_dropped:
            kept.append(word)
    return kept


def main(arguments: Sequence[str]) -> int:
    if "-h" in arguments or "--help" in arguments:
        show_grouped_help(Options, "train", _GROUPS)
    defaults = file_settings(TrainConfig, arguments)
    out = resumed_folder(arguments, defaults)
    stored: dict[str, Any] = {}
    flags = set(typed_names(arguments))
    if out and RunFolder(out).exists():
        stored = stored_settings(RunFolder(out))
        if code := code_flags({name: stored[name] for name in stored.keys() - flags - defaults.keys()}):
            say(f"Resuming runs the code that the run names: {code}")
    options = parse(Options, "train", arguments, with_one_length(stored, defaults, flags))
    config = fields_for(TrainConfig, options)
    if stored and not config.allow_changes:
        # Here the run's own values are the defaults, so one that differs was typed, and must not give way to them.
        for name in FIRST_DEFAULTS.keys() - AUTOMATIC.keys():
            if (typed := getattr(config, name)) != stored[name]:
                raise would_alter([f"{name} was {stored[name]!r} and is now {typed!r}"])
    require_setting(options, "ranks", min(options.ranks, default=0) >= 1, "each be at least 1")
    if options.dry_run:
        check_writable(options, "json")
        write_json(options.json, dry_run(config, options.ranks, options.card_gib, _command(arguments)))
        return 0
    require_setting(
        options, "ranks", options.ranks == (1,), "come with --dry-run. To train on several, use torchrun"
    )
    require_setting(options, "json", options.json is None, "come with --dry-run. A run writes metrics.jsonl")
    try:
        trainer, _ = run_training(config)
    except PreparationStoppedError as stop:
        return 128 + stop.stop_signal
    except NotEnoughMemoryError as error:
        raise UsageError(f"{error.fault} {advice(error.changes, _command(arguments))}") from None
    trainer.world.close()
    return exit_status(trainer)
