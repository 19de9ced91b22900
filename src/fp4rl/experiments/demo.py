"""A whole run in miniature: warm-start a tiny model on one-digit addition, then train it in W4A4."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp4rl.errors import require_at_least
from fp4rl.train import TrainConfig, WarmStartConfig

_DATA = "arithmetic:0-9"


@dataclass(frozen=True, kw_only=True)
class DemoConfig:
    """Warm-start a tiny model and train it in W4A4. Needs no network and no GPU."""

    out: str = "runs/demo"
    """The run's folder. The warm start goes into its `warmstart` folder."""
    recipe: str = "nvfp4"
    steps: int = 300
    seed: int = 0
    device: str = "cpu"

    def __post_init__(self) -> None:
        require_at_least(self, 1, "steps")

    def warm_start(self) -> WarmStartConfig:
        return WarmStartConfig(
            **self._shared(),
            out=str(Path(self.out) / "warmstart"),
            layers=2,
            width=64,
            lr=3e-3,
            steps=2000,
            target_accuracy=0.25,
            check_every=10,
        )

    def training(self) -> TrainConfig:
        return TrainConfig(
            **self._shared(),
            model=self.warm_start().out,
            out=self.out,
            steps=self.steps,
            prompts_per_step=16,
            group_size=8,
            max_new_tokens=4,
            prepare="none",
            reduction="response",
            lr=5e-4,
            warmup_steps=0,
            decay_steps=0,
            save_every=100,
        )

    def _shared(self) -> dict[str, Any]:
        return {"data": _DATA, "recipe": self.recipe, "seed": self.seed, "device": self.device}


def reward_gain(rows: Sequence[dict[str, Any]]) -> tuple[float, float]:
    """Mean reward over the first and the last tenth of the steps."""
    tenth = max(len(rows) // 10, 1)
    first, last = (sum(row["reward"] for row in part) / tenth for part in (rows[:tenth], rows[-tenth:]))
    return first, last
