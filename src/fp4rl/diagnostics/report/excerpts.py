"""The tokens with the largest gaps, in their text."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fp4rl.chat import Tokenizer
from fp4rl.diagnostics.logprob_files import Rollout
from fp4rl.errors import UsageError
from fp4rl.models import find_model
from fp4rl.runs import RunFolder

_BEFORE = 60
_AFTER = 20


def tokenizer_beside(file: Path) -> Tokenizer | None:
    """That of the run which a file of rollouts lies in: its own copy, or else its starting model's."""
    run = RunFolder(file.resolve().parent)
    if not run.has_steps():
        return None
    with contextlib.suppress(UsageError):
        return Tokenizer.load(find_model(run.path, weights=False))
    with contextlib.suppress(UsageError):
        return Tokenizer.load(find_model(str(run.read_config().get("model")), weights=False))
    return None


def _texts(rollout: Rollout, shown: slice, tokenizer: Tokenizer | None) -> list[str]:
    if rollout.tokens is None:
        return [f"#{position} " for position in range(len(rollout.mask))[shown]]
    tokens = rollout.tokens[shown]
    if tokenizer is None or not all(type(token) is int and 0 <= token < 2**31 for token in tokens):
        return [token if isinstance(token, str) else f"[{token}] " for token in tokens]
    texts: list[str] = []
    pending: list[int] = []
    for token in tokens:
        # A character may span tokens. It is shown with the last of them.
        pending.append(token)
        text = tokenizer.decode([pending], special_tokens=True)[0]
        is_whole = not text.endswith("\ufffd") or len(pending) > 3
        texts.append(text if is_whole else "")
        pending = [] if is_whole else pending
    return texts


def excerpts(worst: Sequence[Rollout], tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    found = []
    for rollout in worst:
        gap = rollout.learner - rollout.sampler
        at = int(np.abs(gap).argmax())
        shown = slice(max(at - _BEFORE, 0), at + _AFTER + 1)
        texts = _texts(rollout, shown, tokenizer)
        columns = (texts, gap[shown], rollout.learner[shown], rollout.sampler[shown], rollout.mask[shown])
        tokens = [
            {"text": text, "gap": d, "learner": p, "sampler": q, "strength": abs(d / gap[at])}
            if counts
            else {"text": text, "is_masked": True}
            for text, d, p, q, counts in zip(*columns, strict=True)
        ]
        about = {"row": rollout.row, "step": rollout.step, "advantage": rollout.advantage}
        found.append(about | {"position": at, "gap": gap[at], "is_cut": shown.start > 0, "tokens": tokens})
    return found
