"""Tool calls, from a model whose tokens are dictated."""

import json

import numpy as np
import pytest
from transformers.utils import get_json_schema

from fp4rl.chat.formats import ChatFormat
from fp4rl.chat.tool_calls import Call, Reply
from fp4rl.sampler.burst import Decoded
from tests.support.chat import CHATML


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """


TOOLS, QUESTION = [get_json_schema(add)], {"role": "user", "content": "1 + 2?"}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": "é"}}</tool_call>'
ASK = {"model": "tiny", "messages": [QUESTION], "tools": TOOLS, "seed": 0, "max_tokens": 300}


@pytest.fixture
def dictate(served, monkeypatch):
    def dictate(text):
        script = np.array([*served.tokenizer.encode([text])[0], served.tokenizer.stop_ids[0]])

        def run(burst):
            tokens = script[burst.positions[:1] - burst.prefix_lengths]
            return Decoded(
                burst.room.clip(max=1), tokens, {"logprobs": np.zeros(tokens.shape, np.float32)}, tokens * 0
            )

        monkeypatch.setattr(served.sampler.runner, "run", run)
        monkeypatch.setattr("fp4rl.sampler.prefill.Prefiller.run", lambda *_: None)

    return dictate


def test_calls_are_read_streamed_alike_and_can_be_sent_back_with_their_results(served, dictate):
    dictate(f"I will add.\n{CALL}\n{CALL}")
    (choice,) = served.client.chat.completions.create(**ASK).choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "I will add.")
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == [
        ("add", {"a": 1, "b": "é"})
    ] * 2
    with served.client.chat.completions.stream(**ASK) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert (streamed.finish_reason, streamed.message.content) == ("tool_calls", "I will add.")
    assert [(c.id, c.function.arguments) for c in streamed.message.tool_calls] == [
        (c.id, c.function.arguments) for c in calls
    ]
    assert calls[0].id != calls[1].id
    dictate("3")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "three"} for call in calls]
    turn = Reply("I will add.", [Call("add", {"a": 1, "b": "é"})] * 2, []).message()
    (expected,) = ChatFormat(served.tokenizer, TOOLS).prompts([[QUESTION, turn, *results]])
    for message in (choice.message, streamed.message):
        answer = served.client.chat.completions.create(
            **ASK | {"messages": [QUESTION, message, *results]}, extra_body={"return_token_ids": True}
        )
        assert tuple(answer.prompt_token_ids) == expected and answer.choices[0].message.content == "3"
    assert all(part in served.tokenizer.decode([expected])[0] for part in ("One number.", CALL, "three"))


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (CALL, {"tool_choice": "none"}),
        (CALL, {"tools": []}),
        (CALL, {"extra_body": {"chat_template_kwargs": {"thinking": True}}}),
        ("<tool_call>{oops}</tool_call>", {}),
    ],
    ids=["not asked for", "no tools", "within reasoning", "unreadable"],
)
def test_what_is_no_call_stays_text(served, dictate, text, fields):
    dictate(text)
    (choice,) = served.client.chat.completions.create(**ASK | fields).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


def test_a_call_alone_has_no_content_and_one_at_the_limit_says_so(served, dictate):
    dictate(CALL)
    length = len(served.tokenizer.encode([CALL])[0])
    (choice,) = served.client.chat.completions.create(**ASK | {"max_tokens": length}).choices
    assert (choice.message.content, len(choice.message.tool_calls), choice.finish_reason) == (
        None,
        1,
        "length",
    )


def prompt_of(served, **fields):
    answer = served.http.post("/v1/chat/completions", json=ASK | {"return_token_ids": True} | fields)
    assert answer.status_code == 200, answer.text
    return served.tokenizer.decode([answer.json()["prompt_token_ids"]], True)[0]


def asking(*ids):
    function = {"name": "add", "arguments": "{}"}
    return {"role": "assistant", "tool_calls": [{"id": name, "function": function} for name in ids]}


def test_results_follow_the_order_of_their_calls(served, dictate):
    dictate("3")
    results = [{"role": "tool", "tool_call_id": name, "content": f"for {name}"} for name in ("c2", "c1")]
    prompt = prompt_of(served, messages=[QUESTION, asking("c1", "c2"), *results])
    assert prompt.index("for c1") < prompt.index("for c2")


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_reasoning_that_is_sent_back_reaches_the_template(served, dictate, monkeypatch, key):
    dictate("3")
    template = CHATML.replace("{{ turn.content }}", "[{{ turn.reasoning_content }}]{{ turn.content }}")
    monkeypatch.setattr(served.tokenizer.inner, "chat_template", template)
    result = {"role": "tool", "tool_call_id": "c1", "content": "3"}
    assert "[look]" in prompt_of(served, messages=[QUESTION, asking("c1") | {key: "look"}, result])


def test_without_parallel_calls_the_first_comes_alone_and_strict_is_accepted(served, dictate):
    dictate(f"{CALL}\n{CALL.replace('1', '2')}")
    strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    answer = served.client.chat.completions.create(**ASK | {"tools": strict}, parallel_tool_calls=False)
    (call,) = answer.choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["a"] == 1


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("choice", "opening"),
    [
        ("required", '<tool_call>{"name": "'),
        ({"type": "function", "function": {"name": "add"}}, '<tool_call>{"name": "add", "arguments":'),
    ],
    ids=["required", "named"],
)
def test_a_forced_call_is_begun_for_the_model(served, dictate, choice, opening, thinking):
    dictate(CALL.removeprefix(opening) + CALL.replace("add", "other"))
    tools = [*TOOLS, {"type": "function", "function": {"name": "other"}}]
    fields = {"tools": tools, "tool_choice": choice}
    options = {"chat_template_kwargs": {"thinking": thinking}}
    prompt = prompt_of(served, **fields, **options)
    assert prompt.endswith(opening) and prompt.count("</think>") == thinking
    (said,) = served.client.chat.completions.create(**ASK | fields, extra_body=options).choices
    names = [call.function.name for call in said.message.tool_calls]
    assert names == (["add", "other"] if choice == "required" else ["add"])
    assert (said.message.content, said.finish_reason) == (None, "tool_calls")


def test_a_forced_call_that_the_model_spoils_stays_text(served, dictate):
    dictate(" oops")
    (said,) = served.client.chat.completions.create(**ASK, tool_choice="required").choices
    assert said.message.content == '<tool_call>{"name": "add", "arguments": oops'
    assert (said.message.tool_calls, said.finish_reason) == (None, "stop")
