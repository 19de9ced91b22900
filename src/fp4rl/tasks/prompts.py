"""Problems as the model sees them."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from fp4rl.chat.formats import ChatFormat
from fp4rl.chat.messages import Message, Schema
from fp4rl.errors import UsageError, require, require_at_least, require_setting
from fp4rl.tasks.data.cells import with_user_text
from fp4rl.tasks.data.columns import Columns
from fp4rl.tasks.data.conversations import OPTIONS_COLUMN
from fp4rl.tasks.data.loading import DataSet, load_data
from fp4rl.tasks.data.sources import DataSources, listed
from fp4rl.tasks.problem import Problem

if TYPE_CHECKING:
    from fp4rl.chat import Tokenizer

USUAL_TURN_TOKENS = (
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|eot_id|>",
    "<|start_of_role|>",
    "[INST]",
    "[/INST]",
)
"""For when no model is named."""

_NAMES_A_FORMAT = re.compile(r"Answer:|\\boxed|####|<answer>")
_HASHES_INSTRUCTION = 'Think step by step, then give the final answer after "####".'
_BOX_INSTRUCTION = r"Think step by step, and put the final answer in \boxed{}."
_CHARACTERS_AT_ONCE = 1 << 18
_TOKENS_FROM_A_CUT = 16


@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    prompt_column: str | None = None
    """The data's column of prompts, if it has none of the usual names. Dots reach into nested columns."""
    label_column: str | None = None
    """Likewise for labels."""
    other_columns: bool = True
    """Add a row's system, body, context, passage, options or choices to its prompt."""
    system_prompt: str | None = None
    """The system turn of each prompt that has none of its own."""
    instruction: str | None = None
    """Text added to each prompt. By default, math prompts that name no answer format are told one."""
    last_number: bool = False
    """Grade a response by its last number, for models that keep to no answer format."""
    chat_template: bool = True
    """Use the model's chat template, if it has one."""
    template_options: tuple[str, ...] = ()
    """NAME=VALUE pairs for the chat template, such as enable_thinking=false."""
    max_prompt_tokens: int | None = None
    """Longer prompts are skipped, as are those that leave the model no room for a response."""

    def __post_init__(self) -> None:
        for field in ("prompt_column", "label_column", "system_prompt", "instruction"):
            require_setting(self, field, isinstance(getattr(self, field), str | None), "be text")
        require_at_least(self, 1, "max_prompt_tokens")
        self.parsed_template_options()

    def parsed_template_options(self) -> dict[str, Any]:
        options = {}
        for option in self.template_options:
            name, equals, value = option.partition("=")
            require(bool(name and equals), "template_options", option, "have the form NAME=VALUE")
            try:
                options[name] = yaml.safe_load(value)
            except (yaml.YAMLError, ValueError, RecursionError):
                options[name] = value
        return options

    def load(
        self,
        source: DataSources,
        needs_labels: bool = True,
        notify: Callable[[str], None] = print,
        has_own_reward: bool = False,
        has_environment: bool = False,
    ) -> DataSet:
        columns = Columns(self.prompt_column, self.label_column, self.other_columns, has_environment)
        data = load_data(source, needs_labels=needs_labels, columns=columns, has_own_reward=has_own_reward)
        for notice in data.notices:
            notify(notice)
        if data.conflicts:
            notify(
                f"{len(data.conflicts)} prompts in {listed(source)} come with different labels. Each keeps its first; "
                "`fp4rl data` lists them."
            )
        count = sum(problem.messages[0]["role"] == "system" for problem in data.problems)
        if self.system_prompt and count:
            notify(
                f"{count:,} prompts in {listed(source)} keep their own system turn in place of --system-prompt."
            )
        if self.last_number:
            return replace(data, problems=[replace(p, answer_is_last_number=True) for p in data.problems])
        return data

    def messages(self, problem: Problem, for_math: bool = True) -> list[Message]:
        """The problem's conversation with the system prompt, and the instruction added to the user's last turn."""
        messages = problem.messages
        if self.system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        instruction = self.instruction
        if instruction is None and for_math and not problem.answer_is_last_number:
            asked = messages[:-1] if problem.prefill else messages
            if not any(_NAMES_A_FORMAT.search(message["content"]) for message in asked):
                instruction = _HASHES_INSTRUCTION if "####" in (problem.solution or "") else _BOX_INSTRUCTION
        return with_user_text(messages, after=instruction) if instruction else messages

    def chat_format(self, tokenizer: "Tokenizer", tools: Sequence[Schema] = ()) -> ChatFormat:
        return ChatFormat(tokenizer, tools, self.chat_template, self.parsed_template_options())


class Prompt(NamedTuple):
    problem: Problem
    ids: tuple[int, ...]


def is_templated(problem: Problem, turn_tokens: Sequence[str]) -> bool:
    """A question about one such token is not."""
    text = problem.messages[-1]["content"]
    holds_turns = text.lstrip().startswith(tuple(turn_tokens)) or sum(map(text.count, turn_tokens)) > 1
    roles = [turn["role"] for turn in problem.messages]
    if holds_turns and roles == ["system", "user"] and not problem.is_chat:
        raise UsageError(
            f"the prompt {text!r:.60} is templated already, so its system column cannot be added. Remove one."
        )
    return holds_turns and len(problem.messages) == 1


def templated_notice(count: int) -> str:
    return (
        f"{count:,} prompts hold a chat template's turn tokens already. They are used as they are, without the "
        "template and without an instruction."
    )


