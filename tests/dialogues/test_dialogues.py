"""What tools and environments do to a dialogue, with an actor in the model's place."""

import json
import resource
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fp4rl.chat.formats import DROPS_REASONING
from fp4rl.dialogues.runner import Dialogues
from fp4rl.errors import UsageError
from fp4rl.response import Response
from fp4rl.runs.interrupts import Abandoned
from fp4rl.sampler import Request, Sampling
from fp4rl.tasks import Problem, Prompt, PromptSettings
from fp4rl.tasks.rewards.settings import RewardSettings
from fp4rl.tasks.task import Task
from fp4rl.tasks.tools import host
from tests.support.chat import chatml_tokenizer
from tests.support.models import CPU
from tests.support.processes import is_running
from tests.support.templates import text_of, tokenizer_with

TOOLS = "tests.support.tools"
TOKENIZER = chatml_tokenizer()
PROMPT = Prompt(Problem([{"role": "user", "content": "Go."}], ""), (1, 2, 3))


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Actor:
    """A sampler that says the turns of the script that a request's stream numbers."""

    max_batch = 8

    def __init__(self, scripts):
        self.model = SimpleNamespace(backend=SimpleNamespace(exact=True), device=CPU)
        self.scripts, self.said, self.busy = list(map(iter, scripts)), {}, {}

    def add(self, request, sampling, pauses):
        self.said[request.stream] = request.prompt_ids, [], []
        self.resume(request.stream, [])
        return request.stream

    def resume(self, ticket, inserted):
        prompt, ids, mask = self.said[ticket]
        text = next(self.scripts[ticket])
        turn = TOKENIZER.encode([text.removesuffix("…") + "<|im_end|>" * (not text.endswith("…"))])[0]
        ids += [*inserted, *turn]
        mask += [False] * len(inserted) + [True] * len(turn)
        logprobs, is_finished = np.zeros(len(ids), np.float32), not text.endswith("…")
        self.busy[ticket] = Response(prompt, np.array(ids), logprobs, is_finished, loss_mask=np.array(mask))

    def step(self):
        ended, self.busy = self.busy, {}
        return ended

    def abort(self, ticket):
        del self.said[ticket]


def player(**settings):
    messages = []
    task = Task(RewardSettings(**settings), messages.append)

    def play(*scripts, room=10_000, seconds=30, **options):
        task.settings = replace(task.settings, tool_timeout=seconds)
        actor, requests = Actor(scripts), [Request(PROMPT.ids, stream) for stream in range(len(scripts))]
        dialogues = Dialogues(task, TOKENIZER, PromptSettings(), room)
        played = dialogues.play(actor, [PROMPT] * len(scripts), requests, Sampling(1), **options)
        assert not actor.said
        return played

    return SimpleNamespace(play=play, task=task, messages=messages)


@pytest.fixture(scope="module")
def unruly():
    own = player(tools=TOOLS, environment=f"{TOOLS}:Unruly", max_result_tokens=200, max_turns=4)
    yield own
    own.task.close()


def results(played):
    return [turn["content"] for turn in played.attempt.turns if turn["role"] == "tool"]


def rewards(own, played):
    return own.task.reward([each.attempt for each in played], 0, 0).values


def test_typed_functions_and_public_methods_are_offered(unruly):
    names = [schema["function"]["name"] for schema in unruly.task.schemas]
    assert names[:3] == ["add", "count_up", "crash"]
    assert not {"reset", "get_reward", "uses_the_tool", "untyped_helper"} & {*names}
    assert "no tools: untyped_helper, turns_heard." in unruly.messages[0]


