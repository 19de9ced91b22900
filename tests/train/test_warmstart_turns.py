"""Which parts of a stored conversation are learned."""

import json

import pytest

from fp4rl.chat.formats import DROPS_REASONING
from fp4rl.tasks import PromptSettings, load_prompts
from fp4rl.tasks.data.transcript_tokens import TranscriptEncoder, solution_ids
from fp4rl.tasks.data.transcripts import load_supervised
from tests.support.commands import write_rows
from tests.support.templates import text_of, tokenizer_for, tokenizer_with

SWITCHED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if '/no_think' in messages[0].content %}<think></think>{% endif %}{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


@pytest.fixture
def learn(tmp_path):
    def learn(*rows, template="smollm2"):
        """The first example's whole text, its learned text, and the notices."""
        tokenizer = tokenizer_for(template) if "{%" in template else tokenizer_with(template)
        notices = []
        source = str(write_rows(tmp_path / "rows.jsonl", rows))
        transcripts = load_supervised(source, PromptSettings(), notices.append)
        encoder = TranscriptEncoder(tokenizer, PromptSettings(), 4096, range(4096))
        example, *_ = (example for _, example in encoder.usable(transcripts, source))
        whole = text_of(tokenizer, [*example.prompt_ids, *example.token_ids])
        learned = text_of(tokenizer, example.token_ids[example.loss_mask])
        return whole, learned.replace("<|im_end|>", "|"), notices + encoder.notices(transcripts)

    return learn


def test_only_a_completion_is_learned(learn):
    prompt = [user("2+2?"), assistant("5"), user("Wrong.")]
    for completion in ([assistant("4")], "4"):
        whole, learned, notices = learn({"prompt": prompt, "completion": completion})
        assert (learned, notices) == ("4|", []) and "assistant\n5<|im_end|>" in whole


@pytest.mark.parametrize(
    "mark",
    [{"train": False}, {"step_loss_mask": 0}, {"weight": 0}, {"loss": False}, {"masked": True}],
    ids=str,
)
@pytest.mark.parametrize("place", range(3))
def test_a_marked_turn_is_only_context(learn, mark, place):
    turns = [[user("?"), assistant(text, **mark if at == place else {})] for at, text in enumerate("abc")]
    whole, learned, _ = learn({"messages": [turn for pair in turns for turn in pair]})
    assert learned == "a|b|c|".replace(f"{'abc'[place]}|", "")
    assert "\na<|im_end|>" in whole and "\nb<|im_end|>" in whole


def test_rows_with_nothing_to_learn_are_counted(learn):
    replies = [assistant("\\boxed{5}", train=False), assistant(None), assistant(" "), assistant("\\boxed{4}")]
    _, learned, notices = learn(*({"messages": [user("2+2?"), reply]} for reply in replies))
    assert learned == "\\boxed{4}|"
    assert "1 of 4 conversations that have no turn" in notices[0]
    assert "2 of 4 conversations that have an empty turn" in notices[1]


@pytest.mark.parametrize("template", ["qwen3", "smollm2"])
@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_stored_reasoning_is_learned(learn, key, template):
    exchange = [user("2+2?"), assistant("\\boxed{4}", **{key: "two and two"})]
    for count in (1, 2):
        _, learned, notices = learn({"messages": exchange * count}, template=template)
        assert learned == "<think>\ntwo and two\n</think>\n\n\\boxed{4}|" * count
        assert notices == ([DROPS_REASONING] if (template, count) == ("qwen3", 2) else [])


def test_a_solution_keeps_its_reasoning_and_does_not_open_it_again(tmp_path):
    row = {"prompt": [user("2+2?"), assistant("It is 4", thinking="Hm.")], "answer": 4}
    settings, tokenizer = PromptSettings(), tokenizer_with("qwen3_thinking_2507")
    data = load_supervised(str(write_rows(tmp_path / "rows.jsonl", [row])), settings, print)
    prompts = load_prompts(data, tokenizer, settings, 4096, print)
    (ids,), _ = solution_ids(prompts, [data.problems[0].solution], settings.chat_format(tokenizer), settings)
    assert text_of(tokenizer, ids) == "Hm.\n</think>\n\nIt is 4<|im_end|>"


@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_a_rows_options_apply_and_what_they_cost_is_said(learn, stored):
    options = stored({"enable_thinking": False, "style": "curt"})
    messages = [user("2+2?"), assistant("\\boxed{4}", reasoning="Hm.")]
    whole, learned, notices = learn(
        {"messages": messages, "chat_template_kwargs": options, "source": "a"}, template="qwen3"
    )
    assert whole.endswith("assistant\n<think>\n\n</think>\n\n\\boxed{4}<|im_end|>")
    assert learned == "\\boxed{4}|"
    unseen, reasoning, unread = notices
    assert unseen.endswith("columns: source.") and unread.endswith("chat_template_kwargs: style.")
    assert "without their reasoning (reasoning_content, reasoning, thinking)" in reasoning


def test_later_turns_follow_the_system_turn(learn):
    system = {"role": "system", "content": "Be curt. /no_think"}
    whole, learned, _ = learn({"messages": [system, *[user("?"), assistant("a")] * 2]}, template=SWITCHED)
    assert learned == "a|a|" and whole.count("assistant\n<think></think>a") == 2


def test_results_are_shown_in_the_order_of_their_calls(learn):
    calls = [{"id": key, "function": {"name": "price", "arguments": "{}"}} for key in ("c1", "c2")]
    results = [{"role": "tool", "tool_call_id": key, "content": f"of {key}"} for key in ("c2", "c1")]
    whole, _, _ = learn(
        {"messages": [user("?"), assistant(None, tool_calls=calls), *results, assistant("a")]}
    )
    assert whole.index("of c1") < whole.index("of c2")
