import random

import torch

from fp4rl.backends import ngrams
from tests.support.compare import assert_same

REPEAT_COUNTS = ngrams.MOST_REPEATS + 1


def contexts_of(text, salt=5):
    """One before each token."""
    padded = torch.tensor([0] * ngrams.CONTEXT + text[:-1])
    return torch.nn.functional.pad(padded.unfold(0, ngrams.CONTEXT, 1), (1, 0), value=salt)


def test_the_table_answers_as_a_dictionary_of_ngrams_would():
    chance = random.Random(0)
    text = chance.choices([1, 2, 3, 2**24 - 2], weights=[9, 3, 1, 1], k=150)
    table, known, kinds_seen = torch.zeros(1 << 22, dtype=torch.int64), {}, set()
    for context, token in zip(contexts_of(text).split(1), text, strict=True):
        keys = [tuple(context[0, -order:].tolist()) for order in ngrams.ORDERS]
        matches = [
            (known[key][0], 1 + REPEAT_COUNTS * i + known[key][1])
            for i, key in enumerate(keys)
            if key in known
        ]
        guess, kind = map(int, ngrams.copy_drafts(table, context, 1))
        assert (guess, kind) == (matches[-1] if matches else (0, 0))
        kinds_seen.add(kind)
        ngrams.insert(table, context, torch.tensor([token]))
        for key in keys:
            earlier, repeats = known.get(key, (None, 0))
            if earlier == token:
                known[key] = (token, min(repeats + 1, ngrams.MOST_REPEATS))
            else:
                known[key] = (earlier, repeats // 2) if repeats else (token, 0)
    assert len(kinds_seen) > 12
    assert not ngrams.copy_drafts(table, contexts_of(text, salt=6), 3)[1].any()


def test_the_kernel_follows_the_same_chains(kernels, device):
    text = random.Random(0).choices(range(150000, 150004), k=200)
    # So small that entries displace each other.
    table, contexts = torch.zeros(512, dtype=torch.int64), contexts_of(text, salt=-(2**62))
    for part, tokens in zip(contexts.split(20), torch.tensor(text).split(20), strict=True):
        ngrams.insert(table, part, tokens)
    expected = ngrams.copy_drafts(table, contexts[::23], 7)
    assert len(expected[1].unique()) > 4
    for ours, theirs in zip(
        kernels.copy_drafts(table.to(device), contexts[::23].to(device), 7), expected, strict=True
    ):
        assert_same(ours, theirs)