def _batches(problems: Sequence[Problem]) -> Iterator[list[Problem]]:
    """A tokenizer's working memory is about a hundred times its text."""
    batch: list[Problem] = []
    size = 0
    for problem in problems:
        batch.append(problem)
        size += 100 + sum(len(turn["content"]) for turn in problem.messages)
        if size > _CHARACTERS_AT_ONCE:
            yield batch
            batch = []
            size = 0
    yield batch


def _least_tokens(problem: Problem, tokenizer: "Tokenizer", enough: int) -> int:
    """Of a very long prompt, counted in slices, and no further than needed. A short one gives 0."""
    count = 0
    long_texts = [turn["content"] for turn in problem.messages if len(turn["content"]) > _CHARACTERS_AT_ONCE]
    for text in long_texts:
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            if count > enough:
                return count
            ids = tokenizer.encode([text[start : start + _CHARACTERS_AT_ONCE]])[0]
            count += len(ids) - _TOKENS_FROM_A_CUT
    return count


def unread_options_notices(options: Iterable[Mapping[str, Any]], chat: ChatFormat) -> list[str]:
    """Of rows' own options."""
    names = dict.fromkeys(name for each in options for name in each)
    unread = ", ".join(name for name in names if not chat.reads_option(name))
    return [f"No chat template in use reads these {OPTIONS_COLUMN}: {unread:.400}."] if unread else []


def _wrapped(
    problems: Sequence[Problem], chat: ChatFormat, settings: PromptSettings, for_math: bool
) -> list[tuple[int, ...]]:
    """Neighbours with the same tools and options are tokenized together."""
    prompts = []
    for own, alike in itertools.groupby(problems, lambda problem: (problem.tools, problem.template_options)):
        prompts += chat.with_own(*own).prompts([settings.messages(problem, for_math) for problem in alike])
    return prompts


def encoded_prompts(
    data: DataSet,
    tokenizer: "Tokenizer",
    settings: PromptSettings,
    limit: int,
    for_math: bool = True,
    tools: Sequence[Schema] = (),
) -> Iterator[tuple[Prompt, int]]:
    """Each with its length. One that is far over `limit` has no ids, and a length that it reaches at least."""
    chat = settings.chat_format(tokenizer, tools)
    # To save memory, all prompts share one int object for each id.
    shared_ids: dict[int, int] = {}
    for batch in _batches(data.problems):
        least = [_least_tokens(problem, tokenizer, limit) for problem in batch]
        raw = [is_templated(problem, tokenizer.turn_tokens) for problem in batch]
        for problem in itertools.compress(batch, raw):
            if tools or problem.tools or settings.system_prompt:
                addition = "tools" if tools or problem.tools else "a system prompt"
                raise UsageError(
                    f"the prompt {problem.messages[-1]['content']!r:.60} is templated already, so {addition} cannot "
                    "be added. Give the prompts as text or as messages."
                )
        fitting = [index for index, count in enumerate(least) if count <= limit]
        as_they_are = [index for index in fitting if raw[index]]
        to_wrap = [index for index in fitting if not raw[index]]
        raw_ids = tokenizer.encode_prompts(
            [batch[index].messages for index in as_they_are], chat_template=False
        )
        wrapped_ids = _wrapped([batch[index] for index in to_wrap], chat, settings, for_math)
        encoded = dict(zip(as_they_are + to_wrap, raw_ids + wrapped_ids, strict=True))
        for index, problem in enumerate(batch):
            ids = encoded.get(index, ())
            ids = tuple(map(shared_ids.setdefault, ids, ids))
            yield Prompt(problem, ids), len(ids) or least[index]


def load_prompts(
    data: DataSet,
    tokenizer: "Tokenizer",
    settings: PromptSettings,
    room: int,
    notify: Callable[[str], None],
    for_math: bool = True,
    tools: Sequence[Schema] = (),
) -> list[Prompt]:
    """Tokenize the problems. Those of more than `room` tokens are skipped and counted, never cut."""
    limit = min(room, settings.max_prompt_tokens or room)
    prompts = []
    skipped = []
    for prompt, length in encoded_prompts(data, tokenizer, settings, limit, for_math, tools):
        # An environment may write the whole prompt.
        if length <= limit and (length or not prompt.problem.messages[-1]["content"]):
            prompts.append(prompt)
        else:
            skipped.append(length)
    if not prompts:
        raise UsageError(
            f"all {len(skipped)} prompts are too long: the shortest has {min(skipped)} tokens and the limit "
            f"is {limit}. Lower --max-new-tokens or raise --max-prompt-tokens."
        )
    if skipped:
        notify(
            f"Skipped {len(skipped)} of {len(data.problems)} prompts that are too long: over {limit} tokens."
        )
    if count := sum(is_templated(prompt.problem, tokenizer.turn_tokens) for prompt in prompts):
        notify(templated_notice(count))
    own_options = (problem.template_options for problem in data.problems)
    for notice in unread_options_notices(own_options, settings.chat_format(tokenizer)):
        notify(notice)
    return prompts


def describe_prompts(
    prompts: Sequence[Prompt], tokenizer: "Tokenizer", settings: PromptSettings
) -> list[str]:
    first = f"First prompt: {tokenizer.decode([prompts[0].ids], special_tokens=True)[0]!r}"
    if not (settings.chat_template and tokenizer.has_chat_template):
        first += " (no chat template)"
    stops = tokenizer.decode([[token] for token in tokenizer.stop_ids], special_tokens=True)
    return [first, f"Stop ids: {list(tokenizer.stop_ids)}: {stops}"]
