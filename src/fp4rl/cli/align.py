"""fp4rl align"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fp4rl.cli.options import ConfigFlag, JsonFlag, fields_for, parse_with_file, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import say, show_table
from fp4rl.diagnostics.align import AlignConfig, align_models

_MOST_LISTED = 12


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, ConfigFlag, AlignConfig):
    """Follow the same tokens through sampler and learner, and name the first difference. Exits 1 if there is one."""


def _shown(value: float | None, form: str) -> str:
    return "" if value is None else f"{value:{form}}"


def _show_difference(result: dict[str, Any]) -> None:
    first = result["first_difference"]
    operations = result["operations"]
    where = first.get("note") or (
        f"response {first['response']}, position {first['position']}: "
        f"{first['learner']:.9g} in the learner and {first['sampler']:.9g} in the sampler"
    )
    say(f"First difference: {first['layer']}, {first['operation']}, {first['part']} ({where}).")
    start = max(operations.index(first) - 2, 0)
    show_table(
        ["Layer", "Operation", "Part", "Elements that differ", "Relative difference", "Read from"],
        [
            [
                *(row["layer"], row["operation"], row["part"], f"{row['differing_share']:.3%}"),
                *(_shown(row["relative_difference"], ".2e"), "a replay" if row["replayed"] else "the kernel"),
            ]
            for row in operations[start : start + _MOST_LISTED]
        ],
        "Around it",
    )
    show_table(
        ["Layer", "Relative difference entering it", "Codes that differ", "Experts that differ"],
        [
            [row["layer"], f"{row['relative_difference']:.2e}"]
            + [_shown(row[name], ".2%") for name in ("codes_share", "experts_share")]
            for row in result["by_depth"]
        ],
        f"By depth. The mean |gap| is {result['gap_mean_abs']:.3g}",
    )


def main(arguments: Sequence[str]) -> int:
    options = parse_with_file(Options, AlignConfig, "align", arguments)
    check_writable(options, "json")
    result = align_models(fields_for(AlignConfig, options), say)
    write_json(options.json, result)
    if stale := result["stale_weights"]:
        more = f", and {len(stale) - _MOST_LISTED} more" if len(stale) > _MOST_LISTED else ""
        say(f"Stale in the sampler: {', '.join(stale[:_MOST_LISTED])}{more}.")
    if result["first_difference"]:
        _show_difference(result)
    elif not stale:
        replayed = sum(row["replayed"] for row in result["operations"])
        say(
            f"Aligned: all {len(result['operations'])} results are bit-equal over {result['tokens']} tokens. "
            f"{replayed} of them, which fused kernels do not write, come from a replay."
        )
    return int(not result["aligned"])
