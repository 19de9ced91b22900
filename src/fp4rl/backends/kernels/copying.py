"""A chain of lookups in ngrams.py's table, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends import ngrams
from fp4rl.backends.kernels.launcher import Launcher

_ORDERS = tl.constexpr(len(ngrams.ORDERS))
_CONTEXT = tl.constexpr(ngrams.CONTEXT)
_REPEAT_COUNTS = tl.constexpr(ngrams.MOST_REPEATS + 1)
_TOKEN_BITS = tl.constexpr(ngrams.TOKEN_BITS)
_CHECK_SHIFT = tl.constexpr(ngrams.CHECK_SHIFT)
_SLOT_SHIFT = tl.constexpr(ngrams.SLOT_SHIFT)
_SLOT_BITS = tl.constexpr(64 - ngrams.SLOT_SHIFT)
_TOKEN_MASK = tl.constexpr((1 << ngrams.TOKEN_BITS) - 1)
_HELD_MASK = tl.constexpr((1 << ngrams.CHECK_SHIFT) - 1)


@Launcher
@triton.jit
def _copy_kernel(
    table: tl.tensor,
    contexts: tl.tensor,
    factors: tl.tensor,
    tokens: tl.tensor,
    kinds: tl.tensor,
    size: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    row, orders, places = tl.program_id(0), tl.arange(0, _ORDERS), tl.arange(0, _CONTEXT)
    context, own_factors = contexts + row * (1 + _CONTEXT), factors + orders * (1 + _CONTEXT)
    salted = tl.load(context) * tl.load(own_factors)
    recent = tl.load(context + 1 + places)
    for step in range(depth):
        # `recent` is a ring, in which each draft takes the oldest token's place.
        columns = 1 + (places + _CONTEXT - step) % _CONTEXT
        hashes = salted + tl.sum(tl.load(own_factors[:, None] + columns[None, :]) * recent[None, :], 1)
        entries = tl.load(table + ((hashes >> _SLOT_SHIFT) & (size - 1)))
        matches = entries >> _CHECK_SHIFT == hashes << _SLOT_BITS >> _CHECK_SHIFT
        # With its kind above each token, the greatest is the longest match.
        first_kinds = (1 + orders * _REPEAT_COUNTS) << _TOKEN_BITS
        best = tl.max(tl.where(matches, first_kinds + (entries & _HELD_MASK), 0))
        token = best & _TOKEN_MASK
        tl.store(tokens + row * depth + step, token)
        tl.store(kinds + row * depth + step, best >> _TOKEN_BITS)
        recent = tl.where(places == step, token, recent)


def copy_drafts(table: Tensor, contexts: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    tokens = contexts.new_empty(len(contexts), depth)
    kinds = contexts.new_empty(len(contexts), depth)
    inputs = (table, contexts.contiguous(), ngrams.hash_factors(table.device))
    _copy_kernel[(len(contexts),)](*inputs, tokens, kinds, len(table), depth, num_warps=1)
    return tokens, kinds
