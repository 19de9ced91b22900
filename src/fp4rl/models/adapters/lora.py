"""Which projections get adapters, and of what size."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from fp4rl.errors import UsageError, require, require_choice, suggestion
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.naming import projection_names, projection_spans
from fp4rl.nn import QuantizedLayer
from fp4rl.nn.adapter import Adapter, Shared

ExpertAdapters = Literal["shared", "separate"]
DEFAULT_ALPHA = 32.0
_MOST_RANK = 1024
_ALL = ("all", "all-linear")


@dataclass(frozen=True)
class LoRA:
    """The update is B·A times alpha / rank."""

    rank: int
    alpha: float | None = None
    targets: tuple[str, ...] = ()
    """Whole parts of projections' names, such as `q_proj`, `mlp` or `layers.3.self_attn`. Empty means all."""
    experts: ExpertAdapters = "shared"

    def __post_init__(self) -> None:
        is_rank = type(self.rank) is int and 1 <= self.rank <= _MOST_RANK
        require(is_rank, "lora_rank", self.rank, f"be from 1 to {_MOST_RANK}")
        require(self.alpha is None or 0 < self.alpha < math.inf, "lora_alpha", self.alpha, "be above 0")
        require_choice("lora_experts", self.experts, get_args(ExpertAdapters))

    @property
    def scale(self) -> float:
        return (self.alpha or DEFAULT_ALPHA) / self.rank

    def chosen(self, config: ModelConfig) -> list[str]:
        """The names of the projections' parts that it targets."""
        names = [part for module in config.projections for part in projection_names(config, module)]
        if not self.targets:
            return names
        found: set[str] = set()
        for target in self.targets:
            matches = [name for name in names if target in _ALL or f".{target}." in f".{name}."]
            if not matches:
                words = sorted(
                    {word for name in names for word in name.partition(".layers.")[2].split(".")[1:]}
                )
                raise UsageError(
                    f"lora_targets names {target!r}, but no projection of this model has that in its name. "
                    f"They have: {', '.join(words)}.{suggestion(target, words)}"
                )
            found.update(matches)
        return [name for name in names if name in found]


def adapted_spans(config: ModelConfig, module: str, chosen: list[str]) -> dict[tuple[str, ...], range]:
    """The rows that each pair of factors updates, by the names of the parts that it stands for."""
    linear = config.projections[module]
    spans = projection_spans(config, module)
    targeted = [part for part in spans if part in chosen]
    if linear.experts and targeted:
        if len(targeted) < len(spans):
            raise UsageError(
                f"an adapter on {targeted[0]} needs one on both gate_proj and up_proj: neither PEFT nor a "
                "serving engine takes experts with one alone."
            )
        if linear.has_stacked_adapter:
            return {tuple(spans): range(linear.outputs)}
    return {(part,): spans[part] for part in targeted}


def empty_adapters(
    config: ModelConfig, layers: dict[str, QuantizedLayer], lora: LoRA, device: object
) -> dict[str, Adapter]:
    """All zeros, by layer. Shared experts have in common the two factors that touch the residual stream."""
    chosen = lora.chosen(config)
    adapters = {}
    for name, layer in layers.items():
        linear = config.projections[name]
        shared: Shared = None
        if linear.experts and lora.experts == "shared":
            shared = "b" if linear.writes_stream else "a"
        if spans := list(adapted_spans(config, name, chosen).values()):
            adapters[name] = Adapter(layer.weight.shape, spans, lora.rank, lora.scale, shared, device)
    return adapters
