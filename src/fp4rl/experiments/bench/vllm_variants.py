"""The ways in which vLLM is set up as a peer."""

import importlib.util
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from fp4rl.errors import UsageError

VariantName = Literal["plain", "ngram", "suffix", "flashinfer"]


class Variant(NamedTuple):
    description: str
    package: str = "vllm"
    """What must be installed."""
    speculation: dict[str, Any] | None = None
    attention: str = "FLASH_ATTN"


VARIANTS: dict[VariantName, Variant] = {
    "plain": Variant("no drafts"),
    # Matches of a single token give almost every sequence a draft, and only such even batches run as one graph.
    "ngram": Variant(
        "n-gram drafts",
        speculation={
            "method": "ngram_gpu",
            "num_speculative_tokens": 3,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 4,
        },
    ),
    "suffix": Variant("suffix drafts", "arctic_inference", {"method": "suffix", "num_speculative_tokens": 8}),
    "flashinfer": Variant("FlashInfer's attention, no drafts", "flashinfer", attention="FLASHINFER"),
}

STAY_LOCAL = {
    # Without this, vLLM finds its address by aiming a socket at a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # Otherwise vLLM asks NVIDIA's server for kernels. Those for Hopper are compiled on the spot.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
}


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def chosen_variants(asked: tuple[VariantName, ...]) -> list[VariantName]:
    """Those that were asked for, or else all that are installed."""
    for package in ("vllm", *(VARIANTS[name].package for name in asked)):
        if not _is_installed(package):
            raise UsageError(
                f"--peer vllm needs the module {package}, which is not installed. Install it beside fp4rl."
            )
    return list(dict.fromkeys(asked)) or [name for name in VARIANTS if _is_installed(VARIANTS[name].package)]


def engine_arguments(name: VariantName, device: torch.device) -> dict[str, Any]:
    """For vllm.LLM, whatever the model. A CPU has no FP8 and no graphs, so a run there only shows that it works."""
    variant = VARIANTS[name]
    speculation = variant.speculation
    arguments = {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "generation_config": "vllm",
        # The counts of preemptions and accepted drafts come from these.
        "disable_log_stats": False,
        # With a cache of a given size, this is only the share of memory that must be free at the start.
        "gpu_memory_utilization": 0.01,
    }
    if device.type != "cuda":
        if speculation:
            speculation = speculation | {"method": speculation["method"].removesuffix("_gpu")}
        return arguments | {"speculative_config": speculation, "enforce_eager": True}
    return arguments | {
        "speculative_config": speculation,
        "quantization": "fp8",
        "kv_cache_dtype": "fp8",
        "attention_backend": variant.attention,
        "enable_flashinfer_autotune": variant.package == "flashinfer",
        # DeltaNet's other prefill kernel needs one more compiler. Decoding is the same with both.
        "gdn_prefill_backend": "triton",
    }


def engine_environment(name: VariantName, device: torch.device, routes_evenly: bool) -> dict[str, str]:
    environment = {"VLLM_LOGGING_LEVEL": "WARNING"} | os.environ | STAY_LOCAL
    # That setting of the allocator is our own command's, and not vLLM's choice.
    environment.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    caches = Path(environment.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
    environment |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        # It serves only top-k and top-p, and would be compiled at the start all the same.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        # Engines that start together would write the same compiled files.
        "VLLM_CACHE_ROOT": str(caches / f"fp4rl-bench-{name}"),
    }
    if routes_evenly:
        environment["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] = "uniform_random"
    if device.index:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = (
            visible.split(",")[device.index] if visible else str(device.index)
        )
    return environment
