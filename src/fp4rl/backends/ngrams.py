"""A hash table from n-grams to the token that followed them, for drafts that are copied.

A context is an int64 row: a salt, which keeps unrelated texts apart, and then CONTEXT tokens, the newest last.
The table is int64 [a power of two]. An entry holds, from the top, a check of its n-gram, how often in a row the same
token followed, and that token. A new n-gram simply takes an old one's place: a wrong draft costs only time.
"""

import functools
import random

import torch
from torch import Tensor

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16)
CONTEXT = ORDERS[-1]
MOST_REPEATS = 3
KINDS = 1 + len(ORDERS) * (MOST_REPEATS + 1)
"""A match's kind is 0 if there is none. The others count through the repeats of each order."""

TOKEN_BITS = 24
CHECK_SHIFT = TOKEN_BITS + 2
SLOT_SHIFT = 40
"""A hash's bits from here on choose the entry, and those below are the check."""


@functools.cache
def hash_factors(device: torch.device) -> Tensor:
    """[ORDERS, 1 + CONTEXT]. A hash is the dot product with a context, modulo 2^64."""
    draw = random.Random(0)
    factors = torch.zeros(len(ORDERS), 1 + CONTEXT, dtype=torch.int64)
    for row, order in zip(factors, ORDERS, strict=True):
        for column in (0, *range(-order, 0)):
            row[column] = draw.randrange(-(2**63), 2**63) | 1
    return factors.to(device)


def _entries(table: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[contexts, ORDERS] each: the slots, their checks, and what they hold below the check, or -1 if it differs."""
    hashes = (contexts[:, None] * hash_factors(table.device)).sum(-1)
    slots = hashes >> SLOT_SHIFT & len(table) - 1
    checks = hashes << 64 - SLOT_SHIFT >> CHECK_SHIFT
    entries = table[slots]
    return slots, checks, torch.where(entries >> CHECK_SHIFT == checks, entries % (1 << CHECK_SHIFT), -1)


def _longest_match(held: Tensor) -> tuple[Tensor, Tensor]:
    first_kinds = 1 + (MOST_REPEATS + 1) * torch.arange(len(ORDERS), device=held.device)
    kinds, order = torch.where(held >= 0, first_kinds + (held >> TOKEN_BITS), 0).max(1)
    tokens = held.gather(1, order[:, None])[:, 0].clamp(min=0) % (1 << TOKEN_BITS)
    return tokens, kinds


def appended(contexts: Tensor, tokens: Tensor) -> Tensor:
    """The contexts after one more token each."""
    return torch.cat([contexts[:, :1], contexts[:, 2:], tokens[:, None]], dim=1)


def copy_drafts(table: Tensor, contexts: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """[contexts, depth] each. Where nothing matches, the token is 0."""
    tokens, kinds = [], []
    for _ in range(depth):
        token, kind = _longest_match(_entries(table, contexts)[2])
        tokens.append(token)
        kinds.append(kind)
        contexts = appended(contexts, token)
    return torch.stack(tokens, 1), torch.stack(kinds, 1)


def insert(table: Tensor, contexts: Tensor, following: Tensor) -> None:
    """A token that has repeated loses half of its count to another, before it loses its place."""
    slots, checks, held = _entries(table, contexts)
    repeats = held >> TOKEN_BITS
    earlier = held % (1 << TOKEN_BITS)
    is_same = earlier == following[:, None]
    stays = repeats > 0
    tokens = torch.where(stays, earlier, following[:, None])
    repeats = torch.where(is_same, repeats + 1, repeats // 2).clamp(0, MOST_REPEATS)
    table[slots] = checks << CHECK_SHIFT | repeats << TOKEN_BITS | tokens
