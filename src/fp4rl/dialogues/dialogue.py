"""One response of several turns: what the model says, and what its tools and its environment say back.

Ids are only ever appended. What was sampled is read as text for the tools, but never tokenized again.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fp4rl.chat.formats import ChatFormat
from fp4rl.chat.tool_calls import Call, Message, Reply, parse_reply
from fp4rl.response import Response
from fp4rl.sampler.settings import Request
from fp4rl.tasks import Problem, Prompt, PromptSettings, RewardError
from fp4rl.tasks.grading.answers import is_reasoning
from fp4rl.tasks.rewards.attempts import Attempt, Rewards
from fp4rl.tasks.rewards.settings import RewardSettings
from fp4rl.tasks.tools.host import Line, LineLost, ToolHost
from fp4rl.tasks.tools.session import timed_out, told

FAULTS = ("tool_errors", "tool_timeouts", "tool_results_cut", "malformed_calls")
COUNTS = ("turns", "inserted_tokens", "tool_calls", *FAULTS)
_TOKENS_OF_A_TAG = 16

Result = TypeVar("Result")
Waits = Generator[Line | Request | list[int], Any, Result]
"""It yields a line whose answer it waits for, or a first turn's request or a later turn's ids, to get a Response."""


class Played(NamedTuple):
    response: Response
    attempt: Attempt
    counts: Counter[str]
    longest_turn: int


@dataclass(frozen=True)
class Rules:
    """What all of a run's dialogues share."""

    host: ToolHost
    chat: ChatFormat
    settings: RewardSettings
    prompting: PromptSettings
    for_math: bool
    room: int
    """The most tokens that may come before a turn."""
    note: Callable[[str, str], None]
    """Is told each fault's kind and details."""


