"""Files of log-probs from any trainer: a row for each response, in JSONL or parquet."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp4rl.errors import UsageError, require, require_choice
from fp4rl.objectives.statistics import Floats
from fp4rl.runs.folder import ROLLOUTS
from fp4rl.tasks.columns import lookup
from fp4rl.tasks.files import explained_read_errors, jsonl_rows, parquet_rows

FIELDS = {
    "learner_logprobs": ("trainer_logprobs", "train_logprobs", "old_log_probs", "old_per_token_logps"),
    "sampler_logprobs": (
        "rollout_logprobs",
        "rollout_log_probs",
        "inference_logprobs",
        "sampling_per_token_logps",
    ),
    "advantage": ("advantages",),
    "mask": ("response_mask", "completion_mask", "loss_mask"),
    "step": ("global_step",),
    "weight_version": (),
    "token_ids": ("completion_ids", "response_ids"),
    "tokens": (),
}
"""Our name for each field, and the others that are found without being mapped."""

# Some kernels round a certain token's log-prob to a little above zero.
_MOST_ABOVE_ZERO = 1e-3
_LEAST_LOGPROB = -1e30
_PARQUET_ROWS = 64


class Rollout(NamedTuple):
    """Masked tokens hold zeros."""

    row: int
    learner: Floats
    sampler: Floats
    mask: np.ndarray
    advantage: float | None
    step: int | None
    lag: int | None
    """How many syncs the sampler's weights were behind."""
    tokens: Sequence[Any] | None
    """Texts or ids."""


def field_names(pairs: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """From OURS=THEIRS pairs to the names to look for. `learner` and `sampler` are short for the two lists."""
    names = {ours: (ours, *others) for ours, others in FIELDS.items()}
    for pair in pairs:
        ours, _, theirs = pair.partition("=")
        require(bool(theirs), "fields", pair, "have the form OURS=THEIRS, such as learner_logprobs=logp")
        ours = f"{ours}_logprobs" if ours in ("learner", "sampler") else ours
        require_choice("a name in fields", ours, FIELDS)
        names[ours] = (theirs,)
    return names


def _numbers(name: str, values: Any) -> Floats:
    if not isinstance(values, list) or not set(map(type, values)) <= {float, int, bool, type(None)}:
        raise UsageError(f"{name} is {values!r:.60}, but must be a list of numbers, one for each token")
    try:
        return np.array(values, dtype=np.float64)
    except OverflowError:
        raise UsageError(f"{name} holds a number that is too large") from None


def _checked_logprobs(name: str, values: Floats, mask: np.ndarray) -> Floats:
    values = np.where(mask, values, 0)
    if len(broken := np.flatnonzero(~(np.isfinite(values) & (values > _LEAST_LOGPROB)))):
        raise UsageError(
            f"{name} holds {len(broken)} NaN, null or infinite values, the first at position {broken[0]}. "
            "Fix what wrote them, or give a mask if they are padding"
        )
    if len(values) and values.max() > _MOST_ABOVE_ZERO:
        are_shares = values.max() <= 1 and values.min() >= 0
        likely = "They look like probabilities: take their logarithm" if are_shares else ""
        raise UsageError(
            f"{name} holds {values.max():.4g} at position {values.argmax()}, but a log-prob is never above 0. "
            + (likely or "They may be logits, or losses")
        )
    return values


def _advantage(value: Any, mask: np.ndarray) -> float | None:
    if value is None:
        return None
    values = _numbers("advantage", value if isinstance(value, list) else [value])
    values = values[mask] if len(values) == len(mask) > 1 else values
    if not np.isfinite(values).all():
        raise UsageError("its advantage is NaN, null or infinite")
    return float(values.mean()) if len(values) else 0.0


def _rollout(number: int, row: dict[str, Any], names: Mapping[str, tuple[str, ...]]) -> Rollout:
    found = {ours: next((value for _, value in lookup(row, theirs)), None) for ours, theirs in names.items()}
    lists = {}
    for name in ("learner_logprobs", "sampler_logprobs"):
        if found[name] is None and not any(row.get(theirs) == [] for theirs in names[name]):
            raise UsageError(
                f"it has no {names[name][0]}. Its fields are: {', '.join(row)}. Add --fields {name}=YOURS"
            )
        lists[name] = _numbers(name, [] if found[name] is None else found[name])
    if found["mask"] is not None:
        lists["mask"] = _numbers("mask", found["mask"])
    if len({len(values) for values in lists.values()}) > 1:
        lengths = " and ".join(f"{name} has {len(values)}" for name, values in lists.items())
        raise UsageError(
            f"{lengths} values, but their lengths must be equal. One may include the prompt or EOS"
        )
    mask = lists.pop("mask", np.ones(len(lists["learner_logprobs"]))) > 0
    learner, sampler = (_checked_logprobs(name, values, mask) for name, values in lists.items())
    step, version = (found[name] if type(found[name]) is int else None for name in ("step", "weight_version"))
    lag = None if step is None or version is None else step - 1 - version
    tokens = found["tokens"] or found["token_ids"]
    tokens = tokens if isinstance(tokens, list) and len(tokens) == len(mask) else None
    return Rollout(number, learner, sampler, mask, _advantage(found["advantage"], mask), step, lag, tokens)


def rollouts_file(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_dir() and not (path / ROLLOUTS).exists():
        raise UsageError(
            f"{path} holds no {ROLLOUTS}. Train with --save-rollouts, or name a file of log-probs."
        )
    return path / ROLLOUTS if path.is_dir() else path


def read_rollouts(path: Path, fields: Sequence[str] = (), may_be_growing: bool = False) -> Iterator[Rollout]:
    """Rows count from 1. If `may_be_growing`, a last line without its end is not read."""
    names = field_names(fields)
    is_parquet = path.suffix.lower() == ".parquet"
    with explained_read_errors(path):
        for number, row in (
            parquet_rows(path, _PARQUET_ROWS) if is_parquet else jsonl_rows(path, False, may_be_growing)
        ):
            try:
                rollout = _rollout(number, row, names)
            except UsageError as error:
                raise UsageError(f"{path}, row {number}: {error}.") from None
            if rollout.mask.any():
                yield rollout
