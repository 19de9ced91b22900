"""Modules that have moved since a release. Their old paths still import."""

import importlib
import sys

_SHARED_KERNELS = (
    "attention attention_backward decoding encoding expert_gradients experts gemm launcher library_attention "
    "logprobs primitives producers quantizers rotary rows tiling transposes"
)
_MOVED = {
    "fp4rl.formats": {"swizzle": "nvfp4"},
    "fp4rl.backends.hopper": {name: f".kernels.{name}" for name in _SHARED_KERNELS.split()},
    "fp4rl.objectives": {"calibration": "triage"},
    "fp4rl.evaluation": {"estimates": "accuracy"},
    "fp4rl.nn": {"adapters": "foreign_modules", "gradients": "product", "siblings": "store"},
    "fp4rl.models": {"storage": "deprecated", "watching": "deprecated"},
    "fp4rl.sampler": {"filters": "choosing"},
    "fp4rl.train": {
        **{name: f"loop.{name}" for name in ("banner", "batch", "clock", "engine", "experience", "inputs")},
        **{"interrupts": "loop.interrupts", "order": "loop.experience", "trainer": "loop.trainer"},
        **{name: f"state.{name}" for name in ("checkpoints", "masters", "optimizer")},
        **{name: f"ranks.{name}" for name in ("estimate", "sharding", "shared_sampler", "world")},
    },
}


def keep_old_paths(package: str) -> None:
    for old, new in _MOVED[package].items():
        module = sys.modules[f"{package}.{old}"] = importlib.import_module(f".{new}", package)
        setattr(sys.modules[package], old, module)
