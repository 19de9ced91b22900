"""What a benchmark run is asked to measure, and at which sizes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fp4rl.backends import BackendName, default_device, get_backend
from fp4rl.backends.memory import free_bytes
from fp4rl.errors import UsageError, require_at_least, require_setting
from fp4rl.experiments.bench.vllm_variants import VariantName, chosen_variants
from fp4rl.models import ModelConfig
from fp4rl.models.architecture.presets import (
    QWEN3_4B,
    QWEN3_5_4B,
    QWEN3_5_35B_A3B,
    QWEN3_30B_A3B,
    QWEN3_32B,
    SMOLLM2_135M,
    SMOLLM2_360M,
    SMOLLM3_3B,
    TINY_HYBRID_SHAPE,
    TINY_SHAPE,
)
from fp4rl.recipes import get_recipe


class Workload(NamedTuple):
    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int


class Sizes(NamedTuple):
    dense: dict[str, Any]
    moe: dict[str, Any]
    step: Workload
    update: Workload
    rollout_moe: Workload
    layer_tokens: int
    sequence_tokens: int
    large_dense: dict[str, Any]
    step_lora: Workload
    step_lora_moe: Workload
    lora_memory: Workload
    serve: Workload
    small: dict[str, Any]
    rollout_small: Workload
    tail: dict[str, Any]
    decode_tail: Workload
    hybrid: dict[str, Any]
    hybrid_moe: dict[str, Any]
    reasoning: Workload
    """Its prompts have the data's lengths, and its responses may end early."""


_TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_TINY_MOE = QWEN3_30B_A3B | TINY_SHAPE | _TINY_EXPERTS
_TINY_HYBRIDS: dict[str, Any] = {
    "hybrid": QWEN3_5_4B | TINY_HYBRID_SHAPE,
    "hybrid_moe": QWEN3_5_35B_A3B
    | TINY_HYBRID_SHAPE
    | _TINY_EXPERTS
    | {"shared_expert_intermediate_size": 32},
}


def _small_sizes(dense: dict[str, Any], work: Workload) -> Sizes:
    tokens = work.prompts * work.group_size * work.new_tokens
    singles = work._replace(prompts=work.prompts * work.group_size, group_size=1)
    sizes: dict[str, Any] = dict.fromkeys(Sizes._fields, work) | dict.fromkeys(
        ("dense", "large_dense", "small", "tail"), dense
    )
    sizes |= {"moe": _TINY_MOE, "layer_tokens": tokens, "sequence_tokens": tokens // 4}
    sizes |= {"serve": singles, "decode_tail": singles}
    return Sizes(**sizes | _TINY_HYBRIDS)


SIZES = {
    "qwen3": Sizes(
        QWEN3_4B,
        QWEN3_30B_A3B,
        step=Workload(8, 16, 128, 1024),
        update=Workload(4, 16, 128, 1024),
        rollout_moe=Workload(2, 16, 128, 512),
        layer_tokens=16384,
        sequence_tokens=4096,
        large_dense=QWEN3_32B,
        step_lora=Workload(4, 8, 128, 1024),
        step_lora_moe=Workload(4, 16, 128, 1024),
        lora_memory=Workload(1, 8, 128, 1024),
        serve=Workload(64, 1, 128, 1024),
        small=SMOLLM2_360M,
        rollout_small=Workload(16, 16, 128, 256),
        tail=SMOLLM3_3B,
        # The context is 8,192 tokens halfway through the timed ones.
        decode_tail=Workload(4, 1, 8048, 256),
        hybrid=QWEN3_5_4B,
        hybrid_moe=QWEN3_5_35B_A3B,
        reasoning=Workload(16, 8, 0, 16384),
    ),
    "smollm2-135m": _small_sizes(SMOLLM2_135M, Workload(4, 8, 64, 32)),
    "tiny": _small_sizes(QWEN3_4B | TINY_SHAPE, Workload(2, 4, 8, 8)),
}


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    shapes: Literal["qwen3", "smollm2-135m", "tiny"] = "qwen3"
    """`qwen3` is each row's real model, and needs an 80 GB card. `tiny` only shows that a row runs."""
    model: str | None = None
    """For the row `reasoning`: a Hugging Face folder or hub id."""
    data: str | None = None
    """For the row `reasoning`: a file of problems."""
    peer: Literal["vllm"] | None = None
    """Also time this engine's rollouts, in the rows `reasoning`, `rollout`, `rollout-moe` and `rollout-hybrid`."""
    peer_variants: tuple[VariantName, ...] = ()
    """The peer's set-ups to time. By default all that are installed. Those with drafts run on real weights only."""
    recipe: str | None = None
    """Our recipe, if not each row's own."""
    max_new_tokens: int | None = None
    """The responses' length, if not each row's own."""
    repeats: int = 2
    """Timed runs of each rollout and update, after a warm-up."""
    controls: bool = True
    """Also time BF16 with an FP8 cache, the fp8 recipe, and a 4-bit cache."""
    backend: BackendName = "auto"
    """For all quantized arms. BF16 baselines always get the card's own, which is its fastest."""
    device: str = "auto"

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_new_tokens", "repeats")
        get_recipe(self.recipe or "bf16")
        require_setting(self, "peer_variants", self.peer or not self.peer_variants, "come with --peer vllm")


class Session:
    def __init__(self, config: BenchConfig, notify: Callable[[str], None]) -> None:
        self.config = config
        self.notify = notify
        """Gets each figure as soon as it is measured."""
        self.peer_variants = chosen_variants(config.peer_variants) if config.peer else []
        self.seeds = range(2, config.repeats + 2)
        """Of the timed rollouts' random prompts."""
        self.sizes = SIZES[config.shapes]
        self.device = default_device(config.device)
        if config.shapes == "qwen3" and (self.device.type != "cuda" or free_bytes(self.device) < 72 << 30):
            raise UsageError(
                "shapes is 'qwen3', but those need a free GPU with 80 GB. Use --shapes smollm2-135m or --shapes tiny."
            )
        self.backend = get_backend(config.backend, self.device)
        self.dense, self.moe = (ModelConfig.from_dict(shape) for shape in (self.sizes.dense, self.sizes.moe))
        self.measured: dict[object, Any] = {}
        self.cleanup = contextlib.ExitStack()

    def recipe(self, own: str = "nvfp4-hopper-fast") -> str:
        return self.config.recipe or own

    def workload(self, own: Workload) -> Workload:
        return own._replace(new_tokens=self.config.max_new_tokens or own.new_tokens)
