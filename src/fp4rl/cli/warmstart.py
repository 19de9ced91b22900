"""fp4rl warmstart"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fp4rl.cli.inherited import resumed_folder, with_one_length
from fp4rl.cli.options import ConfigFlag, fields_for, file_settings, parse, typed_names
from fp4rl.cli.terminal import follow, say
from fp4rl.train import WarmStart, WarmStartConfig
from fp4rl.train.warmstart.record import run_within, stored_settings


@dataclass(frozen=True, kw_only=True)
class Options(ConfigFlag, WarmStartConfig):
    """Train on solutions or conversations, and write a Hugging Face folder. Without --model, start a small Qwen3."""


def run_warm_start(warm_start: WarmStart) -> int:
    """Returns the exit status."""
    config = warm_start.config

    def line(row: dict[str, Any]) -> str | None:
        checks = "".join(f"  {name} {row[name]:.3f}" for name in row if name == "accuracy" or "loss/" in name)
        if not checks and row["step"] % config.check_every and row["step"] not in (1, config.steps):
            return None
        return f"step {row['step']:>4}  loss {row['loss']:.4f}  grad {row['grad_norm']:.3g}{checks}"

    say(*warm_start.describe())
    follow("Warm start", warm_start.run(), warm_start.progress.step, config.steps, line)
    if warm_start.stop_signal is not None:
        return 128 + warm_start.stop_signal
    say(f"The warm-started model is in {config.out}")
    return 0


def main(arguments: Sequence[str]) -> int:
    defaults = file_settings(WarmStartConfig, arguments)
    out = resumed_folder(arguments, defaults)
    stored = stored_settings(run_within(out)) if out and run_within(out).holds_warm_start() else {}
    defaults = with_one_length(stored, defaults, set(typed_names(arguments)))
    options = parse(Options, "warmstart", arguments, defaults)
    return run_warm_start(WarmStart(fields_for(WarmStartConfig, options), say))
