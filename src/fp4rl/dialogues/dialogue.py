"""One response of several turns: what the model says, and what its tools and its environment say back.

Ids are only ever appended. What was sampled is read as text for the tools, but never tokenized again.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fp4rl.chat.formats import ChatFormat
from fp4rl.chat.messages import Call, Message
from fp4rl.chat.tool_calls import Fault, Reply
from fp4rl.processes.parent import ConnectionLost
from fp4rl.response import Response
from fp4rl.sampler.settings import Request
from fp4rl.tasks import Problem, Prompt, PromptSettings, RewardError
from fp4rl.tasks.grading.answers import is_reasoning
from fp4rl.tasks.rewards.attempts import Attempt, Rewards
from fp4rl.tasks.rewards.settings import RewardSettings
from fp4rl.tasks.tools.host import SessionConnection, ToolHost, environment_failure
from fp4rl.tasks.tools.session import error_result, timeout_result

FAULTS = ("tool_errors", "tool_timeouts", "tool_results_cut", "malformed_calls")
COUNTS = ("turns", "inserted_tokens", "tool_calls", *FAULTS)
_TOKENS_OF_A_TAG = 16

Result = TypeVar("Result")
Coroutine = Generator[SessionConnection | Request | list[int], Any, Result]
"""What it yields, and is then sent:

- a connection, and None once that has a reply or its deadline has passed;
- the first turn's Request, or the ids to insert before a later turn, and the Response up to that turn's end.
"""


class Episode(NamedTuple):
    """A dialogue that has ended."""

    response: Response
    attempt: Attempt
    counts: Counter[str]
    longest_turn: int


@dataclass(frozen=True)
class DialogueContext:
    """What all of a run's dialogues share."""

    host: ToolHost
    chat: ChatFormat
    settings: RewardSettings
    prompting: PromptSettings
    for_math: bool
    max_prefix_tokens: int
    """The most tokens that may come before a turn."""
    on_fault: Callable[[str, str], None]
    """Is given each fault's kind and details."""


