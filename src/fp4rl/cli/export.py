"""fp4rl export"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tyro

from fp4rl.cli.inherited import settings_of_run
from fp4rl.cli.options import JsonFlag, fields_for, parse, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import say, show_table
from fp4rl.diagnostics.served import WITH_W8A8, in_nvfp4_layers
from fp4rl.export import ExportConfig, export_model
from fp4rl.tasks import PromptSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, ExportConfig):
    """Write a run or a model in NVFP4, GGUF or BF16, load it back, and print what the conversion changed."""

    source: tyro.conf.Positional[str | None] = None
    """A run's folder, a model's folder or a hub id."""
    # One value, so that the source may follow it.
    data: str | None = None
    """Prompts for calibrating and checking. A run's own are the default.
    W4A4 needs some, unless it was trained with --static-scales."""


def _explanations(record: Mapping[str, Any]) -> Iterator[str]:
    has_fp8_layers = record["served"][0]["computes"].endswith(WITH_W8A8)
    computes = in_nvfp4_layers(record["served"][0]["computes"])
    yield "Those are our kernels' figures. An engine's add their own rounding, which `fp4rl diagnose` measures."
    if computes.startswith("W4A4"):
        if "experts" in computes:
            yield "With an adapter beside the base, vLLM leaves the experts' activations in BF16 on every card."
        yield "Cards before Blackwell have no FP4 cores, so vLLM and SGLang run W4A4 as W4A16 there."
        if tokens := record["calibration_tokens"]:
            yield (
                f"W4A4's activations have static scales, from {tokens} tokens. A model that is trained with "
                "--static-scales brings its own, and converts without error."
            )
        else:
            yield "W4A4's activations have the static scales that they were trained with."
    elif computes == "W4A16" and record["format"] == "gguf":
        yield "On a CPU, llama.cpp rounds activations to 8 bits. Its GPU builds have never run our exports."
    elif computes == "W4A16" and record["recipe"]["activation"]["format"] != "bf16":
        yield "Neither vLLM nor SGLang reads NVFP4 weights with 8-bit activations, so this export is W4A16."
    if has_fp8_layers:
        yield "Ampere has no FP8 cores, so the FP8 layers' activations stay in BF16 there."
        if record["format"] == "modelopt" and record["calibration_tokens"]:
            yield "On other cards, FP8 layers with one weight scale have static activation scales in this format."
    if record["format"] == "modelopt":
        yield "This format is for vLLM and SGLang. transformers refuses it, and reads --format bf16."


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "export", arguments)
    source = options.source or options.model
    inherited = {} if options.data else settings_of_run(source, {"data", *PromptSettings.__annotations__})
    data = inherited.pop("data", options.data)
    options = dataclasses.replace(
        parse(Options, "export", arguments, inherited | {"model": source}), data=data
    )
    check_writable(options, "json")
    record = export_model(fields_for(ExportConfig, options), say)
    write_json(options.json, record)
    say(f"Wrote {options.out}: {record['format']}, from the recipe {record['recipe']['name']}.")
    cells = ("{cards}", "{computes}", "{gap_mean_abs:.4g}", "{gap_max_abs:.3g}")
    show_table(
        ["Card", "Computes", "Mean |gap|", "Largest"],
        [[cell.format_map(row) for cell in cells] for row in record["served"]],
        "Conversion error, the gap of the export as loaded back from the model as trained, over "
        f"{record['checked_tokens']} tokens",
    )
    say(*_explanations(record))
    if record.get("adapter") == "apart":
        say(f"Serve {options.out}/base with the adapter in {options.out}/adapter.")
    elif record.get("update_kept") is not None:
        say(
            f"Merging kept {record['update_kept']:.0%} of the adapter's update, and added rounding noise of "
            f"{record['update_noise']:.2f} times its size. Without --merge, all of it is kept."
        )
