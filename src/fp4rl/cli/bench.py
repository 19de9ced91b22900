"""fp4rl bench"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tyro

from fp4rl.cli.options import JsonFlag, parse, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import say, show_table
from fp4rl.errors import Fp4rlError
from fp4rl.experiments.bench import ROWS, BenchConfig, run_rows


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, BenchConfig):
    """Measure speed beside baselines, on random weights at real shapes or on a real model."""

    names: tyro.conf.Positional[tuple[str, ...]] = ()
    """The rows to measure. By default all of them, with `reasoning` only if there is a --model."""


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


def _comparison(label: str, name: str, result: dict[str, Any]) -> list[str]:
    return _line(label, _shown(name, result["value"]), result.get("ours"), _duration(result.get("baseline")))


def _lines(name: str, result: dict[str, Any]) -> list[list[str]]:
    lines = [_comparison(name, name, result)]
    if "whole_step" in result:
        lines.append(_comparison("  whole step", name, result["whole_step"]))
    for label, key in (("  control", "controls"), ("  larger", "larger")):
        lines += [_line(label, _shown(name, timing["value"]), timing) for timing in result.get(key, ())]
    for peer in result.get("peers", ()):
        against = f"{peer['name']}: failed" if "error" in peer else _duration(peer)
        lines.append(_line("  peer", _shown(name, peer.get("value")), None, against))
    return lines


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "bench", arguments)
    check_writable(options, "json")
    results = {}
    for name, result in run_rows(options.names, options, say):
        results[name] = result
        say(f"{name}: {_shown(name, result['value'])}: {result.get('note', result['meaning'])}")
        if "peers" in result:
            say(f"{name}: {_shown(name, result['against_peer'])}: against vLLM's fastest variant")
        write_json(options.json, results)
    lines = [line for name, result in results.items() for line in _lines(name, result)]
    title = f"On {result['hardware']}, backend {result['backend']}, {options.shapes} shapes"
    show_table(["Row", "Value", "Ours", "Against", "Peak GiB"], lines, title)
    peers = (peer for result in results.values() for peer in result.get("peers", ()))
    if failed := [peer["variant"] for peer in peers if "error" in peer]:
        raise Fp4rlError(f"vLLM failed as {', '.join(failed)}, so it may not have been timed at its best.")
