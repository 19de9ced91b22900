"""Problems that bring earlier calls, tools or template options."""

import hashlib
import json

import pytest

from fp4rl.tasks import PromptSettings, load_prompts
from fp4rl.tasks.data.fingerprints import data_fingerprint
from tests.support.commands import status, write_rows
from tests.support.templates import text_of, tokenizer_with

TOOL = {"type": "function", "function": {"name": "price", "description": "Looks up a price."}}


def asking(item):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "price", "arguments": json.dumps({"item": item})},
    }
    return [
        {"role": "user", "content": "How much?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "3"},
    ]


def loaded(tmp_path, rows, **settings):
    return PromptSettings(**settings).load(str(write_rows(tmp_path / "rows.jsonl", rows)))


def shown(data, tokenizer, **options):
    prompts = load_prompts(data, tokenizer, PromptSettings(), 4096, print, **options)
    return [text_of(tokenizer, prompt.ids) for prompt in prompts]


@pytest.mark.parametrize("stored", [list, json.dumps])
def test_the_prompt_is_the_one_that_transformers_writes(tmp_path, stored):
    tokenizer = tokenizer_with("qwen3")
    data = loaded(tmp_path, [{"prompt": stored(asking("fig")), "tools": stored([TOOL]), "answer": 3}])
    theirs = tokenizer.inner.apply_chat_template(
        asking("fig"), [TOOL], add_generation_prompt=True, tokenize=False
    )
    assert shown(data, tokenizer, for_math=False) == [theirs]
    assert data.notices == []
    assert "How much?\n\nThink step by step" in shown(data, tokenizer)[0]


def test_each_row_has_its_own_tools_and_options_beside_the_runs(tmp_path):
    own = {"tools": [TOOL], "chat_template_kwargs": {"enable_thinking": False}}
    data = loaded(tmp_path, [{"prompt": "a", "answer": 1, **own}, {"prompt": "b", "answer": 1}])
    first, second = shown(data, tokenizer_with("qwen3"), tools=[{"function": {"name": "weigh"}}])
    assert "Looks up" in first and "weigh" in first and first.endswith("</think>\n\n")
    assert "Looks up" not in second and "weigh" in second and second.endswith("assistant\n")


def test_calls_and_tools_tell_problems_apart(tmp_path):
    rows = [{"prompt": asking("fig")}, {"prompt": asking("plum")}, {"prompt": asking("fig"), "tools": [TOOL]}]
    problems = loaded(tmp_path, [row | {"answer": 3} for row in rows * 2]).problems
    assert len({data_fingerprint([problem]) for problem in problems}) == len(problems) == 3


def test_a_fingerprint_without_calls_covers_only_roles_texts_and_labels(tmp_path):
    pairs = [("developer", "a"), ("User", "b"), ("assistant", "c"), ("function", "d"), ("tool", "e")]
    prompt = [{"role": role, "content": text, "reasoning": "Hm.", "name": "f"} for role, text in pairs]
    row = {"prompt": prompt, "answer": 3, "chat_template_kwargs": {"enable_thinking": False}}
    expected = hashlib.sha256(json.dumps([[pairs, "3"]]).encode()).hexdigest()
    assert data_fingerprint(loaded(tmp_path, [row]).problems) == expected
    assert (
        data_fingerprint(loaded(tmp_path, [row | {"tools": [TOOL]}], other_columns=False).problems)
        == expected
    )


def test_the_data_command_shows_calls_and_tools(tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": asking("fig"), "tools": [TOOL], "answer": 3}])
    assert status("data", rows) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ('"fig"', "[tool] 3", "Looks up"))
