"""fp4rl mismatch"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from fp4rl.cli.options import ConfigFlag, JsonFlag, fields_for, parse_with_file, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import follow, say, show_table, with_interval
from fp4rl.diagnostics.mismatch import Mismatch, MismatchConfig
from fp4rl.runs.reproducibility import hardware_name


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, ConfigFlag, MismatchConfig):
    """Measure the gap between learners and samplers of several precisions, on real responses."""


def _show(rows: Sequence[dict[str, Any]], title: str) -> None:
    has_experts = "routing_flip_rate" in rows[0]
    headers = ["Comparison", "Learner", "Sampler", "Cache", "Mean |gap|", "Max", "Learner's KL from BF16"]
    lines = [
        [
            *(row["group"], row["learner"], row["sampler"], row["kv_cache"].upper()),
            with_interval(row["gap_mean_abs"], row["gap_mean_abs_interval"], ".4f"),
            f"{row['gap_max_abs']:.2f}",
            with_interval(row["kl_from_bf16"], row["kl_from_bf16_interval"], ".3f"),
            *([f"{row['routing_flip_rate']:.1%}"] if has_experts else []),
        ]
        for row in rows
    ]
    if has_experts:
        headers.append("Routing flips")
    show_table(headers, lines, title)


def _progress_line(row: dict[str, Any]) -> str:
    return f"{row['group']}: {row['learner']} / {row['sampler']}: {row['gap_mean_abs']:.4f}"


def main(arguments: Sequence[str]) -> None:
    options = parse_with_file(Options, MismatchConfig, "mismatch", arguments)
    check_writable(options, "json")
    mismatch = Mismatch(fields_for(MismatchConfig, options), say)
    hardware = hardware_name(mismatch.device)
    about = {"model": options.model, "hardware": hardware, "backend": mismatch.backend.name}
    say(f"On {about['hardware']}: {mismatch.backend.arithmetic(mismatch.recipe)}")
    results: dict[str, Any] = about | {
        "rows": follow("Measuring", mismatch.rows(), 0, len(mismatch.pairings), _progress_line)
    }
    write_json(options.json, results)
    _show(
        results["rows"], f"{len(mismatch.probe.requests)} responses a row, with 95% intervals over responses"
    )
    say(
        "The first row is the floor that ordinary kernels set. A zero gap is not zero damage: read the KL too."
    )
    if options.sensitive:
        found = results["sensitive"] = mismatch.sensitive_layers()
        write_json(options.json, results)
        shares = [(layer["name"], f"{layer['share_of_harm']:.1%}") for layer in found["layers"]]
        show_table(["Layer", "Estimated share of the KL"], shares, "The layers most worth keeping in BF16")
        _show(
            [found["row"]], f"Measured with those in BF16, {found['share_of_weights']:.1%} of the projections"
        )
        say("For a --config file:", yaml.safe_dump({"recipe": found["recipe"]}, sort_keys=False))
