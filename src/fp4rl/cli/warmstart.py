"""fp4rl warmstart"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fp4rl.cli.options import ConfigFlag, fields_for, parse_with_file
from fp4rl.cli.terminal import follow, say
from fp4rl.train import WarmStart, WarmStartConfig


@dataclass(frozen=True, kw_only=True)
class Options(ConfigFlag, WarmStartConfig):
    """Train on solutions or conversations, and write a Hugging Face folder. Without --model, start a small Qwen3."""


def run_warm_start(config: WarmStartConfig) -> None:
    def line(row: dict[str, Any]) -> str | None:
        if row["step"] % config.check_every and row["step"] not in (1, config.steps):
            return None
        accuracy = f"  accuracy {row['accuracy']:.3f}" if "accuracy" in row else ""
        return f"step {row['step']:>4}  loss {row['loss']:.4f}  grad {row['grad_norm']:.3g}{accuracy}"

    warm_start = WarmStart(config, say)
    say(*warm_start.describe())
    follow("Warm start", warm_start.run(), 0, config.steps, line)
    say(f"The warm-started model is in {config.out}")


def main(arguments: Sequence[str]) -> None:
    options = parse_with_file(Options, WarmStartConfig, "warmstart", arguments)
    run_warm_start(fields_for(WarmStartConfig, options))
