"""What is inserted and taught is what a conversation's own template writes."""

import json
import re

import pytest

from fp4rl.chat import Tokenizer
from fp4rl.chat.formats import ChatFormat
from fp4rl.chat.messages import Call, assistant_turn, paired
from fp4rl.errors import UsageError
from fp4rl.models import find_model
from tests.support.templates import text_of, tokenizer_for, tokenizer_with

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "A fruit."}}}
TOOLS = [{"type": "function", "function": {"name": "price", "description": "", "parameters": PARAMETERS}}]
ASKED = {"role": "user", "content": "Fig and plum?"}
CALLS = [Call("price", {"item": "fig"}, "c1"), Call("price", {"item": "plum"}, "c2")]
FIG, PLUM = ({"role": "tool", "tool_call_id": key, "content": n} for key, n in (("c1", "33"), ("c2", "88")))
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
WITH_IDS = (
    "{{ tools }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ \', \' if not loop.last }}{% endfor %}]<|im_end|>'
    "{% elif m.role == 'tool' %}{{ raise_exception('id') if m.tool_call_id | length != 9 }}"
    "{{ raise_exception('no call') if loop.previtem.role != 'tool' and not loop.previtem.tool_calls }}"
    "({{ m.tool_call_id }}: {{ m.content }}){% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


def chatml(body):
    return f"{{{{ tools }}}}{{% for m in messages %}}{body}{{% endfor %}}{OPENING}"


def prompt_text(chat, *messages):
    return text_of(chat.tokenizer, chat.prompts([messages])[0])


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder", "llama3_1", "smollm2"])
def test_results_follow_the_order_of_their_calls(template):
    chat = ChatFormat(tokenizer_with(template), TOOLS)
    text = prompt_text(chat, ASKED, assistant_turn("", CALLS), PLUM, FIG)
    assert re.findall("fig|plum|33|88", text)[-4:] == ["fig", "plum", "33", "88"]


def test_results_without_ids_go_by_their_names():
    results = [{"role": "tool", "name": name, "content": name} for name in "ba"]
    turns = paired([ASKED, assistant_turn("", [Call("a", {}), Call("b", {})]), *results])
    assert [turn["content"] for turn in turns[2:]] == ["a", "b"]


@pytest.mark.parametrize(
    ("results", "words"),
    [([PLUM], "'c1' has no result"), ([FIG, FIG], "id 'c1'"), ([FIG | {"tool_call_id": "c3"}], "id 'c3'")],
)
def test_results_that_would_stand_in_anothers_place_are_refused(results, words):
    with pytest.raises(UsageError, match=words):
        paired([ASKED, assistant_turn("", CALLS), *results])


def test_stored_calls_have_distinct_ids_that_their_results_share():
    chat = ChatFormat(tokenizer_for(WITH_IDS), TOOLS)
    exchange = [assistant_turn("", CALLS), PLUM, FIG]
    text = prompt_text(chat, ASKED, *exchange, *exchange)
    ids = re.findall(r'"id": "([A-Za-z0-9]{9})"', text)
    assert len(set(ids)) == 4
    assert re.findall(r"\((\w+): (\d+)\)", text) == list(zip(ids, ["33", "88"] * 2, strict=True))


def test_a_result_has_the_id_that_the_model_wrote():
    chat = ChatFormat(tokenizer_for(WITH_IDS), TOOLS)
    written = json.dumps([{"name": "price", "arguments": {}, "id": key} for key in ("abcDEF123", "short")])
    results = [FIG | {"tool_call_id": call.id} for call in chat.read(f"[TOOL_CALLS]{written}").calls]
    assert text_of(chat.tokenizer, chat.between(results, True)) == "(abcDEF123: 33)(short: 33)"


def test_llamas_several_calls_are_taught_in_a_form_that_is_read():
    chat = ChatFormat(tokenizer_with("llama3_1"), TOOLS)
    reply = chat.reply([ASKED], assistant_turn("Let me see.", CALLS))
    (text,) = chat.tokenizer.response_texts([reply.ids])
    assert "}; {" in text and reply.lacks_content
    assert [call[:2] for call in chat.read(text).calls] == [call[:2] for call in CALLS]


def test_results_go_to_the_template_for_tools():
    plain = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    wrapped = plain.replace("m.content", "('<r>%s</r>' if m.role == 'tool' else '%s') % m.content")
    templates = {"default": chatml(plain).removeprefix("{{ tools }}"), "tool_use": chatml(wrapped)}
    chat = ChatFormat(tokenizer_for(templates), TOOLS)
    assert "<r>33</r>" in text_of(chat.tokenizer, chat.between([FIG], True))


@pytest.mark.parametrize(
    ("role", "shown"), [("tool_response", "tool_response\n33"), ("other", "user\n<tool_response>33")]
)
def test_a_template_that_skips_the_role_tool_still_shows_results(role, shown):
    known = f"{{% if m.role in ['user', 'assistant', '{role}'] %}}"
    body = known + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endif %}"
    chat = ChatFormat(tokenizer_for(chatml(body)), TOOLS)
    assert shown in text_of(chat.tokenizer, chat.between([FIG], True))
    assert shown in prompt_text(chat, ASKED, assistant_turn("", CALLS[:1]), FIG)


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize(
    "template",
    ["qwen3", "qwen3_thinking_2507", "qwen3_8", "nemotron_3_nano", "deepseek_r1_distill", "smollm2"],
)
def test_reasoning_is_taught_in_one_block(template, inline):
    chat = ChatFormat(tokenizer_with(template))
    turn = assistant_turn("Four.") | {"reasoning_content": "Two and two."}
    if inline:
        turn = assistant_turn("<think>\nTwo and two.\n</think>\n\nFour.")
    text = prompt_text(chat, ASKED) + chat.tokenizer.response_texts([chat.reply([ASKED], turn).ids])[0]
    assert re.search(r"<think>\nTwo and two\.\n</think>\s*Four\.\Z", text) and text.count("think>") == 2


