"""From logits to tokens, each row by its own temperature, top-k and top-p."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4rl.backends import Backend
from fp4rl.backends.records import Temperature, by_row
from fp4rl.sampler.settings import Sampling

_GREEDY, _UNCUT = -2, -1


def keep_likeliest(logits: Tensor, temperature: Temperature, top_k: int, top_p: float | Tensor) -> Tensor:
    """Set the logits outside the kept set to -inf. Tokens that tie with the last kept one stay."""
    if not top_k and not isinstance(top_p, Tensor) and top_p == 1:
        return logits
    ranked = logits.topk(min(top_k or logits.shape[1], logits.shape[1]), dim=-1).values
    probabilities = (ranked.float() / by_row(temperature, logits).float()).softmax(-1)
    # In FP64, because a GPU's order of summation depends on the number of rows.
    before = probabilities.cumsum(-1, dtype=torch.float64).float() - probabilities
    kept = (before < by_row(top_p, logits).float()).sum(-1, keepdim=True).clamp_(min=1)
    return logits.masked_fill(logits < ranked.gather(1, kept - 1), -torch.inf)


class RowSettings(NamedTuple):
    values: NDArray[np.float64]
    """[3, rows]: each row's divisor of the logits, its top-p, and its rule."""
    rules: tuple[int, ...]
    """Those in use: greedy, uncut, or a top-k. They decide which kernels run, and the rest is data."""

    @classmethod
    def of(cls, samplings: Sequence[Sampling], logits_divisor: float) -> "RowSettings":
        temperature, top_p, top_k = np.array([(s.temperature, s.top_p, s.top_k) for s in samplings], float).T
        rule = np.where(temperature == 0, _GREEDY, np.where((top_k == 0) & (top_p == 1), _UNCUT, top_k))
        divisor = np.where(temperature == 0, 1, temperature) * logits_divisor
        return cls(np.stack([divisor, top_p, rule]), tuple(sorted(map(int, set(rule.tolist())))))


def choose_tokens(
    backend: Backend,
    logits: Tensor,
    uniforms: Tensor,
    settings: tuple[Temperature, Tensor, Tensor],
    rules: tuple[int, ...],
) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs. `settings` are RowSettings.values on the device."""
    (temperature, top_p, rule), kept, drawn = settings, logits, None
    for top_k in (top_k for top_k in rules if top_k >= 0):
        cut = keep_likeliest(logits, temperature, top_k, top_p)
        kept = cut if len(rules) == 1 else torch.where(rule[:, None] == top_k, cut, kept)
    if rules != (_GREEDY,):
        drawn = backend.sample(kept, uniforms, temperature)
        if _GREEDY not in rules:
            return drawn
    best = logits.argmax(-1)
    logprobs = backend.score(logits, best, temperature).logprobs
    if drawn is None:
        return best, logprobs
    return best.where(rule == _GREEDY, drawn[0]), logprobs.where(rule == _GREEDY, drawn[1])
