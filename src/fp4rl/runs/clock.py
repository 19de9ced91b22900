"""Wall time by phase."""

import contextlib
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    units_in_a_gib = 2**30 if sys.platform == "darwin" else 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_in_a_gib


def reset_peak_memory() -> None:
    """A CPU's peak can be reset on Linux alone."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.phases: dict[str, float] = defaultdict(float)
        self._start = self._now()

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._now()
        with torch.profiler.record_function(f"fp4rl.{name}"):
            yield
            self.phases[name] += self._now() - start

    def elapsed(self) -> float:
        return self._now() - self._start

    def times(self) -> dict[str, float]:
        """Each phase's seconds, and as time_step all that has passed."""
        times = {f"time_{name}": seconds for name, seconds in self.phases.items()}
        times["time_step"] = self.elapsed()
        return times
