"""From logits to tokens, each row by its own temperature, top-k and top-p."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4rl.backends import Backend
from fp4rl.nn.vocabulary import cut_logits
from fp4rl.sampler.settings import Sampling

# A row's rule is one of these, or else its top-k, which is 0 if only top-p cuts.
_GREEDY = -2
_UNCUT = -1


def least_kept(logits: Tensor, temperature: Tensor, top_k: int, top_p: Tensor) -> Tensor:
    """Each row's cut-off: the least logit of its kept set.

    `temperature` and `top_p` have an entry for each row.
    """
    vocabulary = logits.shape[1]
    candidates = min(top_k, vocabulary) if top_k else vocabulary
    ranked = logits.topk(candidates, dim=-1).values
    probabilities = (ranked.float() / temperature[:, None].float()).softmax(-1)
    # In FP64, because a GPU's order of summation depends on the number of rows.
    mass_before = probabilities.cumsum(-1, dtype=torch.float64).float() - probabilities
    kept = (mass_before < top_p[:, None].float()).sum(-1, keepdim=True).clamp_(min=1)
    return ranked.gather(1, kept - 1)[:, 0].float()


class RowSettings(NamedTuple):
    values: NDArray[np.float64]
    """[3, rows]: each row's divisor of the logits, its top-p, and its rule."""
    rules: tuple[int, ...]
    """Those in use: greedy, uncut, or a top-k. They decide which kernels run, and the rest is data."""

    @classmethod
    def of(cls, samplings: Sequence[Sampling], logits_divisor: float) -> "RowSettings":
        rows = [(sampling.temperature, sampling.top_p, sampling.top_k) for sampling in samplings]
        temperature, top_p, top_k = np.array(rows, np.float64).T
        is_greedy = temperature == 0
        rule = top_k.copy()
        rule[(top_k == 0) & (top_p == 1)] = _UNCUT
        rule[is_greedy] = _GREEDY
        divisor = np.where(is_greedy, 1, temperature) * logits_divisor
        in_use = sorted(set(rule.astype(np.int64).tolist()))
        return cls(np.stack([divisor, top_p, rule]), tuple(in_use))


def any_cuts(rules: tuple[int, ...]) -> bool:
    return any(rule not in (_GREEDY, _UNCUT) for rule in rules)


def _cutoffs(
    logits: Tensor, temperature: Tensor, top_p: Tensor, rule: Tensor, rules: tuple[int, ...]
) -> Tensor:
    """-inf for the rows that are not cut."""
    cutoffs = logits.new_full((len(logits),), -torch.inf, dtype=torch.float32)
    for top_k in rules:
        if top_k not in (_GREEDY, _UNCUT):
            least = least_kept(logits, temperature, top_k, top_p)
            cutoffs = least if len(rules) == 1 else torch.where(rule == top_k, least, cutoffs)
    return cutoffs


def _greedy(backend: Backend, logits: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    tokens = logits.argmax(-1)
    return tokens, backend.score(logits, tokens, temperature).logprobs


def choose_tokens(
    backend: Backend,
    logits: Tensor,
    uniforms: Tensor,
    temperature: Tensor,
    top_p: Tensor,
    rule: Tensor,
    rules: tuple[int, ...],
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Tokens, their log-probs and, if any row is cut, the cut-offs.

    `temperature`, `top_p` and `rule` are RowSettings.values on the device.
    """
    if rules == (_GREEDY,):
        return *_greedy(backend, logits, temperature), None
    cutoffs = _cutoffs(logits, temperature, top_p, rule, rules) if any_cuts(rules) else None
    kept = logits if cutoffs is None else cut_logits(logits, cutoffs)
    tokens, logprobs = backend.sample(kept, uniforms, temperature)
    if _GREEDY in rules:
        best_tokens, best_logprobs = _greedy(backend, logits, temperature)
        is_greedy = rule == _GREEDY
        tokens = torch.where(is_greedy, best_tokens, tokens)
        logprobs = torch.where(is_greedy, best_logprobs, logprobs)
    return tokens, logprobs, cutoffs