def test_a_dialogue_is_its_messages_with_the_sampled_turns_unmasked(unruly):
    script = [
        "Let me see.\n" + call("add", a=1, b="2") + call("count_up"),
        "Still thinking" + call("count_up") + "…",
        "3",
    ]
    (played,) = unruly.play(script)
    ids, mask = played.response.token_ids, played.response.loss_mask
    assert TOKENIZER.decode([ids[mask]], True)[0] == f"{script[0]}<|im_end|>{script[1][:-1]}3<|im_end|>"
    assert TOKENIZER.decode([ids[~mask]], True)[0] == (
        "\n<|im_start|>user\n<tool_response>3</tool_response>\n<tool_response>1</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
        "<|im_end|>\n<|im_start|>user\n<tool_response>2</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert played.attempt.turns[0]["content"] == "Let me see."
    assert played.attempt.turns[0]["tool_calls"][1] == {
        "type": "function",
        "function": {"name": "count_up", "arguments": {}},
    }
    assert played.attempt.turns[1] == {"role": "tool", "name": "add", "content": "3"}
    assert (played.attempt.text, played.response.finished, rewards(unruly, [played])) == ("3", True, [2])
    assert played.counts == {"turns": 3, "tool_calls": 3, "inserted_tokens": (~mask).sum()}


def test_results_keep_the_places_and_ids_of_their_calls(unruly):
    with_id = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}, "id": "abcDEF123"}</tool_call>'
    (played,) = unruly.play(["<tool_call>{oops</tool_call>" + with_id, "3"])
    _, fault, result, _ = played.attempt.turns
    assert "cannot be read" in fault["content"]
    assert (result["content"], result["tool_call_id"]) == ("3", "abcDEF123")


def test_later_turns_follow_the_problems_system_turn_and_options(unruly, monkeypatch):
    switch = "thinking and '/think' in messages[0].content"
    template = TOKENIZER.inner.chat_template.replace("if thinking", f"if {switch}")
    monkeypatch.setattr(TOKENIZER.inner, "chat_template", template)
    messages = [{"role": "system", "content": "/think"}, *PROMPT.problem.messages]
    problem = Problem(messages, "", template_options={"thinking": True})
    dialogues = Dialogues(unruly.task, TOKENIZER, PromptSettings(), 10_000)
    actor = Actor([[call("count_up"), "."]])
    (played,) = dialogues.play(actor, [Prompt(problem, PROMPT.ids)], [Request(PROMPT.ids, 0)], Sampling(1))
    assert text_of(TOKENIZER, played.response.token_ids).endswith("assistant\n<think>\n.<|im_end|>")


@pytest.mark.parametrize(("template", "count"), [("deepseek_r1_distill", 1), ("qwen3", 0)])
def test_a_template_that_drops_reasoning_before_results_is_named_once(unruly, monkeypatch, template, count):
    notices = []
    monkeypatch.setattr(unruly.task, "notify", notices.append)
    Dialogues(unruly.task, tokenizer_with(template), PromptSettings(), 10_000)
    assert notices == [DROPS_REASONING] * count


def test_each_fault_is_told_and_counted_and_costs_no_environment_its_state(unruly):
    faults = [
        (call("fail"), "tool_errors", "no such city"),
        (call("leave"), "tool_errors", "3"),
        (call("power"), "tool_timeouts", "power did not return within 2 seconds"),
        (call("later", seconds=60), "tool_timeouts", "later did not return"),
        (call("flood"), "tool_results_cut", "was cut here"),
        (call("ad", a=1), "malformed_calls", "Did you mean 'add'?"),
        (call("add", a=1), "malformed_calls", "needs the argument b"),
        (call("add", a=1, b=2, c=3), "malformed_calls", "has no argument c"),
        (call("add", a=1, b="two"), "malformed_calls", "The argument b of add is wrong"),
        (call("add")[:-15], "malformed_calls", "cannot be read"),
    ]
    played = unruly.play(
        *([call("count_up"), turn, call("later", seconds=0) + call("count_up"), "."] for turn, *_ in faults),
        seconds=2,
    )
    for each, (_, fault, message) in zip(played, faults, strict=True):
        first, told, *last = results(each)
        assert (first, last, message in told, len(told) < 1000) == ("1", ["awake", "2"], True, True)
        assert {name: count for name, count in each.counts.items() if name != "inserted_tokens"} == {
            "turns": 4,
            "tool_calls": 4,
            fault: 1,
        }
    assert rewards(unruly, played) == [2] * len(faults)


