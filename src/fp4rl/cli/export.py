"""fp4rl export"""

import dataclasses
from collections.abc import Sequence

import tyro

from fp4rl.cli.inherited import settings_of_run
from fp4rl.cli.options import JsonFlag, check_writable, fields_for, parse, write_json
from fp4rl.cli.terminal import say
from fp4rl.export import ExportConfig, export_model
from fp4rl.tasks import PromptSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, ExportConfig):
    """Write a run or a model as an NVFP4 or BF16 checkpoint, load it back, and print what the conversion changed."""

    source: tyro.conf.Positional[str | None] = None
    """A run's folder, a model's folder or a hub id."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "export", arguments)
    source = options.source or options.model
    inherited = {} if options.data else settings_of_run(source, {"data", *PromptSettings.__annotations__})
    options = parse(Options, "export", arguments, inherited | {"model": source})
    check_writable("json", options.json, [options.data or ""])
    record = export_model(fields_for(ExportConfig, options), say)
    write_json(options.json, record)
    say(
        f"Wrote {options.out}: {options.format}, from the recipe {record['recipe']['name']}.",
        f"Conversion error, the gap of the export as loaded back from the model as trained: mean "
        f"{record['gap_mean_abs']:.4g}, max {record['gap_max_abs']:.3g}, over {record['checked_tokens']} tokens.",
    )
    if record["calibration_tokens"]:
        same = "" if options.merge else "The weights are the same. "
        say(f"{same}Activations have static scales, from {record['calibration_tokens']} tokens.")
    if record.get("adapter") == "apart":
        say(f"Serve {options.out}/base with the adapter in {options.out}/adapter.")
    elif record.get("update_kept") is not None:
        say(
            f"Merging kept {record['update_kept']:.0%} of the adapter's update, and added rounding noise of "
            f"{record['update_noise']:.2f} times its size. Without --merge, all of it is kept."
        )
