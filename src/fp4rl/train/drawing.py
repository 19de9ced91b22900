"""Which prompts each step gets, and what their groups' rewards change about that."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fp4rl.models.files.identity import digest_of
from fp4rl.tasks.data.mixing import DataMix
from fp4rl.tasks.rewards.built_in import GRADERS
from fp4rl.tasks.rewards.weighted_sum import mean_of_known
from fp4rl.train.config import TrainConfig
from fp4rl.train.inputs import Inputs
from fp4rl.train.step import Sample


def has_signal(group: Sequence[Sample]) -> bool:
    return any(sample.advantage for sample in group)


def _is_right(sample: Sample) -> bool:
    """Of several rewards, the grader decides, or else the first. A sum would let a reward for the format do so."""
    graded = [reward for name, reward in sample.rewards.items() if name in GRADERS]
    deciding = [*graded, *sample.rewards.values(), sample.reward][0]
    return deciding >= 1


class Drawing:
    """All ranks see all rewards, so each keeps the same state by itself."""

    def __init__(self, config: TrainConfig, inputs: Inputs) -> None:
        self._config = config
        self._names = list(inputs.source_sizes)
        sizes = list(inputs.source_sizes.values())
        self._ends = np.cumsum(sizes)
        self.order = DataMix(sizes, config.seed, config.data_weights, inputs.progress.data_position)
        # With --allow-changes, a stored state may be of other prompts or shares, and the mix then starts anew.
        pools = sizes if config.data_weights else sum(sizes)
        self._key = digest_of(
            [inputs.record["data_fingerprint"], pools, list(map(float, config.data_weights))]
        )
        if inputs.progress.data_mix.get("key") == self._key:
            self.order.restore(inputs.progress.data_mix, config.skip_solved)
        self._rewards: dict[str, list[float]] = defaultdict(list)

    def observe(self, drawn: Sequence[int], groups: Sequence[Sequence[Sample]]) -> None:
        sources = np.searchsorted(self._ends, drawn, side="right")
        for index, source, group in zip(drawn, sources, groups, strict=True):
            self._rewards[self._names[source]] += [sample.reward for sample in group]
            if self._config.skip_solved:
                self.order.observe(index, all(map(_is_right, group)) and not has_signal(group))

    def take_metrics(self) -> dict[str, Any]:
        """Of the groups since the last call. A source that had none has no reward."""
        metrics: dict[str, Any] = {}
        if len(self._names) > 1:
            for name in filter(self._rewards.__contains__, self._names):
                metrics[f"source_reward/{name}"] = mean_of_known(self._rewards[name])
        if self._config.skip_solved:
            metrics["prompts_skipped"] = self.order.skipped
        self._rewards.clear()
        self.order.skipped = 0
        return metrics

    def state(self) -> dict[str, Any]:
        """For a checkpoint. It is empty where the position says all."""
        if self._config.data_weights or self._config.skip_solved:
            return {"key": self._key} | self.order.state()
        return {}
