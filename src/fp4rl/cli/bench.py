"""fp4rl bench"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tyro

from fp4rl.cli.options import check_writable, parse, write_json
from fp4rl.cli.terminal import say, show_table
from fp4rl.experiments.bench import ROWS, BenchConfig, run_rows

_SHARES = ("sync", "exact-cost")


@dataclass(frozen=True, kw_only=True)
class Options(BenchConfig):
    """Measure speed beside baselines, on random weights at real shapes."""

    names: tyro.conf.Positional[tuple[str, ...]] = ()
    """The rows to measure. By default, all of them."""
    json: str | None = None
    """Also write the results to this file."""


def _duration(timing: dict[str, Any]) -> str:
    seconds = timing["seconds"]
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{timing['name']}: {seconds * factor:.3g} {unit} ±{timing['spread'] / 2:.1%}"


def _lines(name: str, result: dict[str, Any]) -> list[list[str]]:
    value = result["value"]
    shown = f"{value:.3g}" if name in _SHARES else f"{value:.2f}×" + (" (slower)" if value < 1 else "")
    return [
        [
            name,
            shown,
            _duration(result["ours"]),
            _duration(result["baseline"]),
            f"{result['ours']['peak_memory_gib']:.1f}",
        ],
        *(
            ["  control", f"{c['value']:.2f}×", _duration(c), "", f"{c['peak_memory_gib']:.1f}"]
            for c in result.get("controls", ())
        ),
        *(
            ["  variant", f"{r['against_loop']:.2f}×", _duration(r), "the loop", ""]
            for r in result.get("ladder", ())
        ),
    ]


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "bench", arguments)
    check_writable("json", options.json)
    results = {}
    for name, result in run_rows(options.names or list(ROWS), options):
        results[name] = result
        say(f"{name}: {result['value']:.3g}, {result['meaning']}")
        write_json(options.json, results)
    lines = [line for name, result in results.items() for line in _lines(name, result)]
    show_table(
        ["Row", "Value", "Ours", "Against", "Peak GiB"],
        lines,
        f"On {result['hardware']}, {options.shapes} shapes",
    )
