"""Problems as the model sees them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from fp4rl.errors import UsageError, require, require_at_least
from fp4rl.tasks.columns import Columns
from fp4rl.tasks.loading import DataSet, load_data
from fp4rl.tasks.problem import Problem

if TYPE_CHECKING:
    from fp4rl.models import Tokenizer

_NAMES_A_FORMAT = re.compile(r"Answer:|\\boxed|####")
_HASHES_INSTRUCTION = 'Think step by step, then give the final answer after "####".'
_BOX_INSTRUCTION = r"Think step by step, and put the final answer in \boxed{}."


@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    prompt_column: str | None = None
    """The data's column of prompts, if it has none of the usual names. Dots reach into nested columns."""
    label_column: str | None = None
    """Likewise for labels."""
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

    def load(self, source: str, needs_labels: bool = True, notify: Callable[[str], None] = print) -> DataSet:
        data = load_data(
            source, needs_labels=needs_labels, columns=Columns(self.prompt_column, self.label_column)
        )
        if data.conflicts:
            notify(
                f"{len(data.conflicts)} prompts in {source} come with different labels. Each keeps its first; "
                "`fp4rl data` lists them."
            )
        if self.last_number:
            return replace(data, problems=[replace(p, answer_is_last_number=True) for p in data.problems])
        return data

    def messages(self, problem: Problem, for_math: bool = True) -> list[dict[str, str]]:
        """The problem's conversation with the instruction added to its last turn."""
        instruction = self.instruction
        if instruction is None and for_math and not problem.answer_is_last_number:
            named = any(_NAMES_A_FORMAT.search(message["content"]) for message in problem.messages)
            usual = _HASHES_INSTRUCTION if "####" in (problem.solution or "") else _BOX_INSTRUCTION
            instruction = "" if named else usual
        *earlier, last = problem.messages
        told = last | {"content": f"{last['content']}\n\n{instruction}"}
        return [*earlier, told] if instruction else problem.messages


class Prompt(NamedTuple):
    problem: Problem
    ids: tuple[int, ...]


def load_prompts(
    data: DataSet,
    tokenizer: "Tokenizer",
    settings: PromptSettings,
    room: int,
    notify: Callable[[str], None],
    for_math: bool = True,
) -> list[Prompt]:
    """Tokenize the problems. Those of more than `room` tokens are skipped and counted, never cut."""
    limit = min(room, settings.max_prompt_tokens or room)
    conversations = [settings.messages(problem, for_math) for problem in data.problems]
    encoded = tokenizer.encode_prompts(
        conversations, settings.chat_template, settings.parsed_template_options()
    )
    prompts = [prompt for prompt in map(Prompt, data.problems, encoded) if 0 < len(prompt.ids) <= limit]
    if not prompts:
        raise UsageError(
            f"all {len(encoded)} prompts are too long: the shortest has {min(map(len, encoded))} tokens and the limit "
            f"is {limit}. Lower --max-new-tokens or raise --max-prompt-tokens."
        )
    if len(prompts) < len(encoded):
        notify(
            f"Skipped {len(encoded) - len(prompts)} of {len(encoded)} prompts that are too long: over {limit} tokens."
        )
    return prompts