class Dialogue:
    def __init__(self, rules: Rules, seed: int) -> None:
        self.rules, self.settings, self.tokenizer = rules, rules.settings, rules.chat.tokenizer
        self._seed, self._counts = seed, Counter[str]()
        self._line: Line | None = None
        self._has_environment = bool(self.settings.environment)
        self._lost_environment = False

    def close(self) -> None:
        if self._line:
            self._line.close()
        self._line = None

    def _ask(self, method: str, *arguments: Any, seconds: float) -> Waits[dict[str, Any]]:
        self._line = self._line or self.rules.host.open(self._seed)
        yield self._line.ask(method, *arguments, seconds=seconds)
        return self._line.answer()

    def _ask_environment(self, method: str, *arguments: Any) -> Waits[dict[str, Any]]:
        """The model has no hand in how these fail, so a failure stops the run, as a reward's does."""
        try:
            return (yield from self._ask(method, *arguments, seconds=self.settings.reward_timeout))
        except LineLost as lost:
            how = "did not return within --reward-timeout" if lost.was_overdue else "ended its process"
            raise RewardError(
                f"the environment's {method.replace('score', 'reward')} {how}. Fix it."
            ) from None

    def _start(self, prompt: Prompt) -> Waits[Prompt]:
        problem = prompt.problem
        observed = (yield from self._ask_environment("reset", {**problem.columns, "prompt": problem.prompt}))[
            "text"
        ]
        if observed:
            problem = _with_observation(problem, observed)
            (ids,) = self.rules.chat.prompts([self.rules.prompting.messages(problem, self.rules.for_math)])
            prompt = Prompt(problem, ids)
        if not any(turn["content"] for turn in problem.messages):
            raise RewardError(
                "a row has no prompt, and the environment's reset returned none. Give one of them."
            )
        if len(prompt.ids) > self.rules.room:
            raise RewardError(
                f"the environment's reset made a prompt of {len(prompt.ids)} tokens, but the model has room for "
                f"{self.rules.room}. Shorten it, or lower --max-new-tokens."
            )
        return prompt

    def _outcome(self, call: Call) -> Waits[dict[str, Any]]:
        settings = self.settings
        if self._lost_environment:
            return told("tool_errors", "The environment has stopped.")
        limits = (settings.tool_timeout, settings.max_result_tokens)
        try:
            return (yield from self._ask("call", *call, *limits, seconds=settings.tool_timeout))
        except LineLost as lost:
            self.close()
            self._lost_environment = self._has_environment
            if lost.was_overdue:
                return timed_out(call.name, settings.tool_timeout)
            return told("tool_errors", f"{call.name} crashed.", f"{call.name} ended its process.")

    def _result(self, name: str, outcome: dict[str, Any]) -> Message:
        content, most = outcome["content"], self.settings.max_result_tokens
        if "fault" in outcome:
            self._count(outcome["fault"], outcome["detail"])
        if len(ids := self.tokenizer.encode([content], special_tokens=False)[0]) > most:
            self._count("tool_results_cut", f"{name} returned more than --max-result-tokens, {most}.")
            content = (
                f"{self.tokenizer.decode([ids[:most]], True)[0]}\n[The result is too long, and was cut here.]"
            )
        return {"role": "tool", "name": name, "content": content}

    def _count(self, fault: str, detail: str) -> None:
        self._counts[fault] += 1
        self.rules.note(fault, detail)

    def _answers(self, reply: Reply) -> Waits[list[Message]]:
        """None end the dialogue. Calls run one after another, because each may change the environment."""
        self._counts["tool_calls"] += len(reply.calls) + len(reply.faults)
        answers = []
        for call in reply.calls:
            answers.append(self._result(call.name, (yield from self._outcome(call))))
        answers += [self._result("unknown", told("malformed_calls", fault)) for fault in reply.faults]
        if not answers and self.rules.host.responds and not self._lost_environment:
            text = (yield from self._ask_environment("respond", reply.content))["text"]
            answers += [] if text is None else [{"role": "user", "content": text}]
        return answers

    def _opens_reasoning(self, ids: Sequence[int]) -> bool:
        return is_reasoning(self.tokenizer.decode([ids[-_TOKENS_OF_A_TAG:]], special_tokens=True)[0])

    def play(self, prompt: Prompt, stream: int, step: int, steps: int) -> Waits[Played]:
        if self._has_environment:
            prompt = yield from self._start(prompt)
        response: Response = yield Request(prompt.ids, stream)
        turns, before, start, longest = list[Message](), list(prompt.ids), 0, 0
        opening = prompt.problem.prefill or ""
        while True:
            ids, reasons = response.token_ids[start:].tolist(), self._opens_reasoning(before)
            self._counts["turns"] += 1
            text, longest = self.tokenizer.response_texts([ids])[0], max(longest, len(ids))
            reply = parse_reply(opening + text, reasons) if self.rules.chat.tools else Reply(text, [], [])
            reply = reply if reply.calls or reply.faults else Reply(text, [], [])
            turns.append(reply.message())
            # Also after the last turn, whose move the environment must see to reward it.
            answers = yield from self._answers(reply)
            if not answers or self._counts["turns"] == self.settings.max_turns:
                break
            before = self.rules.chat.between(answers, is_closed=ids[-1] in self.tokenizer.stop_ids)
            start, opening = len(response) + len(before), ""
            if len(prompt.ids) + start > self.rules.room:
                response = dataclasses.replace(response, finished=False)
                break
            turns += answers
            self._counts["inserted_tokens"] += len(before)
            response = yield before
        attempt = Attempt(
            prompt.problem, reply.content, response.token_ids.tolist(), response.finished, reasons, turns
        )
        if self._has_environment and not self._lost_environment:
            scores = (yield from self._ask_environment("score", attempt, step, steps))["scores"]
            attempt = attempt._replace(scores=[Rewards(**score) for score in scores])
        return Played(response, attempt, self._counts, longest)


def _with_observation(problem: Problem, observed: str) -> Problem:
    """As in TRL, it follows the last user message with nothing between."""
    place = max((at for at, turn in enumerate(problem.messages) if turn["role"] == "user"), default=0)
    messages = list(problem.messages)
    messages[place] = messages[place] | {"content": messages[place]["content"] + observed}
    return dataclasses.replace(problem, messages=messages)
