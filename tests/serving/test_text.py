import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from fp4rl.chat import Tokenizer
from fp4rl.serving.text import Detokenizer, TextRules, TextStream
from tests.support.chat import chatml_tokenizer

TEXT = "What is é, 日本語 or 🙂🙂? a \ufffd b"


def sentencepiece_like():
    """Spells spaces as ▁, drops the first, and falls back to bytes."""
    pieces = ["</s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>"), {})


@pytest.fixture(scope="module", params=[chatml_tokenizer, sentencepiece_like])
def tokenizer(request):
    return request.param()


def pieces(tokenizer, ids, size=1, **rules):
    stream = TextStream(Detokenizer(tokenizer), TextRules(**rules))
    return [stream.add(ids[at : at + size], at + size >= len(ids)) for at in range(0, len(ids), size)], stream


@pytest.mark.parametrize("size", [1, 2, 16])
def test_characters_that_span_tokens_arrive_whole(tokenizer, size):
    texts, stream = pieces(tokenizer, tokenizer.encode([TEXT])[0], size)
    assert "".join(texts) == TEXT and stream.finish_reason == "length"
    assert size > 1 or {"é", "日", "🙂"} <= set(texts)


def test_any_bytes_give_the_tokenizers_own_text():
    tokenizer, chance = chatml_tokenizer(), random.Random(0)
    for _ in range(100):
        ids = chance.choices(range(272), k=20)
        assert "".join(pieces(tokenizer, ids, chance.randint(1, 5))[0]) == tokenizer.decode([ids], True)[0]


@pytest.mark.parametrize("size", [1, 3, 16])
@pytest.mark.parametrize(
    ("stops", "keeps", "expected", "counted"),
    [
        (["本語"], False, "What is é, 日", "What is é, 日本語"),
        (["本語"], True, "What is é, 日本語", "What is é, 日本語"),
        (["🙂?", "What it", ", 日本人"], False, "What is é, 日本語 or 🙂", "What is é, 日本語 or 🙂🙂?"),
        (["本", "日本"], False, "What is é, ", "What is é, 日本"),
        ([" b!"], False, TEXT, TEXT),
    ],
)
def test_a_stop_text_ends_at_its_token_and_none_of_it_leaks(tokenizer, size, stops, keeps, expected, counted):
    texts, stream = pieces(
        tokenizer, tokenizer.encode([TEXT])[0], size, stop_texts=stops, keeps_stop_text=keeps
    )
    assert "".join(texts) == expected and len(stream.offsets) == len(tokenizer.encode([counted])[0])
    assert stream.finish_reason == ("length" if expected == TEXT else "stop")


def test_a_stop_token_is_counted_but_not_shown(tokenizer):
    ids, end = tokenizer.encode(["a b"])[0], tokenizer.stop_ids[0]
    texts, stream = pieces(tokenizer, [*ids, end, *ids], stop_ids={end})
    assert ("".join(texts), stream.finish_reason, stream.offsets[len(ids) :]) == ("a b", "stop", [3])
    assert "".join(pieces(tokenizer, [*ids, end])[0]) == "a b" + tokenizer.inner.eos_token


def test_spaces_survive_at_a_completions_start_and_after_a_skipped_token():
    tokenizer = sentencepiece_like()
    a, b = tokenizer.encode(["a b"])[0]
    assert "".join(pieces(tokenizer, [a, 0, b], continues_text=True, skips_special_tokens=True)[0]) == " a b"


def test_the_bytes_of_single_tokens_join_to_the_text(tokenizer):
    names, raw = zip(*map(Detokenizer(tokenizer).spelling, tokenizer.encode([TEXT])[0]), strict=True)
    assert b"".join(raw).decode().lstrip() == TEXT and r"bytes:\xc3" in names