def test_a_call_that_dies_or_must_be_killed_loses_its_own_environment_alone(unruly, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_GRACE_SECONDS", 0.5)
    turns = [call("crash"), call("freeze", file=str(tmp_path / "child")), call("count_up")]
    played = unruly.play(*([turn, call("count_up"), "."] for turn in turns), seconds=1)
    stopped = str({"error": "The environment has stopped."})
    assert list(map(results, played)) == [
        [str({"error": "crash crashed."}), stopped],
        [str({"error": "freeze did not return within 1 seconds."}), stopped],
        ["1", "2"],
    ]
    assert np.isnan(rewards(unruly, played)).tolist() == [True, True, False]
    time.sleep(0.1)
    assert not is_running((tmp_path / "child").read_text())


def test_others_go_on_while_a_tool_runs(unruly, tmp_path):
    file = str(tmp_path / "file")
    waiting, _ = unruly.play(
        [call("wait_for", file=file), "."], [call("count_up"), call("touch", file=file), "."]
    )
    assert results(waiting) == ["seen"]


def test_the_last_turns_calls_count_but_are_not_answered(unruly):
    (limited,), (cramped,) = (unruly.play([call("count_up")] * 9, room=room) for room in (10_000, 150))
    assert (results(limited), limited.response.finished) == (["1", "2", "3"], True)
    assert (cramped.counts["turns"], cramped.response.finished) == (2, False)
    assert rewards(unruly, [limited, cramped]) == [4, 2]
    assert limited.response.loss_mask[-1] and cramped.response.loss_mask[-1]


def test_a_slow_tool_does_not_hold_up_a_stop(unruly):
    with pytest.raises(Abandoned):
        unruly.play([call("later", seconds=60)], stop_requests=[15])


def test_dialogues_take_turns_under_a_low_limit_on_open_files(unruly):
    unruly.play(["."])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(int(file.name) for file in Path("/dev/fd").iterdir())
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 8, limits[1]))
    try:
        played = unruly.play(*[[call("count_up"), "."]] * 16)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert rewards(unruly, played) == [1] * 16


USES_TORCH = """
import torch

torch.set_num_threads(2)
TABLE = torch.ones(1024, 1024).exp().log()


def total() -> int:
    return int((TABLE @ TABLE).round().gt(0).sum())
"""


def test_a_tool_may_use_torch_after_its_file_has_used_several_threads(tmp_path):
    (tmp_path / "own.py").write_text(USES_TORCH)
    own = player(tools=str(tmp_path / "own.py"), reward="math")
    (played,) = own.play([call("total"), "."], seconds=15)
    own.task.close()
    assert results(played) == [str(1024 * 1024)]


def test_tools_that_are_objects_run_here_and_are_left_when_they_hang():
    seen = []

    def note(text: str, seconds: float = 0) -> list[str]:
        time.sleep(seconds)
        seen.append(text)
        return seen

    own = player(tools=(note,), reward="math")
    (played,) = own.play([call("note", text="late", seconds=5), call("note", text=7), "."], seconds=1)
    assert (results(played)[1], played.counts["tool_timeouts"]) == ("['7']", 1)
    assert "python:note was given as an object, so it runs in this process" in own.messages[0]


@pytest.mark.parametrize(
    ("code", "settings", "cause"),
    [
        ("def f(x): pass", {"tools": "{}"}, "no public function with types"),
        ("def f(x: int, y): pass", {"tools": "{}"}, "its parameter y needs a type"),
        ("import io\ndef f(x: io.StringIO): pass", {"tools": "{}"}, "JSON cannot give its types"),
        ("def f(x: int): pass", {"tools": "{}:ff"}, "no such function. Did you mean 'f'"),
        ("import nothing_like_it", {"tools": "{}"}, "raised ModuleNotFoundError"),
        ("class E: pass", {"environment": "{}:E"}, "has no method reset"),
        ("class E: pass", {"environment": "{}"}, "file.py:Class"),
        ("class E:\n def __init__(self): 1 / 0\n def reset(self): pass", {"environment": "{}:E"}, "line 2"),
        (
            "def f(x: int): pass",
            {"tools": "{}", "reward": "math", "reward_weights": (1, 2)},
            "one for each reward",
        ),
        ("", {"max_turns": 3}, "come with --tools"),
    ],
)
def test_mistakes_are_named_before_work_starts(tmp_path, code, settings, cause):
    (file := tmp_path / "own.py").write_text(code)
    filled = {
        name: value.format(file) if isinstance(value, str) else value for name, value in settings.items()
    }
    with pytest.raises(UsageError, match=cause):
        player(**filled, reward_process=False)
