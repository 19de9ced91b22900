"""Splitting a Chrome trace by phase and by kind of work."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from fp4rl.models import Decoder

KINDS = ("quantization", "gemm", "attention", "other")
_OPERATIONS = {
    "quantization": ("quantize", "quantize_columns", "transpose", "dequantize", "expand"),
    "gemm": (
        "matmul",
        "side_product",
        "add_product",
        "shrink",
        "add_adapter",
        "input_gradient",
        "weight_gradient",
    ),
    "attention": ("attend", "attend_backward", "attend_cached"),
}
_KERNELS = {
    "attention": r"_(full_pass|decoding|query_gradient|key_gradient)_kernel|flash|fmha|sdpa|attention",
    "quantization": r"quantize|_(amax|transpose|expand|caching)_kernel",
    "gemm": r"gemm|nvjet|cutlass|cublas|xmma|_(expert_gradient|grouped)_kernel",
}
# Norms and SwiGLU write their results quantized, in one kernel that cannot be split.
_PRODUCERS, _PRODUCER_KERNELS = ("norm", "swiglu"), r"_(norm|swiglu)_kernel"
_DEVICE_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")

Event = dict[str, Any]


class Labeller:
    """Marks each backend operation in the trace. On a CPU there are no kernels to go by."""

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self.inner = model.backend

    def attached(self) -> AbstractContextManager[None]:
        return self.model.using(self)

    def __getattr__(self, name: str) -> Any:
        operation: Callable[..., Any] = getattr(self.inner, name)
        if not callable(operation):
            return operation

        def labelled(*arguments: Any, **options: Any) -> Any:
            with torch.profiler.record_function(f"fp4rl.op.{name}"):
                return operation(*arguments, **options)

        return labelled


def _kind(event: Event, is_quantized: bool) -> str:
    name = event["name"]
    if event["cat"] in _DEVICE_EVENTS:
        is_producer = bool(re.search(_PRODUCER_KERNELS, name))
        kind = next(
            (kind for kind, pattern in _KERNELS.items() if re.search(pattern, name, re.IGNORECASE)), "other"
        )
    else:
        is_producer = name.removeprefix("fp4rl.op.") in _PRODUCERS
        kind = next(
            (kind for kind, names in _OPERATIONS.items() if name.removeprefix("fp4rl.op.") in names), "other"
        )
    return "quantization" if is_producer and is_quantized else kind


def _outermost(events: Sequence[Event]) -> list[Event]:
    kept: list[Event] = []
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if not kept or event["ts"] + event["dur"] > kept[-1]["ts"] + kept[-1]["dur"]:
            kept.append(event)
    return kept


def split_trace(events: Sequence[Event], is_quantized: bool) -> dict[str, dict[str, float]]:
    """Seconds by phase and kind, with counts. `idle` is a GPU waiting, or on a CPU the Python between operations."""
    spans = [event for event in events if event.get("ph") == "X"]
    marks = [event for event in spans if event.get("cat") == "user_annotation"]
    labels = [event for event in marks if event["name"].startswith("fp4rl.op.")]
    phases = sorted(
        (e for e in marks if re.fullmatch(r"fp4rl\.\w+", e["name"])), key=lambda event: event["ts"]
    )
    work = [event for event in spans if event.get("cat") in _DEVICE_EVENTS]
    operations = [e for e in spans if e.get("cat") == "cpu_op" and e["name"].startswith("aten::")]
    work = work or _outermost(labels + operations)
    starts = [phase["ts"] for phase in phases]
    sums = {phase["name"]: defaultdict[str, float](int) for phase in phases}

    def add(event: Event, name: str, amount: float) -> None:
        phase = phases[max(bisect.bisect_right(starts, event["ts"]) - 1, 0)]
        if phase["ts"] <= event["ts"] <= phase["ts"] + phase["dur"]:
            sums[phase["name"]][name] += amount

    for phase in phases:
        add(phase, "seconds", phase["dur"] / 1e6)
    for event in work:
        add(event, _kind(event, is_quantized), event["dur"] / 1e6)
        add(event, "kernels", 1)
    for event in (event for event in spans if event.get("cat") in ("cuda_runtime", "cuda_driver")):
        add(event, "launches", "Launch" in event["name"])
        add(event, "host_syncs", "Synchronize" in event["name"])
    return {
        name.removeprefix("fp4rl."): {
            key: total[key] for key in ("seconds", *KINDS, "kernels", "launches", "host_syncs")
        }
        | {"idle": max(total["seconds"] - sum(total[kind] for kind in KINDS), 0.0)}
        for name, total in sums.items()
    }
