"""fp4rl profile"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fp4rl.cli.options import (
    ConfigFlag,
    JsonFlag,
    fields_for,
    file_settings,
    parse,
    write_json,
)
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import say, show_table
from fp4rl.experiments.profile import ProfileConfig, profile
from fp4rl.experiments.trace import KINDS
from fp4rl.runs.folder import PHASES


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, ConfigFlag, ProfileConfig):
    """Split a step's time by phase and by kind of kernel, beside another recipe's. No run is written."""


def _show_trace(traced: dict[str, dict[str, float]]) -> None:
    lines = [
        [
            *(name, f"{phase['seconds']:.3f}"),
            *(f"{phase[kind] / phase['seconds']:.0%}" for kind in (*KINDS, "idle")),
            *(f"{phase[count]:,.0f}" for count in ("kernels", "launches", "host_syncs")),
        ]
        for name, phase in traced.items()
    ]
    shares = ("Quantization", "GEMM", "Attention", "Other", "Idle")
    title = (
        "One traced step, which tracing slows down. Quantization includes the norms and SwiGLU fused with it"
    )
    show_table(["Phase", "Seconds", *shares, "Kernels", "Launches", "Host syncs"], lines, title)


def _line(arm: dict[str, Any]) -> list[str]:
    times = (f"{arm['seconds'][name]:.3f}" for name in (*PHASES, "step"))
    return [arm["recipe"] + ("" if arm["exact"] else ", not exact"), *times, f"{arm['peak_memory_gib']:.2f}"]


def main(arguments: Sequence[str]) -> None:
    # A training file's folder and length are not the profile's.
    defaults = {k: v for k, v in file_settings(ProfileConfig, arguments).items() if k not in ("out", "steps")}
    options = parse(Options, "profile", arguments, defaults)
    check_writable(options, "json", "trace")
    result = profile(fields_for(ProfileConfig, options), say)
    write_json(options.json, result)
    show_table(
        ["Recipe", "Rollout", "Reward", "Scoring and update", "Quantize and sync", "Step", "Peak GiB"],
        [_line(result[arm]) for arm in ("ours", "against") if arm in result],
        f"Mean seconds over {options.steps} steps on {result['hardware']}: {result['ours']['arithmetic']}",
    )
    _show_trace(result["ours"]["traced"])
    if result["hardware"].startswith("CPU"):
        say(
            "On a CPU, kernels are backend operations, idle is the Python between them, and nothing is launched."
        )
    if speedup := result.get("speedup"):
        change = f"{speedup:.2f}× faster" if speedup >= 1 else f"{1 / speedup:.2f}× slower"
        say(f"A step in {options.recipe} is {change} than in {options.against}.")
