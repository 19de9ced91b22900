"""fp4rl prepare"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from fp4rl.cli.dry_run import dry_preparation
from fp4rl.cli.options import ConfigFlag, JsonFlag, fields_for, parse_with_file, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import progress_bar, say, show_table
from fp4rl.preparation import KL_BY_STAGE, Preparation, PrepareConfig, Tick

_WORTH_SPARING = 0.85
_STEP_LINE = "step {step:>4}  KL {kl_to_teacher:.4f}  grad {grad_norm:.3g}  {time_step:.2f} s"


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, ConfigFlag, PrepareConfig):
    """Turn a pretrained model into a good 4-bit start: calibrate it, and distil it from itself."""

    dry_run: bool = False
    """Print the resolved settings, the stages and a memory estimate, and do not prepare."""
    card_gib: float = 79.0
    """The memory that --dry-run estimates for. An 80 GB H100 has 79 GiB."""


def watch_preparation(ticks: Iterator[Tick]) -> None:
    with progress_bar() as bar:
        task = bar.add_task("")
        shown = ""
        for stage, done, total, row in ticks:
            if stage != shown:
                shown = stage
                bar.reset(task, description=stage, total=total)
            bar.update(task, completed=done)
            if row and (done == 1 or done % max(total // 10, 1) == 0):
                say(_STEP_LINE.format_map(row))


def run_preparation(preparation: Preparation) -> int:
    """Returns the exit status."""
    say(*preparation.describe())
    watch_preparation(preparation.run())
    return 0 if preparation.stop_signal is None else 128 + preparation.stop_signal


def _show(report: dict[str, Any]) -> None:
    names = [name for name in KL_BY_STAGE if report[name] is not None]
    undone = [f"kl_{stage}" for stage in ("compensated", "distilled") if not report[f"is_{stage}"]]
    show_table(
        ["Stage", "KL a token"],
        [
            (name, f"{report[name]:.4g} (undone)" if name in undone else f"{report[name]:.4g}")
            for name in names
        ],
        f"From the BF16 model, on {report['held_out_tokens']:,} tokens of its responses to held-out prompts",
    )
    # Sparing costs memory, so a slight gain is not worth a word.
    if not report["projections"] or report["kl_spared"] > _WORTH_SPARING * report["kl_calibrated"]:
        return
    show_table(
        ["Projection", "Estimated share of the KL", "Share of the weights"],
        [
            (p["name"], f"{p['share_of_kl']:.1%}", f"{p['share_of_weights']:.1%}")
            for p in report["projections"]
        ],
        "The projections that cost most after calibration",
    )
    say(
        "By kind: "
        + ", ".join(f"{kind} {share:.0%}" for kind, share in report["share_of_kl_by_kind"].items()),
        f"Sparing those listed takes kl_calibrated from {report['kl_calibrated']:.4g} to {report['kl_spared']:.4g}. "
        "For the --config file of prepare and train:",
        yaml.safe_dump({"recipe": report["sparing_recipe"]}, sort_keys=False),
    )


def main(arguments: Sequence[str]) -> int:
    options = parse_with_file(Options, PrepareConfig, "prepare", arguments)
    check_writable(options, "json")
    config = fields_for(PrepareConfig, options)
    if options.dry_run:
        write_json(options.json, dry_preparation(config, options.card_gib))
        return 0
    preparation = Preparation(config, say)
    if status := run_preparation(preparation):
        return status
    write_json(options.json, preparation.report)
    _show(preparation.report)
    say(
        f"The prepared model is in {options.out}. Give it to `fp4rl train` as --model, and it brings its recipe."
    )
    return 0