class Dialogue:
    def __init__(self, context: DialogueContext, seed: int) -> None:
        self.context = context
        self.settings = context.settings
        self.tokenizer = context.chat.tokenizer
        self._chat = context.chat
        self._seed = seed
        self._counts = Counter[str]()
        self._connection: SessionConnection | None = None
        self._has_environment = bool(self.settings.environment)
        self._lost_environment = False

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _asked(self, problem: Problem) -> list[Message]:
        return self.context.prompting.messages(problem, self.context.for_math)

    def _ask(self, method: str, *arguments: Any, seconds: float) -> Coroutine[dict[str, Any]]:
        if self._connection is None:
            self._connection = self.context.host.open(self._seed)
        self._connection.send(method, *arguments, seconds=seconds)
        yield self._connection
        return self._connection.receive()

    def _ask_environment(self, method: str, *arguments: Any) -> Coroutine[dict[str, Any]]:
        """The model has no hand in how these fail, so a failure stops the run, as a reward's does."""
        try:
            return (yield from self._ask(method, *arguments, seconds=self.settings.reward_timeout))
        except (ConnectionLost, TimeoutError) as error:
            name = "reward" if method == "score" else method
            raise RewardError(environment_failure(name, error)) from None

    def _reset_environment(self, prompt: Prompt) -> Coroutine[Prompt]:
        """Returns the prompt with what the environment adds to it."""
        context = self.context
        problem = prompt.problem
        row = {**problem.columns, "prompt": problem.prompt}
        observation = yield from self._ask_environment("reset", row)
        if observation["text"]:
            problem = _with_observation(problem, observation["text"])
            prompt = Prompt(problem, self._chat.prompts([self._asked(problem)])[0])
        if not any(turn["content"] for turn in problem.messages):
            raise RewardError(
                "a row has no prompt, and the environment's reset returned none. Give one of them."
            )
        if len(prompt.ids) > context.max_prefix_tokens:
            raise RewardError(
                f"the environment's reset made a prompt of {len(prompt.ids)} tokens, but the model has room for "
                f"{context.max_prefix_tokens}. Shorten it, or lower --max-new-tokens."
            )
        return prompt

    def _call_tool(self, call: Call) -> Coroutine[dict[str, Any]]:
        if self._lost_environment:
            return error_result("tool_errors", "The environment has stopped.")
        seconds = self.settings.tool_timeout
        most_tokens = self.settings.max_result_tokens
        try:
            return (
                yield from self._ask("call", call.name, call.arguments, seconds, most_tokens, seconds=seconds)
            )
        except (ConnectionLost, TimeoutError) as error:
            self.close()
            self._lost_environment = self._has_environment
            if isinstance(error, TimeoutError):
                return timeout_result(call.name, seconds)
            return error_result("tool_errors", f"{call.name} crashed.", f"{call.name} ended its process.")

    def _tool_message(self, name: str, result: dict[str, Any]) -> Message:
        if "fault" in result:
            self._count_fault(result["fault"], result["detail"])
        content = result["content"]
        ids = self.tokenizer.encode([content], special_tokens=False)[0]
        most = self.settings.max_result_tokens
        if len(ids) > most:
            self._count_fault("tool_results_cut", f"{name} returned more than --max-result-tokens, {most}.")
            kept = self.tokenizer.decode([ids[:most]], special_tokens=True)[0]
            content = f"{kept}\n[The result is too long, and was cut here.]"
        return {"role": "tool", "name": name, "content": content}

    def _count_fault(self, fault: str, detail: str) -> None:
        self._counts[fault] += 1
        self.context.on_fault(fault, detail)

    def _answers(self, reply: Reply) -> Coroutine[list[Message]]:
        """An empty list ends the dialogue. Calls run one after another, because each may change the environment."""
        self._counts["tool_calls"] += len(reply.calls) + len(reply.faults)
        answers = []
        for call in reply.as_written():
            if isinstance(call, Fault):
                answers.append(self._tool_message("unknown", error_result("malformed_calls", call.reason)))
                continue
            result = yield from self._call_tool(call)
            answer = self._tool_message(call.name, result)
            if call.id:
                answer["tool_call_id"] = call.id
            answers.append(answer)
        if not answers and self.context.host.responds and not self._lost_environment:
            observation = yield from self._ask_environment("respond", reply.content)
            if observation["text"] is not None:
                answers.append({"role": "user", "content": observation["text"]})
        return answers

    def _opens_reasoning(self, ids: Sequence[int]) -> bool:
        return is_reasoning(self.tokenizer.decode([ids[-_TOKENS_OF_A_TAG:]], special_tokens=True)[0])

    def _read_turn(self, ids: list[int], prefill: str, in_reasoning: bool) -> Reply:
        """The prefill may begin a call, but is no part of a turn that holds none."""
        text = self.tokenizer.response_texts([ids])[0]
        if self.context.host.has_tools:
            reply = self._chat.read(prefill + text, in_reasoning)
            if reply.calls or reply.faults:
                return reply
        return Reply(text, [], [])

    def play(self, prompt: Prompt, stream: int, step: int, steps: int) -> Coroutine[Episode]:
        self._chat = self.context.chat.with_own(prompt.problem.tools, prompt.problem.template_options)
        if self._has_environment:
            prompt = yield from self._reset_environment(prompt)
        response: Response = yield Request(prompt.ids, stream)
        turns: list[Message] = []
        turn_start = 0
        longest_turn = 0
        prefill = prompt.problem.prefill or ""
        in_reasoning = self._opens_reasoning(list(prompt.ids))
        while True:
            ids = response.token_ids[turn_start:].tolist()
            self._counts["turns"] += 1
            longest_turn = max(longest_turn, len(ids))
            reply = self._read_turn(ids, prefill, in_reasoning)
            turns.append(reply.message())
            # Also after the last turn, whose move the environment must see to reward it.
            answers = yield from self._answers(reply)
            if not answers or self._counts["turns"] == self.settings.max_turns:
                break
            is_closed = ids[-1] in self.tokenizer.stop_ids
            inserted = self._chat.between(answers, is_closed, before=[*self._asked(prompt.problem), *turns])
            turn_start = len(response) + len(inserted)
            if len(prompt.ids) + turn_start > self.context.max_prefix_tokens:
                response = dataclasses.replace(response, finished=False)
                break
            turns += answers
            self._counts["inserted_tokens"] += len(inserted)
            prefill = ""
            in_reasoning = self._opens_reasoning(inserted)
            response = yield inserted
        token_ids = response.token_ids.tolist()
        attempt = Attempt(prompt.problem, reply.content, token_ids, response.finished, in_reasoning, turns)
        if self._has_environment and not self._lost_environment:
            scored = yield from self._ask_environment("score", attempt, step, steps)
            attempt = attempt._replace(scores=[Rewards(**score) for score in scored["scores"]])
        return Episode(response, attempt, self._counts, longest_turn)


def _with_observation(problem: Problem, observed: str) -> Problem:
    """As in TRL, it follows the last user message with nothing between."""
    place = max((at for at, turn in enumerate(problem.messages) if turn["role"] == "user"), default=0)
    messages = list(problem.messages)
    messages[place] = messages[place] | {"content": messages[place]["content"] + observed}
    return dataclasses.replace(problem, messages=messages)
