"""What a warm start learns from: its rows, as prompts with the tokens to be learned."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError, require_setting
from fp4rl.models.initialization import train_tokenizer
from fp4rl.response import Response
from fp4rl.tasks import DataSet, Problem, Prompt, load_prompts
from fp4rl.tasks.data.columns import UNMARKED_COLUMN
from fp4rl.tasks.data.conversations import OPTIONS_COLUMN
from fp4rl.tasks.data.loading import pooled
from fp4rl.tasks.data.sources import listed, require_distinct_sources
from fp4rl.tasks.data.transcript_tokens import (
    TranscriptEncoder,
    before_last_turn,
    describe_dialogues,
    solution_ids,
    texts_for_a_tokenizer,
)
from fp4rl.tasks.data.transcripts import Transcript, load_supervised
from fp4rl.train.warmstart.config import WarmStartConfig

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")

Rows = Mapping[str, DataSet | list[Transcript]]
"""Problems or conversations, under the name of where they come from."""


def _target(problem: Problem) -> str:
    """GSM8K's solutions hold notes for a calculator, which the model does not have."""
    return _CALCULATOR_NOTE.sub("", problem.solution) if problem.solution else f"\\boxed{{{problem.label}}}"


def _problem_row(problem: Problem) -> dict[str, Any]:
    prompt = problem.messages if problem.is_chat else problem.messages[0]["content"]
    row: dict[str, Any] = {"prompt": prompt, "label": problem.label, "solution": problem.solution}
    if problem.tools:
        row["tools"] = problem.tools
    if problem.template_options:
        row[OPTIONS_COLUMN] = problem.template_options
    if problem.answer_is_last_number:
        row[UNMARKED_COLUMN] = True
    return row


def read_sources(sources: Sequence[str], config: WarmStartConfig, notify: Callable[[str], None]) -> Rows:
    """The sources that hold problems are pooled, and come first."""
    require_distinct_sources(sources)
    rows = {source: load_supervised(source, config, notify) for source in sources}
    sets = {source: data for source, data in rows.items() if isinstance(data, DataSet)}
    dialogues = {source: data for source, data in rows.items() if isinstance(data, list)}
    if config.target_accuracy is not None and not sets:
        has_labels = any(transcript.problem for transcript in itertools.chain(*dialogues.values()))
        rule = "come with problems, or with conversations that have labels and no tools"
        require_setting(config, "target_accuracy", has_labels, rule)
    if len(sets) > 1:
        whole = pooled(sets)
        if repeated := whole.duplicates - sum(data.duplicates for data in sets.values()):
            notify(f"Skipped {repeated:,} problems whose prompts came before, in another source.")
        sets = {listed(list(sets)): whole}
    return {**sets, **dialogues}


def texts_of(rows: Rows, config: WarmStartConfig) -> Iterator[str]:
    """For a fresh model's tokenizer."""
    for data in rows.values():
        if isinstance(data, list):
            yield from texts_for_a_tokenizer(data, train_tokenizer([], config.vocab_size))
        else:
            for problem in data.problems:
                yield from (message["content"] for message in config.messages(problem))
            yield from map(_target, data.problems)


class Examples:
    def __init__(
        self,
        rows: Rows,
        tokenizer: Tokenizer,
        positions: int,
        config: WarmStartConfig,
        notify: Callable[[str], None],
    ) -> None:
        self._tokenizer = tokenizer
        self._positions = positions
        self._config = config
        self._notify = notify
        self.responses: list[Response] = []
        self.prompts: list[Prompt] = []
        """Of the problems and the labelled conversations. Those of the latter lead up to their last turns."""
        for source, data in rows.items():
            room = config.max_problems - len(self.responses) if config.max_problems else None
            if room == 0:
                notify(f"{source} is not used, because --max-problems is reached before it.")
            elif isinstance(data, list):
                self._add_dialogues(data, source, room)
            else:
                self._add_problems(data, room)
        if config.target_accuracy is not None and not self.prompts:
            raise UsageError("no labelled conversation is left, but --target-accuracy needs one.")

    def _add_problems(self, data: DataSet, room: int | None) -> None:
        config = self._config
        prompts = load_prompts(data, self._tokenizer, config, self._positions - 1, self._notify)
        solutions = [_target(prompt.problem) for prompt in prompts]
        targets, notices = solution_ids(prompts, solutions, config.chat_format(self._tokenizer), config)
        for notice in notices:
            self._notify(notice)
        least, most = config.min_solution_tokens, config.max_solution_tokens
        pairs = [
            (p, t)
            for p, t in zip(prompts, targets, strict=True)
            if least <= len(t) <= min(most, self._positions - len(p.ids))
        ]
        limits = f"{config.min_solution_tokens} to {config.max_solution_tokens} tokens within the model's positions"
        if not pairs:
            raise UsageError(
                f"no solution has {limits}. Change --min-solution-tokens or --max-solution-tokens."
            )
        if len(pairs) < len(prompts):
            self._notify(
                f"Skipped {len(prompts) - len(pairs)} of {len(prompts)} problems whose solution does not have {limits}."
            )
        for prompt, target in pairs[:room]:
            self.prompts.append(prompt)
            self.responses.append(Response(prompt.ids, np.array(target)))

    def _add_dialogues(self, transcripts: list[Transcript], source: str, room: int | None) -> None:
        config = self._config
        lengths = range(config.min_solution_tokens, config.max_solution_tokens + 1)
        encoder = TranscriptEncoder(self._tokenizer, config, self._positions, lengths)
        pairs = list(itertools.islice(encoder.usable(transcripts, source), room))
        notices = encoder.notices(transcripts)
        if not pairs:
            raise UsageError(f"{source}: no conversation is left. {' '.join(notices)}")
        for notice in notices:
            self._notify(notice)
        self.prompts += [Prompt(t.problem, before_last_turn(example)) for t, example in pairs if t.problem]
        self.responses += [example for _, example in pairs]

    def fingerprint(self) -> str:
        """Of the tokens and of which are learned, so it covers the rows, the template and the tokenizer."""
        digest = hashlib.sha256()
        for response in self.responses:
            lengths = [len(response.prompt_ids), len(response)]
            for part in (lengths, response.prompt_ids, response.token_ids, response.sampled):
                digest.update(np.asarray(part, "<i8").tobytes())
        return digest.hexdigest()

    def problem_rows(self) -> list[dict[str, Any]]:
        return [_problem_row(prompt.problem) for prompt in self.prompts]

    def describe(self) -> list[str]:
        dialogues = [response for response in self.responses if response.loss_mask is not None]
        problems = len(self.responses) - len(dialogues)
        lines = [f"Data: {problems:,} problems"] if problems else []
        return lines + describe_dialogues(dialogues, self._tokenizer) if dialogues else lines
