"""A stored conversation as the tokens of a training dialogue in which the model had said just that."""

from collections.abc import Iterator, Sequence

import numpy as np

from fp4rl.chat import Tokenizer
from fp4rl.chat.formats import DROPS_REASONING, ChatFormat
from fp4rl.chat.messages import Message, assistant_turn, paired
from fp4rl.errors import UsageError
from fp4rl.response import Response
from fp4rl.tasks.data.shards import RowNumber
from fp4rl.tasks.data.transcripts import Transcript
from fp4rl.tasks.prompts import Prompt, PromptSettings, unread_options_notices

_TOKENS_OF_A_TAG = 16
_LACKS_REASONING = (
    "their reasoning (reasoning_content, reasoning, thinking), as the prompt turns thinking off"
)
_LACKS_CONTENT = "the text beside their calls, because the chat template leaves it out"


class _Unusable(Exception):
    """The message continues "conversations that "."""


class TranscriptEncoder:
    """Each turn is written as the template writes the latest, since a dialogue's earlier tokens never change."""

    def __init__(
        self, tokenizer: Tokenizer, settings: PromptSettings, positions: int, lengths: range
    ) -> None:
        """`lengths` bounds the tokens of all learned turns together."""
        self.tokenizer = tokenizer
        self.settings = settings
        self.positions = positions
        self.lengths = lengths
        self._chat = settings.chat_format(tokenizer)
        self._skipped: dict[str, list[RowNumber]] = {}
        """The rows that were left out, by reason."""
        self._incomplete: dict[str, list[RowNumber]] = {}
        """The rows that are learned without some part, by that part."""
        self._later_roles: dict[str, ChatFormat] = {}
        """The roles of the turns between learned ones, each with the format of a conversation that has it."""

    def _learned_places(self, transcript: Transcript) -> list[int]:
        messages = transcript.messages
        replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        learned = [place for place, is_learned in zip(replies, transcript.learned, strict=True) if is_learned]
        if not learned:
            raise _Unusable("have no turn of the assistant's to learn")
        if learned[0] == 0:
            raise _Unusable("start with the assistant")
        if messages[learned[0] - 1]["content"].lstrip().startswith(self.tokenizer.turn_tokens):
            raise _Unusable("have a prompt that is templated already")
        for place in replies:
            if not learned[0] <= place <= learned[-1]:
                continue
            message = messages[place]
            if messages[place - 1]["role"] == "assistant":
                raise _Unusable("have two turns of the assistant's in a row")
            if self._chat.holds_stop(message):
                raise _Unusable("have the end-of-turn token inside a turn of the assistant's")
            if place in learned and not (message["content"].strip() or "tool_calls" in message):
                raise _Unusable("have an empty turn of the assistant's")
        return learned

    def _encoded(self, transcript: Transcript) -> Response:
        """The loss mask holds the learned turns, each with its closing token. All before the first is the prompt."""
        learned = self._learned_places(transcript)
        chat = self._chat.with_own(transcript.tools, transcript.template_options)
        messages = paired(transcript.messages[: learned[-1] + 1])
        ids: list[int] = []
        mask: list[bool] = []
        shown: list[Message] = []
        lacking = set()
        for place in range(learned[0], len(messages)):
            if messages[place]["role"] != "assistant":
                shown.append(messages[place])
                continue
            inserted = []
            if shown:
                inserted = chat.between(shown, is_closed=True, before=messages[: place - len(shown) - 1])
                self._later_roles.setdefault(shown[0]["role"], chat)
            shown = []
            reply = chat.reply(messages[:place], messages[place])
            ids += [*inserted, *reply.ids]
            mask += [False] * len(inserted) + [place in learned] * len(reply.ids)
            if reply.lacks_reasoning and place in learned:
                lacking.add(_LACKS_REASONING)
            if reply.lacks_content and place in learned:
                lacking.add(_LACKS_CONTENT)
        (prompt,) = chat.prompts([messages[: learned[0]]])
        example = Response(prompt, np.array(ids, np.int64), loss_mask=np.array(mask))
        self._require_fit(example)
        for part in sorted(lacking):
            self._incomplete.setdefault(part, []).append(transcript.row)
        return example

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
            except _Unusable as reason:
                self._skipped.setdefault(str(reason), []).append(transcript.row)
            except UsageError as error:
                raise UsageError(f"{source}, row {transcript.row}: {error}") from None
            else:
                yield transcript, example

    def notices(self, transcripts: Sequence[Transcript]) -> list[str]:
        """Of all that `usable` has left out of them."""
        total = f"of {len(transcripts):,} conversations"
        lines = [
            f"Skipped {len(rows):,} {total} that {fault}, the first being row {rows[0]}."
            for fault, rows in self._skipped.items()
        ]
        lines += [
            f"{len(rows):,} {total} are learned without {part}. The first is row {rows[0]}."
            for part, rows in self._incomplete.items()
        ]
        lines += unread_options_notices((each.template_options for each in transcripts), self._chat)
        if any(chat.drops_reasoning(role) for role, chat in self._later_roles.items()):
            lines.append(DROPS_REASONING)
        return lines


def solution_ids(
    prompts: Sequence[Prompt], texts: Sequence[str], chat: ChatFormat, settings: PromptSettings
) -> tuple[list[Sequence[int]], list[str]]:
    """Problems' solutions with their closing token, and notices. None opens reasoning that its prompt has opened."""
    tokenizer = chat.tokenizer
    targets: list[Sequence[int]] = [(*ids, tokenizer.stop_ids[0]) for ids in tokenizer.encode(texts)]
    incomplete = 0
    for index, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
        if not text.lstrip().startswith("<think>") or prompt.problem.prefill:
            continue
        ending = tokenizer.decode([prompt.ids[-_TOKENS_OF_A_TAG:]], special_tokens=True)[0]
        if ending.rstrip().endswith("think>"):
            own = chat.with_own(prompt.problem.tools, prompt.problem.template_options)
            reply = own.reply(settings.messages(prompt.problem), assistant_turn(text))
            targets[index] = reply.ids
            incomplete += reply.lacks_reasoning
    notices = [f"{incomplete:,} solutions are learned without {_LACKS_REASONING}."] if incomplete else []
    return targets, notices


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
