"""A stored conversation as the tokens of a training dialogue in which the model had said just that."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fp4rl.chat import Tokenizer
from fp4rl.chat.formats import ChatFormat
from fp4rl.chat.tool_calls import Message
from fp4rl.errors import UsageError
from fp4rl.response import Response
from fp4rl.tasks.data.transcripts import Transcript
from fp4rl.tasks.prompts import PromptSettings

_QUESTION: Message = {"role": "user", "content": "?"}


class _Unusable(Exception):
    """The message continues "conversations that "."""


class TranscriptEncoder:
    """Each turn is written as the template writes the latest, since a dialogue's earlier tokens never change."""

    def __init__(
        self, tokenizer: Tokenizer, settings: PromptSettings, positions: int, lengths: range
    ) -> None:
        """`lengths` bounds the tokens of all of the assistant's turns together."""
        self.tokenizer = tokenizer
        self.settings = settings
        self.positions = positions
        self.lengths = lengths
        self._format = settings.chat_format(tokenizer)
        self.skipped: dict[str, list[int]] = {}
        """The rows that were left out, by reason."""
        self._stops = tokenizer.decode([[token] for token in tokenizer.stop_ids], special_tokens=True)

    @functools.cached_property
    def _opening(self) -> tuple[str, tuple[int, ...]]:
        text = self.tokenizer.render([[_QUESTION]], self._format.options)[0]
        return text, self.tokenizer.encode([text])[0]

    @functools.cached_property
    def _closing(self) -> list[int]:
        with_it = self._format.between([_QUESTION], is_closed=False)
        without = self._format.between([_QUESTION], is_closed=True)
        return with_it[: len(with_it) - len(without)] or [self.tokenizer.stop_ids[0]]

    def _as_templated(self, turn: Message) -> Sequence[int]:
        """What the template writes after its opening of the turn, if it writes that opening."""
        try:
            text = self.tokenizer.inner.apply_chat_template(
                [_QUESTION, turn], tokenize=False, **self._format.options
            )
        except Exception as error:  # A template may raise anything.
            raise UsageError(f"the model's chat template refuses an assistant's turn: {error}") from None
        opening, opening_ids = self._opening
        if not text.startswith(opening):
            return ()
        # Encoded alone, a text may gain a space. But the opening's last token is given, and cannot merge with it.
        whole, alone = self.tokenizer.encode([text, text[len(opening) :]])
        return whole[len(opening_ids) :] if whole[: len(opening_ids)] == opening_ids else alone

    def _reply(self, message: Message) -> list[int]:
        (turn,) = self._format.conversation([message])
        if any(stop in str(message) for stop in self._stops):
            raise _Unusable("have the end-of-turn token inside a turn of the assistant's")
        ids = self._as_templated(turn) if self._format.is_templated else ()
        for place, token in enumerate(ids):
            if token in self.tokenizer.stop_ids:
                return list(ids[: place + 1])
        if "tool_calls" in turn:
            raise UsageError(
                "the model's chat template does not show where a turn with calls starts and ends"
            )
        text = turn["content"]
        # Such a template opens the reasoning itself, and drops it from a finished turn.
        if self._format.is_templated and self._opening[0].rstrip().endswith("<think>"):
            if "</think>" not in text:
                reasoning = turn.get("reasoning_content") or ""
                text = f"{reasoning}\n</think>\n\n{text}"
            text = text.removeprefix("<think>").lstrip()
        return [*self.tokenizer.encode([text])[0], *self._closing]

    def _encoded(self, transcript: Transcript) -> Response:
        """The loss mask holds the assistant's turns, each with its closing token."""
        runs = [list(run) for _, run in itertools.groupby(transcript.messages, _is_reply)]
        prompts, replies = runs[::2], runs[1::2]
        if _is_reply(runs[0][0]):
            raise _Unusable("start with the assistant")
        if not replies:
            raise _Unusable("have no turn of the assistant's")
        if any(len(run) > 1 for run in replies):
            raise _Unusable("have two turns of the assistant's in a row")
        chat = self.settings.chat_format(self.tokenizer, transcript.tools)
        ids: list[int] = []
        mask: list[bool] = []
        for index, (shown, (message,)) in enumerate(zip(prompts, replies, strict=False)):
            inserted = self._format.between(shown, is_closed=True) if index > 0 else []
            reply = self._reply(message)
            ids += [*inserted, *reply]
            mask += [False] * len(inserted) + [True] * len(reply)
        prompt = chat.prompts(prompts[:1])[0]
        return Response(prompt, np.array(ids, np.int64), loss_mask=np.array(mask))

    def _require_fit(self, example: Response) -> None:
        if len(example.prompt_ids) + len(example) > self.positions:
            raise _Unusable(f"are longer than the model's {self.positions:,} positions")
        if not 0 < len(example.prompt_ids) <= (self.settings.max_prompt_tokens or self.positions):
            raise _Unusable("have a prompt that is empty or over --max-prompt-tokens")
        if example.sampled_count not in self.lengths:
            raise _Unusable(
                f"do not have {self.lengths.start} to {self.lengths.stop - 1} tokens of the assistant's "
                "(--min-solution-tokens, --max-solution-tokens)"
            )

    def usable(self, transcripts: Sequence[Transcript], source: str) -> Iterator[tuple[Transcript, Response]]:
        """None is ever cut, since a cut turn would teach the model not to stop."""
        for transcript in transcripts:
            try:
                example = self._encoded(transcript)
                self._require_fit(example)
            except _Unusable as reason:
                self.skipped.setdefault(str(reason), []).append(transcript.row)
            except UsageError as error:
                raise UsageError(f"{source}, row {transcript.row}: {error}") from None
            else:
                yield transcript, example


def _is_reply(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def before_last_turn(example: Response) -> tuple[int, ...]:
    start = int(np.flatnonzero(~example.sampled).max(initial=-1)) + 1
    return (*example.prompt_ids, *example.token_ids[:start].tolist())


def describe_dialogues(examples: Sequence[Response], tokenizer: Tokenizer) -> list[str]:
    first = examples[0]
    learned = sum(example.sampled_count for example in examples)
    total = sum(len(example.prompt_ids) + len(example) for example in examples)
    turns = np.split(first.token_ids, np.flatnonzero(np.diff(first.sampled)) + 1)
    texts = tokenizer.decode([first.prompt_ids, *(turn.tolist() for turn in turns)], special_tokens=True)
    marked = "".join(f"⟦{text}⟧" if index % 2 else text for index, text in enumerate(texts))
    return [
        f"Data: {len(examples):,} conversations, of whose {total:,} tokens {learned:,} are learned",
        f"First conversation, with what is learned in ⟦ ⟧: {marked!r}",
    ]


def texts_for_a_tokenizer(transcripts: Sequence[Transcript], untrained: Tokenizer) -> Iterator[str]:
    """With tools, calls and results as the template of the `untrained` tokenizer is given them."""
    for transcript in transcripts:
        turns = ChatFormat(untrained, transcript.tools).conversation(transcript.messages)
        yield from (turn["content"] for turn in turns)
