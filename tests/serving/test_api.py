"""OpenAI's own client against a server on loopback."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fp4rl.learner import Learner
from fp4rl.models import load_model
from fp4rl.response import Response
from fp4rl.sampler import Sampler, Sampling, group_requests

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 1 + 2?"}]
IDS = {"return_token_ids": True}
TOOL = {"type": "function", "function": {"name": "f"}}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def complete(served, extra=None, **fields):
    fields = {"model": "tiny", "prompt": "What is", "seed": 1, "logprobs": 0} | fields
    return served.client.completions.create(**fields, extra_body=IDS | (extra or {}))


def chat(served, extra=None, **fields):
    fields = {"model": "tiny", "messages": QUESTION, "seed": 1, "logprobs": True} | fields
    return served.client.chat.completions.create(**fields, extra_body=IDS | (extra or {}))


def test_models_and_health(served):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").max_model_len == 4096
    assert served.http.get("/health", headers={"Authorization": ""}).json()["status"] == "ok"


def test_logprobs_are_the_learners_to_the_bit(served, folder):
    answer, talk = complete(served, temperature=0.8, n=2), chat(served, temperature=0.8)
    replies = [(c.prompt_token_ids, c.token_ids, c.logprobs.token_logprobs) for c in answer.choices]
    (said,) = talk.choices
    replies.append(
        (talk.prompt_token_ids, said.token_ids, [entry.logprob for entry in said.logprobs.content])
    )
    responses = [Response(tuple(p), np.array(ids), np.zeros(len(ids), np.float32)) for p, ids, _ in replies]
    scores = Learner(load_model(folder, "nvfp4-hopper", served.model.device), 0.8).run(responses).logprobs
    for row, (_, ids, logprobs) in zip(scores.tolist(), replies, strict=True):
        assert row[: len(ids)] == logprobs and max(logprobs) < 0


def test_a_seeded_reply_is_the_same_whatever_else_is_served(served):
    asks = [
        lambda: complete(served, n=3, max_tokens=20, logprobs=2),
        lambda: complete(served, temperature=0, max_tokens=5),
        lambda: complete(served, {"top_k": 5}, prompt=[[5, 6, 7], [8] * 40], n=2, top_p=0.9, seed=-3),
        lambda: chat(served, temperature=1.5, n=2, stop=list("aeiou")),
        lambda: chat(served, seed=2**70),
    ]
    alone = [ask().choices for ask in asks]
    # These never end by themselves, so every request above joins them or waits for a place.
    with complete(served, {"ignore_eos": True}, n=3, max_tokens=4000, seed=None, stream=True) as others:
        next(others)
        with ThreadPoolExecutor(len(asks)) as pool:
            assert list(pool.map(lambda ask: ask().choices, asks)) == alone
        assert served.http.get("/health").json()["responses"] == 3
    assert complete(served, n=3, max_tokens=20, logprobs=2, seed=2).choices != alone[0]
    assert complete(served, seed=None, n=2).choices != complete(served, seed=None, n=2).choices


def test_what_trl_sends_gets_the_samplers_responses_in_the_form_that_it_reads(served):
    vllm_client = pytest.importorskip("trl.generation.vllm_client")
    requests = pytest.importorskip("requests")
    # Its constructor insists on vLLM, which only the transfer of weights uses.
    client = object.__new__(vllm_client.VLLMClient)
    client.base_url, client.model = str(served.http.base_url).rstrip("/"), "tiny"
    with requests.Session() as client.session:
        client.session.trust_env = False
        client.session.headers["Authorization"] = served.http.headers["Authorization"]
        prompts, seed = [[5, 6, 7], [9], [5, 6, 7]], {"seed": 4}
        result = client.generate(prompts, n=2, temperature=0.9, max_tokens=6, generation_kwargs=seed)
        talk = client.chat([QUESTION], n=2, max_tokens=3, logprobs=2, generation_kwargs=seed)
    sampling = Sampling(6, served.tokenizer.stop_ids, 0.9)
    expected = Sampler(served.model).generate(group_requests(prompts, 2, 4, 0), sampling)
    assert result["prompt_ids"] == prompts
    assert result["completion_ids"] == [response.token_ids.tolist() for response in expected]
    assert result["logprobs"] == [response.sampler_logprobs[:, None].tolist() for response in expected]
    assert result["logprob_token_ids"] == [response.token_ids[:, None].tolist() for response in expected]
    assert talk["prompt_ids"] == [list(served.tokenizer.encode_prompts([QUESTION])[0])]
    for ids, listed in zip(talk["completion_ids"], talk["logprob_token_ids"], strict=True):
        assert all(token in row and len(row) in (2, 3) for token, row in zip(ids, listed, strict=True))


@pytest.mark.parametrize("burst", [1, 5])
def test_a_stream_joined_is_the_whole_answer_with_stop_texts_too(served, monkeypatch, burst):
    fields = {"extra": {"ignore_eos": True}, "prompt": ["What is", "1 +"], "n": 2, "max_tokens": 24}
    uncut = complete(served, **fields).choices
    stop = uncut[0].text[8:11]
    whole = complete(served, **fields, stop=stop)
    assert [c.text for c in whole.choices] == [c.text.partition(stop)[0] for c in uncut]
    assert {c.finish_reason for c in whole.choices} == {"stop", "length"}
    assert whole.usage.completion_tokens == sum(len(c.token_ids) for c in whole.choices) < 4 * 24
    assert whole.usage.prompt_tokens == sum(len(c.prompt_token_ids) for c in whole.choices[::2])
    step = served.sampler.step
    # On a GPU a step brings several tokens.
    monkeypatch.setattr(
        served.sampler, "step", lambda: {k: v for _ in range(burst) for k, v in step().items()}
    )
    *chunks, last = complete(served, **fields, stop=stop, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text and len(own) > 1
        assert [token for piece in own for token in piece.token_ids] == choice.token_ids
        for name, column in choice.logprobs:
            assert [entry for piece in own for entry in getattr(piece.logprobs, name)] == column
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    kept = complete(
        served, **fields | {"extra": {"ignore_eos": True, "include_stop_str_in_output": True}}, stop=stop
    )
    assert kept.choices[0].text == whole.choices[0].text + stop


def test_a_chat_streams_through_the_clients_own_helper(served):
    fields = {"model": "tiny", "messages": QUESTION, "seed": 1, "logprobs": True, "top_logprobs": 2, "n": 2}
    whole = served.client.chat.completions.create(**fields)
    with served.client.chat.completions.stream(**fields) as stream:
        joined = stream.until_done().current_completion_snapshot
    for one, other in zip(whole.choices, joined.choices, strict=True):
        assert (one.message.role, one.message.content) == (other.message.role, other.message.content)
        assert one.logprobs.content == other.logprobs.content and one.finish_reason == other.finish_reason
        raw = bytes(byte for entry in one.logprobs.content for byte in entry.bytes)
        assert raw.decode(errors="replace") == one.message.content and len(one.logprobs.content) == 12


def test_greedy_takes_the_first_of_the_listed_tokens(served):
    (choice,) = chat(served, temperature=0, top_logprobs=3, max_completion_tokens=4).choices
    assert len(choice.logprobs.content) == 4
    for entry in choice.logprobs.content:
        listed = [top.logprob for top in entry.top_logprobs]
        assert len(listed) == 3 and listed[0] == entry.logprob > listed[2]


def test_stop_tokens_and_the_end_of_turn(served):
    ids = complete(served).choices[0].token_ids
    (cut,) = complete(served, {"stop_token_ids": [ids[5]]}).choices
    assert (cut.token_ids, cut.finish_reason) == (ids[: ids.index(ids[5]) + 1], "stop")
    assert cut.text == served.tokenizer.decode([cut.token_ids[:-1]], True)[0]
    (shown,) = complete(served, {"stop_token_ids": [ids[5]], "include_stop_str_in_output": True}).choices
    assert shown.text == served.tokenizer.decode([cut.token_ids], True)[0] != cut.text
    many = {"n": 16, "max_tokens": 24, "temperature": 50, "logprobs": None}
    ended = [c for c in complete(served, **many).choices if c.finish_reason == "stop"]
    assert ended and all(c.token_ids[-1] in served.tokenizer.stop_ids and c.logprobs is None for c in ended)
    assert {len(c.token_ids) for c in complete(served, {"ignore_eos": True}, **many).choices} == {24}


def test_messages_reach_the_template(served):
    def prompt(messages, **extra):
        return served.tokenizer.decode(
            [chat(served, extra, messages=messages, max_tokens=1).prompt_token_ids], True
        )[0]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    asked = [{"role": "developer", "content": "s"}, {"role": "user", "content": parts}]
    opened = "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(asked) == opened
    assert prompt(asked, chat_template_kwargs={"thinking": True}) == opened + "<think>\n"
    begun = openai.types.chat.ChatCompletionMessage(role="assistant", content="It is").model_dump()
    assert prompt([*asked, begun], continue_final_message=True) == opened + "It is"


def test_neutral_values_change_nothing(served):
    neutral = {"frequency_penalty": 0.0, "repetition_penalty": 1, "min_p": 0, "top_k": -1, "logit_bias": {}}
    neutral |= {"echo": False, "best_of": 1, "suffix": None, "user": "me", "stop": [], "n": None}
    neutral |= {
        "spaces_between_special_tokens": True,
        "priority": 0,
        "request_id": "a",
        "include_reasoning": True,
    }
    neutral |= {"prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}}
    neutral |= {"stream_options": {"include_obfuscation": True}}
    plain = complete(served, max_tokens=4).choices
    assert complete(served, neutral | {"add_special_tokens": True}, max_tokens=4).choices == plain
    unread = {"enable_thinking": False, "tokenize": True}
    neutral |= {"add_special_tokens": False, "chat_template_kwargs": unread}
    typed = [message | {"type": "text"} for message in QUESTION]
    assert chat(served, neutral, messages=typed, max_tokens=4).choices == chat(served, max_tokens=4).choices


def test_usage_can_come_with_every_chunk(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(served, {"ignore_eos": True, "stream_options": options}, max_tokens=3, stream=True)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-1] == 3


def test_the_servers_system_prompt_opens_chats_that_have_none(served, start):
    own = [{"role": "developer", "content": "Be long."}, QUESTION[1]]
    with start(system_prompt=QUESTION[0]["content"]) as prompted:
        for sent, meant in ((QUESTION[1:], QUESTION), (own, own)):
            ids = chat(prompted, messages=sent, max_tokens=1).prompt_token_ids
            assert ids == chat(served, messages=meant, max_tokens=1).prompt_token_ids


@pytest.mark.parametrize(
    ("ask", "fields", "param"),
    [
        (complete, {"frequency_penalty": 0.5}, "frequency_penalty"),
        (complete, {"repetition_penalty": 1.1}, "repetition_penalty"),
        (complete, {"logit_bias": {"5": 1}}, "logit_bias"),
        (chat, {"echo": True}, "echo"),
        (complete, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (complete, {"structured_outputs": {"regex": "a"}}, "structured_outputs"),
        (complete, {"temprature": 1}, "temprature"),
        (complete, {"temperature": -1}, "temperature"),
        (complete, {"temperature": 1e-40}, "temperature"),
        (complete, {"top_p": 0}, "top_p"),
        (complete, {"n": True}, "n"),
        (complete, {"n": 17}, "n"),
        (complete, {"max_tokens": 0}, "max_tokens"),
        (complete, {"max_tokens": 4096}, "prompt"),
        (complete, {"prompt": ""}, "prompt"),
        (complete, {"prompt": None}, "prompt"),
        (complete, {"prompt": [[1], []]}, "prompt"),
        (complete, {"prompt": ["a", 1]}, "prompt"),
        (complete, {"prompt": [272]}, "prompt"),
        (complete, {"prompt": [-(2**70)], "stream": True}, "prompt"),
        (complete, {"stop": ""}, "stop.0"),
        (complete, {"stop_token_ids": [272]}, "stop_token_ids"),
        (complete, {"logprobs": 4}, "logprobs"),
        (complete, {"logprobs": 1, "top_p": 0.5}, "logprobs"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
        (chat, {"messages": [{"role": "user", "content": "a" * 4096}]}, "messages"),
        (chat, {"response_format": {"type": "json_object"}}, "response_format"),
        (chat, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (chat, {"add_generation_prompt": False}, "add_generation_prompt"),
        (chat, {"top_logprobs": 1, "logprobs": False}, "top_logprobs"),
        (chat, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        (chat, {"tool_choice": "required"}, "tool_choice"),
        (chat, {"tool_choice": "always", "tools": [TOOL]}, "tool_choice"),
        (chat, {"tool_choice": TOOL | {"function": {"name": "g"}}, "tools": [TOOL]}, "tool_choice"),
        (chat, {"add_special_tokens": True}, "add_special_tokens"),
        (complete, {"add_special_tokens": False}, "add_special_tokens"),
        (complete, {"priority": 1}, "priority"),
        (complete, {"echo": True, "logprobs": 6}, "logprobs"),
        (chat, {"tools": [{"type": "web_search"}]}, "tools.0.type"),
        (chat, {"tools": [TOOL], "skip_special_tokens": True}, "skip_special_tokens"),
        (chat, {"messages": [{"role": "user"}]}, "messages.0"),
        (chat, {"messages": [*QUESTION, calling("{}")]}, "messages"),
        (chat, {"messages": [calling("{"), *QUESTION]}, "messages.0.tool_calls.0.function.arguments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_unimplemented_field_is_refused_by_name(served, ask, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(served, fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert param in caught.value.body["message"]