@pytest.mark.parametrize("template", ["qwen3", "smollm2"])
def test_reasoning_beside_calls_stays_in_the_prompt(template):
    turn = assistant_turn("", CALLS[:1]) | {"reasoning_content": "Look."}
    text = prompt_text(ChatFormat(tokenizer_with(template), TOOLS), ASKED, turn, FIG)
    assert "<think>\nLook.\n</think>\n\n<tool_call>" in text


@pytest.mark.parametrize(
    ("template", "roles"),
    [("qwen3", ["user"]), ("deepseek_r1_distill", ["user", "tool"]), ("llama3_1", []), ("smollm2", [])],
)
def test_where_templates_drop_reasoning(template, roles):
    chat = ChatFormat(tokenizer_with(template), TOOLS)
    assert list(filter(chat.drops_reasoning, ["user", "tool"])) == roles


def test_a_tekken_file_does_not_take_the_template_away(tmp_path, monkeypatch):
    tokenizer_with("mistral").save(tmp_path)
    (tmp_path / "tekken.json").write_text("{}")
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    for module in ("models.auto.tokenization_auto", "integrations.mistral.tokenizer"):
        monkeypatch.setattr(f"transformers.{module}.is_mistral_common_available", lambda: True)
    assert "[INST] Fig" in prompt_text(ChatFormat(Tokenizer.load(tmp_path)), ASKED)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("system", ["Be curt.", "Be curt. /no_think"])
@pytest.mark.parametrize(
    "model",
    [
        "HuggingFaceTB/SmolLM3-3B",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
def test_appended_ids_are_those_of_the_whole_conversation(model, system):
    chat = ChatFormat(Tokenizer.load(find_model(model, weights=False)), TOOLS)
    turns = [{"role": "system", "content": system}, ASKED]
    ids = list(chat.prompts([turns])[0])
    for reply, answers in ((assistant_turn("", CALLS), [FIG, PLUM]), (assistant_turn("Cheap."), [ASKED])):
        ids += [*chat.reply(turns, reply).ids, *chat.between(answers, True, turns)]
        turns += [reply, *answers]
        assert tuple(ids) == chat.prompts([turns])[0]
