"""fp4rl doctor"""

import dataclasses
from collections.abc import Sequence

import torch

from fp4rl.backends import BackendName, default_device, get_backend
from fp4rl.backends.gpu_faults import UnusableGpuError
from fp4rl.cli.options import JsonFlag, parse, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import say, show_table
from fp4rl.diagnostics.doctor import RecipeCheck, check_recipe, missing_pieces
from fp4rl.recipes import get_recipe, recipe_names
from fp4rl.runs.reproducibility import hardware_name, versions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(JsonFlag):
    """Say which backend each recipe gets here, check it, and list what is missing. Exits 1 if a check fails."""

    backend: BackendName = "auto"
    device: str = "auto"


def _outcome(check: RecipeCheck) -> str:
    if check.fault:
        return f"FAILED: {check.fault}"
    return "ok, gap 0" if check.exact else f"ok, gap {check.gap_max_abs:.2g} (needs --no-exact)"


def _usable_hardware(options: Options) -> tuple[torch.device, BackendName, str | None]:
    """What was asked for. If the GPU cannot be used, what is left to check, and the fault."""
    try:
        device = default_device(options.device)
    except UnusableGpuError as fault:
        return torch.device("cpu"), "reference", str(fault)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        get_backend(options.backend, device, options.backend != "blackwell")
    except UnusableGpuError as fault:
        return device, "reference", str(fault)
    return device, options.backend, None


def main(arguments: Sequence[str]) -> int:
    options = parse(Options, "doctor", arguments)
    check_writable(options, "json")
    device, backend, gpu_fault = _usable_hardware(options)
    say(f"Device: {hardware_name(device)}")
    say(", ".join(f"{name} {version}" for name, version in versions().items()))
    checks = [check_recipe(get_recipe(name), backend, device) for name in recipe_names()]
    lines = [(check.recipe, check.backend, check.arithmetic, _outcome(check)) for check in checks]
    show_table(["Recipe", "Backend", "Arithmetic", "Self-check"], lines)
    missing = missing_pieces(device)
    say(*(f"Not available: {name}: {reason}." for name, reason in missing.items()))
    if gpu_fault:
        say(f"FAILED: {gpu_fault}")
    about = {
        "hardware": hardware_name(device),
        "versions": versions(),
        "missing": missing,
        "gpu_fault": gpu_fault,
    }
    write_json(options.json, about | {"recipes": [dataclasses.asdict(check) for check in checks]})
    return 1 if gpu_fault or any(check.fault for check in checks) else 0
