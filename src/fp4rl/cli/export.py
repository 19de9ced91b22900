"""fp4rl export"""

import dataclasses
from collections.abc import Sequence

import tyro

from fp4rl.cli.inherited import settings_of_run
from fp4rl.cli.options import JsonFlag, check_writable, fields_for, parse, write_json
from fp4rl.cli.terminal import say, show_table
from fp4rl.export import ExportConfig, export_model
from fp4rl.tasks import PromptSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, ExportConfig):
    """Write a run or a model in NVFP4, GGUF or BF16, load it back, and print what the conversion changed."""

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
    say(f"Wrote {options.out}: {options.format}, from the recipe {record['recipe']['name']}.")
    cells = ("{cards}", "{computes}", "{gap_mean_abs:.4g}", "{gap_max_abs:.3g}")
    show_table(
        ["Card", "Computes", "Mean |gap|", "Largest"],
        [[cell.format_map(row) for cell in cells] for row in record["served"]],
        "Conversion error, the gap of the export as loaded back from the model as trained, over "
        f"{record['checked_tokens']} tokens",
    )
    say(
        "That is measured with our kernels. An engine's own add their rounding, which `fp4rl diagnose` measures."
    )
    if options.format == "gguf" and record["served"][0]["computes"] != "BF16":
        say(
            "llama.cpp also rounds activations: to 8 bits on a CPU. Its GPU builds have never run our exports."
        )
    elif record["recipe"]["activation"]["format"] in ("fp8", "mxfp8"):
        say(
            "No engine reads 8-bit activations beside these weights, so the export leaves activations in BF16."
        )
    if len(record["served"]) > 1:
        say("Cards before Blackwell have no FP4 cores, so vLLM and SGLang leave activations in BF16 there.")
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
