"""Files of log-probs from any trainer: a row for each response, in JSONL or parquet."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp4rl.errors import UsageError, require, require_choice, suggestion
from fp4rl.objectives.statistics import Floats
from fp4rl.runs.folder import ROLLOUTS
from fp4rl.tasks.data.cells import lookup
from fp4rl.tasks.data.files import explained_read_errors, jsonl_rows, parquet_rows

_RESPONSE_MASK = "sample_loss_mask"
FIELDS = {
    "learner_logprobs": (
        "trainer_logprobs",
        "train_logprobs",
        "old_log_probs",
        "old_per_token_logps",
        "prev_logprobs",
        "log_probs",
    ),
    "sampler_logprobs": (
        "rollout_logprobs",
        "rollout_log_probs",
        "inference_logprobs",
        "sampling_per_token_logps",
        "generation_logprobs",
    ),
    "advantage": ("advantages",),
    "mask": (
        "response_mask",
        "completion_mask",
        "loss_mask",
        "loss_masks",
        "local_loss_mask",
        "token_loss_mask",
        "tool_mask",
        "env_mask",
        "action_mask",
        _RESPONSE_MASK,
    ),
    "step": ("global_step",),
    "weight_version": (),
    "token_ids": ("completion_ids", "response_ids"),
    "tokens": (),
    "prompt_ids": ("prompt_token_ids",),
}
"""Our name for each field, and the others that are found without being mapped."""

# Some kernels round a certain token's log-prob to a little above zero.
_MOST_ABOVE_ZERO = 1e-3
_LEAST_LOGPROB = -1e30
_PARQUET_ROWS = 64
_UNEQUAL = "values, but their lengths must be equal. One may include the prompt or EOS"

# No sampled token is this unlikely.
_SENTINELS_FROM = -999.0
# torch's index for "ignore".
_IGNORE_INDEX = -100.0
# A run of exact zeros of this length is made up, if the other side has a log-prob below this in it. Top-p makes
# zeros too, but only for tokens that the learner gives a probability of at least p.
_IMPLAUSIBLE_RUNS = ((4, -2.5), (16, -0.7), (32, -0.25))
_LEAST_WHOLE_RESPONSE = 8
_NOT_CERTAIN = -5e-3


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
    masks: tuple[str, ...] = ()
    """The names of those that were applied."""
    placeholders: int = 0


@dataclass
class LeftOut:
    """Filled while a file is read."""

    masks: dict[str, None] = field(default_factory=dict)
    placeholders: int = 0


def field_names(pairs: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """From OURS=THEIRS pairs to the names to look for. `learner` and `sampler` are short for the two lists."""
    names = {ours: (ours, *others) for ours, others in FIELDS.items()}
    mapped = set[str]()
    for pair in pairs:
        ours, _, theirs = pair.partition("=")
        require(bool(theirs), "fields", pair, "have the form OURS=THEIRS, such as learner_logprobs=logp")
        ours = f"{ours}_logprobs" if ours in ("learner", "sampler") else ours
        require_choice("a name in fields", ours, FIELDS)
        # Masks add up, but replace the usual ones.
        if ours == "mask" and ours in mapped:
            names[ours] += (theirs,)
        else:
            names[ours] = (theirs,)
        mapped.add(ours)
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
    is_sound = np.isfinite(values) & (values > _LEAST_LOGPROB)
    broken = np.flatnonzero(~is_sound)
    if len(broken):
        raise UsageError(
            f"{name} holds {len(broken)} NaN, null or infinite values, the first at position {broken[0]}. "
            "Fix what wrote them, or give a mask if they are padding"
        )
    if len(values) and values.max() > _MOST_ABOVE_ZERO:
        if values.max() <= 1 and values.min() >= 0:
            advice = "They look like probabilities: take their logarithm"
        else:
            advice = "They may be logits, or losses"
        raise UsageError(
            f"{name} holds {values.max():.4g} at position {values.argmax()}, but a log-prob is never above 0. "
            f"{advice}"
        )
    return values


def _made_up_zeros(own: Floats, other: Floats) -> np.ndarray:
    is_zero = own == 0
    if len(own) and is_zero.all():
        limit = _NOT_CERTAIN if len(own) >= _LEAST_WHOLE_RESPONSE else -0.7
        if other.min() < limit:
            return is_zero
    found = np.zeros(len(own), bool)
    spans = np.flatnonzero(np.diff(is_zero, prepend=False, append=False)).reshape(-1, 2)
    shortest, _ = _IMPLAUSIBLE_RUNS[0]
    for start, end in spans[spans[:, 1] - spans[:, 0] >= shortest]:
        least = other[start:end].min()
        found[start:end] = any(end - start >= length and least < limit for length, limit in _IMPLAUSIBLE_RUNS)
    return found


def _placeholders(learner: Floats, sampler: Floats) -> np.ndarray:
    """Which tokens have, on either side, a value that a trainer wrote where it had no log-prob."""
    both = np.stack([learner, sampler])
    found: np.ndarray = ((both <= _SENTINELS_FROM) | (both == _IGNORE_INDEX)).any(0)
    learner, sampler = np.where(found, -1e-9, both)
    return found | _made_up_zeros(sampler, learner) | _made_up_zeros(learner, sampler)


def _advantage(value: Any, mask: np.ndarray) -> float | None:
    if value is None:
        return None
    values = _numbers("advantage", value if isinstance(value, list) else [value])
    values = values[mask] if len(values) == len(mask) > 1 else values
    if not np.isfinite(values).all():
        raise UsageError("its advantage is NaN, null or infinite")
    return float(values.mean()) if len(values) else 0.0


def _unwrapped(value: Any) -> Any:
    """NeMo RL wraps each field in a batch of one."""
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value


def _masks(row: dict[str, Any], names: tuple[str, ...], length: int) -> dict[str, np.ndarray]:
    """Every one that has a value for each token. verl also writes masks that include the prompt."""
    masks = {}
    for name, value in lookup(row, names):
        if name == _RESPONSE_MASK and not isinstance(value, list):
            value = [value]
        mask = _numbers(name, _unwrapped(value)) > 0
        is_of_the_response = name == _RESPONSE_MASK and len(mask) <= 1
        masks[name] = np.broadcast_to(mask, length) if is_of_the_response else mask
    fitting = {name: mask for name, mask in masks.items() if len(mask) == length}
    if len(fitting) < len(masks) and not fitting.keys() - {_RESPONSE_MASK}:
        name = next(name for name in masks if name not in fitting)
        raise UsageError(f"learner_logprobs has {length} and {name} has {len(masks[name])} {_UNEQUAL}")
    return fitting


def _first_found(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((_unwrapped(value) for _, value in lookup(row, names)), None)


def _logprob_list(row: dict[str, Any], ours: str, names: tuple[str, ...]) -> Floats:
    found = _first_found(row, names)
    if found is not None:
        return _numbers(ours, found)
    if any(row.get(name) == [] for name in names):
        return np.zeros(0)
    fix = f"Add --fields {ours}=YOURS"
    if ours == "learner_logprobs":
        fix += ", or --model to score the tokens"
    raise UsageError(
        f"it has no {names[0]}.{suggestion(names[0], row)} Its fields are: {', '.join(row)}. {fix}"
    )


def _integer(value: Any) -> int | None:
    return value if type(value) is int else None


def read_rollout(number: int, row: dict[str, Any], names: Mapping[str, tuple[str, ...]]) -> Rollout:
    learner = _logprob_list(row, "learner_logprobs", names["learner_logprobs"])
    sampler = _logprob_list(row, "sampler_logprobs", names["sampler_logprobs"])
    length = len(learner)
    if len(sampler) != length:
        raise UsageError(f"learner_logprobs has {length} and sampler_logprobs has {len(sampler)} {_UNEQUAL}")
    masks = _masks(row, names["mask"], length)
    mask = np.all([np.ones(length, bool), *masks.values()], axis=0)
    learner = _checked_logprobs("learner_logprobs", learner, mask)
    sampler = _checked_logprobs("sampler_logprobs", sampler, mask)
    advantage = _advantage(_first_found(row, names["advantage"]), mask)
    made_up = _placeholders(learner[mask], sampler[mask])
    mask[np.flatnonzero(mask)[made_up]] = False
    step = _integer(_first_found(row, names["step"]))
    version = _integer(_first_found(row, names["weight_version"]))
    lag = None if step is None or version is None else step - 1 - version
    tokens = _first_found(row, names["tokens"]) or _first_found(row, names["token_ids"])
    if not isinstance(tokens, list) or len(tokens) != length:
        tokens = None
    learner, sampler = np.where(mask, [learner, sampler], 0)
    return Rollout(
        number, learner, sampler, mask, advantage, step, lag, tokens, tuple(masks), int(made_up.sum())
    )


def rollouts_file(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_dir() and not (path / ROLLOUTS).exists():
        raise UsageError(
            f"{path} holds no {ROLLOUTS}. Train with --save-rollouts, or name a file of log-probs."
        )
    return path / ROLLOUTS if path.is_dir() else path


def _refuse_pickles(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(512)
    if (start.startswith(b"PK") and b"data.pkl" in start) or re.match(rb"\x80[\x02-\x05]", start):
        raise UsageError(
            f"{path} is a PyTorch file or another pickle, which could run code, so it is never opened. Load it "
            "yourself with torch.load(path, weights_only=True), and write a line of JSON for each response: "
            'json.dumps({"learner_logprobs": learner.tolist(), "sampler_logprobs": sampler.tolist()}). '
            "In slime and Miles, both are in the dumps of --save-debug-train-data, not of --save-debug-rollout-data."
        )


def file_rows(path: Path, may_be_growing: bool = False) -> Iterator[tuple[int, dict[str, Any]]]:
    with explained_read_errors(path):
        _refuse_pickles(path)
        if path.suffix.lower() == ".parquet":
            yield from parquet_rows(path, _PARQUET_ROWS)
        else:
            yield from jsonl_rows(path, False, may_be_growing)


def read_rollouts(
    path: Path, fields: Sequence[str] = (), may_be_growing: bool = False, left_out: LeftOut | None = None
) -> Iterator[Rollout]:
    """Rows count from 1. If `may_be_growing`, a last line without its end is not read."""
    names = field_names(fields)
    left_out = left_out or LeftOut()
    unfound = [pair.partition("=")[2] for pair in fields]
    seen: dict[str, None] = {}
    for number, row in file_rows(path, may_be_growing):
        try:
            rollout = read_rollout(number, row, names)
        except UsageError as error:
            raise UsageError(f"{path}, row {number}: {error}.") from None
        unfound = [name for name in unfound if name not in row and not lookup(row, (name,))]
        if unfound:
            seen |= dict.fromkeys(_dotted_names(row))
        left_out.masks |= dict.fromkeys(rollout.masks)
        left_out.placeholders += rollout.placeholders
        if rollout.mask.any():
            yield rollout
    if unfound and seen:
        raise UsageError(
            f"fields names {unfound[0]!r}, but no row of {path} has it.{suggestion(unfound[0], seen)} "
            f"Its fields are: {', '.join(seen):.400}."
        )


def _dotted_names(row: dict[str, Any]) -> Iterator[str]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _dotted_names(value))
        else:
            yield name
