"""fp4rl bench"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tyro

from fp4rl.cli.options import JsonFlag, parse, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import say, show_table
from fp4rl.experiments.bench import ROWS, BenchConfig, run_rows


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, BenchConfig):
    """Measure speed beside baselines, on random weights at real shapes."""

    names: tyro.conf.Positional[tuple[str, ...]] = ()
    """The rows to measure. By default, all of them."""


def _duration(timing: dict[str, Any] | None) -> str:
    if timing is None:
        return ""
    seconds = timing["seconds"]
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{timing['name']}: {seconds * factor:.3g} {unit} ±{timing['spread'] / 2:.1%}"


def _shown(name: str, value: float | None) -> str:
    if value is None:
        return "not measured"
    if not ROWS[name].is_speedup:
        return f"{value:.4g}"
    return f"{value:.2f}×" + (" (slower)" if value < 1 else "")


def _line(label: str, value: str, timing: dict[str, Any] | None, against: str = "") -> list[str]:
    return [label, value, _duration(timing), against, f"{timing['peak_memory_gib']:.1f}" if timing else ""]


def _lines(name: str, result: dict[str, Any]) -> list[list[str]]:
    return [
        _line(name, _shown(name, result["value"]), result.get("ours"), _duration(result.get("baseline"))),
        *(_line("  control", _shown(name, c["value"]), c) for c in result.get("controls", ())),
        *(_line("  larger", _shown(name, step["value"]), step) for step in result.get("larger", ())),
    ]


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "bench", arguments)
    check_writable(options, "json")
    results = {}
    for name, result in run_rows(options.names or list(ROWS), options):
        results[name] = result
        say(f"{name}: {_shown(name, result['value'])}: {result.get('note', result['meaning'])}")
        write_json(options.json, results)
    lines = [line for name, result in results.items() for line in _lines(name, result)]
    title = f"On {result['hardware']}, backend {result['backend']}, {options.shapes} shapes"
    show_table(["Row", "Value", "Ours", "Against", "Peak GiB"], lines, title)
