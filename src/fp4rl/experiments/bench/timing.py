"""Timing, and checking what was timed."""

import contextlib
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends.graphs import capturing
from fp4rl.backends.memory import return_unused_memory
from fp4rl.errors import Fp4rlError
from fp4rl.runs.clock import peak_memory_gib, reset_peak_memory


@dataclass(frozen=True)
class Timing:
    name: str
    runs: Sequence[float]
    """Seconds."""
    peak_memory_gib: float
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return statistics.median(self.runs)

    def report(self) -> dict[str, Any]:
        spread = (max(self.runs) - min(self.runs)) / self.seconds
        summary = {"name": self.name, "seconds": self.seconds, "spread": spread, "runs": len(self.runs)}
        return summary | {"peak_memory_gib": self.peak_memory_gib} | self.details


def speedup(ours: Timing, baseline: Timing, controls: Sequence[Timing] = ()) -> dict[str, Any]:
    listed = [control.report() | {"value": baseline.seconds / control.seconds} for control in controls]
    row = {"value": baseline.seconds / ours.seconds, "ours": ours.report(), "baseline": baseline.report()}
    return row | ({"controls": listed} if listed else {})


def release_memory() -> None:
    return_unused_memory()
    reset_peak_memory()


def _as_graph(work: Callable[[], object]) -> Callable[[], object]:
    with capturing() as graph:
        work()
    return graph.replay


def time_alternately(
    works: Mapping[str, Callable[[], object]],
    device: torch.device,
    calls: int = 5,
    rounds: int = 7,
    graph: bool = False,
) -> list[Timing]:
    """Seconds for one call of each. They take turns, so that a card that heats up slows them alike."""
    on_gpu = device.type == "cuda"
    peaks = {}
    for name, work in works.items():
        release_memory()
        work()
        peaks[name] = peak_memory_gib(device)
    if graph and on_gpu:
        works = {name: _as_graph(work) for name, work in works.items()}
    runs: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            work()
            if on_gpu:
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            runs[name].append((time.perf_counter() - start) / calls)
    return [Timing(name, runs[name], peaks[name]) for name in works]


@contextlib.contextmanager
def watching_gpu(device: torch.device) -> Iterator[list[float]]:
    """Gives a list that afterwards holds samples of the share of time in which a kernel ran. A CPU has none."""
    shares: list[float] = []
    if device.type != "cuda":
        yield shares
        return
    card = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with subprocess.Popen(["nvidia-smi", card, *query], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield shares
        finally:
            watcher.send_signal(signal.SIGINT)
        # A partitioned card reports no number.
        shares += [int(word) / 100 for word in watcher.communicate()[0].split() if word.isdigit()]


def check(holds: object, fault: str) -> None:
    if not holds:
        raise Fp4rlError(f"the benchmark's outputs are wrong, so its time means nothing: {fault}.")


def check_close(actual: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    error = float((actual.double() - expected.double()).norm() / expected.double().norm())
    check(error < tolerance, f"{what} is off by {error:.2g}, where {tolerance:.2g} is allowed")
