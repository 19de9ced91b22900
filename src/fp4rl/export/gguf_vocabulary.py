"""A tokenizer as llama.cpp reads it. It has its own splitting rules built in, and a file only names one."""

import json
from typing import Any, NamedTuple

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_words(digits: str) -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Splitting(NamedTuple):
    steps: tuple[str, ...]
    """Regular expressions, or `digits` and `gpt-2` for the rules that the tokenizers library has built in."""
    takes_whole_words: bool = False
    """Whether a word that is in the vocabulary skips the merges."""


SPLITTINGS = {
    "gpt-2": Splitting(("gpt-2",)),
    "smollm": Splitting(("digits", "gpt-2")),
    "qwen2": Splitting((_by_words(r"\p{N}"),)),
    "dbrx": Splitting((_by_words(r"\p{N}{1,3}"),)),
    "llama-bpe": Splitting((_by_words(r"\p{N}{1,3}"),), True),
    "tekken": Splitting((_by_case("", r"\p{N}"),), True),
    "gpt-4o": Splitting((_by_case(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),)),
}
"""By llama.cpp's name for each."""

_STOP_KEYS = ("eos", "eot", "eom")


class GGUFVocabulary(NamedTuple):
    splitting: str
    tokens: list[str]
    kinds: list[str]
    """Names of gguf.TokenType."""
    merges: list[str]
    special_ids: dict[str, int]
    adds_bos: bool
    chat_template: str | dict[str, str] | None
    warnings: list[str]


def _steps(stated: dict[str, Any] | None) -> list[str]:
    match stated:
        case {"type": "Sequence", "pretokenizers": parts}:
            return [step for part in parts for step in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ["gpt-2", "bytes"] if splits else ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": how, "invert": inverts} if how == (
            "Removed" if inverts else "Isolated"
        ):
            return [pattern]
    return [str(stated)]


def _splitting(stated: dict[str, Any]) -> str:
    model, (*steps, last) = stated["model"], _steps(stated["pre_tokenizer"]) or [""]
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or last != "bytes" or affixes or not model["merges"]:
        raise UsageError(
            "the model's tokenizer is not byte-level BPE with merges, the only kind that --format gguf writes. "
            "SentencePiece models need another format."
        )
    if stated["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        raise UsageError(
            f"the model's tokenizer has the normalizer {stated['normalizer']}, but llama.cpp applies none. "
            "Choose another format."
        )
    ours = Splitting(tuple(steps), bool(model.get("ignore_merges")))
    if name := next((name for name, known in SPLITTINGS.items() if known == ours), None):
        return name
    raise UsageError(
        f"the model's tokenizer has the pre_tokenizer {steps} and ignore_merges {ours.takes_whole_words}, but must "
        f"split text as one of llama.cpp's rules does: {', '.join(SPLITTINGS)}. Choose another format."
    )


def _adds_bos(tokenizer: Tokenizer) -> bool:
    """llama.cpp has one switch for plain text and for chats, so a template that writes no BOS turns it off."""
    chat = [[{"role": "user", "content": "a"}]]
    starts = {tokenizer.encode_prompts(chat, templated)[0][0] for templated in (False, True)}
    return starts == {tokenizer.inner.bos_token_id}


def _warnings(stated: dict[str, Any], splitting: str, stop_ids: tuple[int, ...]) -> list[str]:
    found = []
    if splitting in ("tekken", "gpt-4o"):
        found.append(
            "llama.cpp splits some words that are not ASCII unlike this tokenizer. Send it such prompts as ids."
        )
    if stated["normalizer"] == {"type": "NFC"}:
        found.append("llama.cpp does not normalize text. Send it prompts in Unicode NFC, or as ids.")
    if greedy := [token["content"] for token in stated["added_tokens"] if token["lstrip"] or token["rstrip"]]:
        found.append(
            f"llama.cpp keeps the spaces and line ends that this tokenizer drops beside tokens such as {greedy[0]}. "
            "Send it such prompts as ids."
        )
    if unlisted := list(stop_ids[len(_STOP_KEYS) :]):
        found.append(f"A GGUF file lists three stop tokens, so llama.cpp may not stop at the ids {unlisted}.")
    return found


def read_vocabulary(tokenizer: Tokenizer, size: int) -> GGUFVocabulary:
    """Padded to the `size` of the model's embedding. Refuses a tokenizer that llama.cpp would not reproduce."""
    inner = tokenizer.inner
    if not hasattr(inner, "backend_tokenizer"):
        raise UsageError("the model's tokenizer has no tokenizer.json, but --format gguf needs one.")
    stated = json.loads(inner.backend_tokenizer.to_str())
    splitting = _splitting(stated)
    known = {index: (text, "NORMAL") for text, index in stated["model"]["vocab"].items()}
    for token in stated["added_tokens"]:
        known[token["id"]] = token["content"], "CONTROL" if token["special"] else "USER_DEFINED"
    tokens, kinds = zip(
        *(known.get(index, (f"[PAD{index}]", "UNUSED")) for index in range(size)), strict=True
    )
    special = dict(zip(_STOP_KEYS, tokenizer.stop_ids, strict=False))
    # Without one of its own, llama.cpp takes token 11 for the BOS.
    special["bos"] = special.get("eos", 0) if inner.bos_token_id is None else inner.bos_token_id
    return GGUFVocabulary(
        splitting,
        list(tokens),
        list(kinds),
        [" ".join(pair) for pair in stated["model"]["merges"]],
        special,
        _adds_bos(tokenizer),
        inner.chat_template,
        _warnings(stated, splitting, tokenizer.stop_ids),
    )
