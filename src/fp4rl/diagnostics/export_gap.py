"""Whether a gap arises because the sampler serves an export, which computes in another recipe than the learner."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp4rl.diagnostics.evidence import Evidence
from fp4rl.diagnostics.findings import USUAL_GAP, Finding, Precision, find_causes
from fp4rl.diagnostics.logprob_files import read_rollouts
from fp4rl.diagnostics.served import EXPERTS_IN_W4A16, WITH_W8A8, in_nvfp4_layers

_LEAST_TOKENS = 20
_MOST_LEFT = 0.7
_PRECISIONS: dict[str, Precision] = {
    "BF16": "bf16",
    "W4A16": "w4a16",
    "W4A4": "w4a4",
    EXPERTS_IN_W4A16: "w4a4",
}


class Rescored(NamedTuple):
    """The sampler's file again, with the log-probs of an engine's arithmetic in the learner's place."""

    computes: str
    path: Path
    of_export: bool = False
    """Whether the weights were read from an export. If not, they are the learner's."""

    @property
    def precision(self) -> Precision:
        precision = _PRECISIONS[in_nvfp4_layers(self.computes)]
        return "w4a8" if precision == "w4a16" and self.computes.endswith(WITH_W8A8) else precision

    def describe(self) -> str:
        scales = " with static scales" if self.computes.startswith("W4A4") else ""
        weights = "the export" if self.of_export else "the same weights"
        return f"{weights} in {self.computes}{scales}"


class Trial(NamedTuple):
    rescored: Rescored
    evidence: Evidence
    from_learner: float
    """The mean distance of its log-probs from the learner's."""

    @property
    def gap(self) -> float:
        return self.evidence.size_by_position.mean


def _distance(first: Path, second: Path, fields: Sequence[str]) -> float:
    """The mean distance between the learner's log-probs in two copies of one file."""
    others = {rollout.row: rollout for rollout in read_rollouts(second, fields)}
    total = 0.0
    count = 0
    for one in read_rollouts(first, fields):
        if other := others.get(one.row):
            both = one.mask & other.mask
            total += float(np.abs(one.learner - other.learner)[both].sum())
            count += int(both.sum())
    return total / max(count, 1)


class ExportGap:
    """Compares the sampler with each arithmetic. The first of `rescored` has the learner's weights alone."""

    def __init__(
        self, path: Path, evidence: Evidence, rescored: Sequence[Rescored], fields: Sequence[str]
    ) -> None:
        self._evidence = evidence
        self._fields = fields
        self._gap = evidence.size_by_position.mean
        self.trials = [
            Trial(each, Evidence(read_rollouts(each.path, fields)), _distance(path, each.path, fields))
            for each in rescored
        ]
        self._closest = min(self.trials, key=lambda trial: trial.gap)

    @property
    def is_explained(self) -> bool:
        """A smaller gap is not enough: a sampler that rounds activations in its own way is also nearer to W4A16
        than to the learner. But it then lies as far from W4A16 as the learner does."""
        sizes = self._closest.evidence.size_by_position
        if sizes.count.sum() < _LEAST_TOKENS:
            return False
        return sizes.mean + 3 * sizes.standard_error < _MOST_LEFT * min(self._gap, self._closest.from_learner)

    def _other_weights(self) -> Finding | None:
        if not self._closest.rescored.of_export:
            return None
        own = self.trials[0].rescored
        exported = next(trial.rescored for trial in self.trials if trial.rescored.of_export)
        distance = _distance(own.path, exported.path, self._fields)
        if distance <= USUAL_GAP["w4a16"]:
            return None
        return Finding(
            "stale",
            "The sampler serves the export, but that holds other weights than the learner: with BF16 activations "
            f"their log-probs are {distance:.3g} apart. It was made from another step or recipe, or merged in four "
            "bits. Export the model again.",
            ("precision",),
        )

    def _other_recipe(self) -> Finding:
        return Finding(
            "export",
            "The sampler computes in another recipe than the learner, as an engine that serves an export does. "
            f"Against {self._closest.rescored.describe()} and a BF16 cache, the mean |gap| falls from {self._gap:.3g} "
            f"to {self._closest.gap:.3g}. Engines run W4A8 as W4A16. They run W4A4 with static scales on Blackwell, "
            "and as W4A16 on earlier cards. This is expected: `fp4rl export` prints it as the conversion error.",
        )

    def findings(self, precision: Precision) -> list[Finding]:
        """In place of find_causes(). Other faults are sought in what the recipe leaves of the gap."""
        own_precision = self._closest.rescored.precision
        if self.is_explained:
            rest = find_causes(self._closest.evidence, own_precision if precision == "unknown" else precision)
            first = self._other_weights() or self._other_recipe()
            return [first, *(finding for finding in rest if finding.kind != first.kind)]
        if self._closest.gap < self._gap:
            # A temperature can outweigh the recipe, and it shows most clearly without the learner's rounding.
            against_closest = find_causes(self._closest.evidence, own_precision)
            if any(finding.kind == "temperature" for finding in against_closest):
                return against_closest
        return find_causes(self._evidence, precision)

    def table(self) -> list[dict[str, Any]]:
        return [
            {
                "computes": trial.rescored.computes,
                "of_export": trial.rescored.of_export,
                "gap_mean_abs": trial.gap,
            }
            for trial in self.trials
        ]

    def notes(self) -> list[str]:
        tried = [trial for trial in self.trials if trial.from_learner > 0]
        if self.is_explained or not self._gap or not tried:
            return []
        gaps = ", and ".join(f"{trial.gap:.3g} against {trial.rescored.describe()}" for trial in tried)
        return [f"An export's arithmetic alone does not explain the gap: its mean size is {gaps}."]
