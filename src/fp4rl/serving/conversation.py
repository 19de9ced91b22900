"""One person's exchange with a model."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fp4rl.chat import Tokenizer
from fp4rl.errors import require
from fp4rl.models import Decoder
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.serving.settings import ChatSettings, require_unicode
from fp4rl.serving.text import Detokenizer, FinishReason, TextRules, TextStream


@dataclass(frozen=True, kw_only=True)
class ConversationSettings(ChatSettings):
    temperature: float = 0.7
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    """With a seed, the same conversation gets the same reply."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sampling()

    def sampling(self) -> Sampling:
        return Sampling(self.max_new_tokens, (), self.temperature, self.top_p, self.top_k)


def check_prompt(text: str) -> None:
    require(bool(text.strip()), "the prompt", text, "hold some text")
    require_unicode("the prompt", text)


class Conversation:
    def __init__(self, model: Decoder, tokenizer: Tokenizer, settings: ConversationSettings) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer)
        self._settings = settings
        self._sampler = Sampler(model, max_batch=1, speculate=settings.speculate)
        self.finish_reason: FinishReason | None = None
        """The last reply's, unless it was left unfinished."""
        self.clear()

    def clear(self) -> None:
        system = self._settings.system_prompt
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(self, text: str) -> Iterator[str]:
        """The reply in pieces. As much as was read stays in the conversation."""
        check_prompt(text)
        settings = self._settings
        stop_ids = self._tokenizer.stop_ids
        model = self._sampler.model
        asked = [*self.messages, {"role": "user", "content": text}]
        prompt = settings.encode_chat(self._tokenizer, asked)
        positions = model.config.max_positions
        rule = f"be below the model's {positions} positions"
        require(len(prompt) < positions, "the conversation's length in tokens", len(prompt), rule)
        length = min(settings.max_new_tokens, positions - len(prompt))
        if self._sampler.busy:
            # Ctrl-C may have cut its bookkeeping anywhere.
            self._sampler = Sampler(model, max_batch=1, speculate=settings.speculate)
        seed = secrets.randbits(64) if settings.seed is None else settings.seed
        sampling = replace(settings.sampling(), max_new_tokens=length, stop_ids=stop_ids)
        ticket = self._sampler.add(group_requests([prompt], 1, seed, 0)[0], sampling)
        stream = TextStream(
            self._detokenizer, TextRules(stop_ids, settings.stop_texts(), keeps_stop_text=True)
        )
        answer = {"role": "assistant", "content": ""}
        self.messages = [*asked, answer]
        self.finish_reason = None
        while not stream.finish_reason:
            whole = self._sampler.step().get(ticket)
            seen = len(stream.offsets)
            if whole is not None:
                piece = stream.add(whole.token_ids[seen:].tolist(), is_last=True)
            else:
                part = self._sampler.so_far(ticket, seen)
                piece = "" if part is None else stream.add(part.token_ids.tolist())
            answer["content"] += piece
            yield piece
        self._sampler.abort(ticket)
        self.finish_reason = stream.finish_reason
