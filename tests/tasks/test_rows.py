"""What the model sees of a row, and which rows are left out."""

import json
import tracemalloc

import numpy as np
import pytest

from fp4rl.errors import UsageError
from fp4rl.evaluation import attempts_of
from fp4rl.response import Response
from fp4rl.tasks import PromptSettings, grade, load_data, load_prompts
from fp4rl.tasks.prompts import describe_prompts
from fp4rl.tasks.rewards.built_in import math_reward
from tests.support.chat import chatml_tokenizer
from tests.support.commands import results, status, write_rows

TOKENIZER = chatml_tokenizer()


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def read(tmp_path):
    """The first row's prompt, as text with short marks for the turns, and the notices."""

    def read(*rows, own=False, **settings):
        options, notices = PromptSettings(**{"instruction": "Go."} | settings), []
        data = options.load(str(write_rows(tmp_path / "d.jsonl", rows)), not own, notices.append, own)
        read.prompts = load_prompts(data, TOKENIZER, options, 4000, notices.append)
        text = TOKENIZER.decode([read.prompts[0].ids], special_tokens=True)[0]
        return text.replace("<|im_start|>", "<").replace("<|im_end|>\n", ">"), " ".join(notices)

    return read


def rewarded(prompt, text):
    ids = np.array([*TOKENIZER.encode([text])[0], TOKENIZER.stop_ids[-1]])
    (attempt,) = attempts_of([prompt], [Response(prompt.ids, ids, np.zeros(len(ids)))], TOKENIZER)
    assert attempt.text == text
    return math_reward([attempt], 0, 1).values[0]


ASKED = "<user\n7*8?\n\nGo.><assistant\n"


@pytest.mark.parametrize(
    ("row", "seen", "notice"),
    [
        ({"prompt": [user("7*8?"), assistant(r"It is \boxed{56}")]}, ASKED, "it is the solution"),
        ({"question": [user("7*8?"), assistant("That makes 56.")]}, ASKED, "it is the solution"),
        ({"prompt": [user("7*8?"), assistant("Let me see:")]}, ASKED + "Let me see:", "continues"),
        ({"messages": [user("7*8?"), assistant("Let me see:")]}, ASKED, "it is the solution"),
        (
            {"conversations": [{"from": "human", "value": "7*8?"}, {"from": "gpt", "value": "56"}]},
            ASKED,
            "solution",
        ),
        ({"prompt": [user([{"type": "text", "text": "7*"}, {"type": "text", "text": "8?"}])]}, ASKED, ""),
        ({"prompt": str([user("7*8?")])}, ASKED, ""),
        ({"question": "7*8?", "System Prompt": "Be kind."}, "<system\nBe kind.>" + ASKED, ""),
        (
            {"prompt": [{"role": "system", "content": "A"}, user("7*8?")], "system": "B"},
            "<system\nA>" + ASKED,
            "system",
        ),
        (
            {"Question": "7*8?", "Body": "Ann asks.", "id": 1},
            ASKED.replace("7*", "Ann asks.\n\n7*"),
            "columns: id.",
        ),
        (
            {"question": "7*8?", "context": "7*8", "images": [], "tools": None},
            ASKED,
            "columns: images, tools",
        ),
        *(
            ({"question": "7*8?", "choices": options}, ASKED.replace("?", "?\n\nA. 8\nB. 56"), "")
            for options in (
                [8, 56],
                '["8", "56"]',
                ["(a) 8", "(b) 56"],
                {"A": "8", "B": "56", "C": None},
                {"label": ["A", "B"], "text": ["8", "56"]},
            )
        ),
        ({"question": "7*8? (A) 8 (B) 56", "options": [8, 56]}, ASKED.replace("?", "? (A) 8 (B) 56"), ""),
        ({"prompt": "<|im_start|>user\n7*8?<|im_end|>\n"}, "<user\n7*8?>", "used as they are"),
        ({"prompt": "What is <|im_start|>?"}, "<user\nWhat is <?\n\nGo.><assistant\n", ""),
    ],
)
def test_what_the_model_sees(read, row, seen, notice):
    text, notices = read(row | {"answer": 56})
    assert text == seen and (notice in notices if notice else not notices)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": [user([{"type": "image_url", "image_url": "a.png"}])]}, "type 'image_url'"),
        ({"prompt": "a", "images": ["a.png"]}, "the column images"),
        ({"prompt": "a", "tools": [{"title": "add"}]}, "a function with a name"),
        (
            {"prompt": [user("a"), assistant(None) | {"tool_calls": [{}]}, user("b")]},
            "calls hold {}, but each must be a function",
        ),
        ({"prompt": "a", "answer": {"target": 10}}, "unless --reward is your own"),
        ({"prompt": "a", "choices": ["x", "y"], "answer": 1}, "count them from 0 or from 1"),
        ({"prompt": " "}, "its prompt is empty"),
        ({"prompt": "a", "answer": "#DIV/0!"}, "leaves no problem"),
    ],
)
def test_what_cannot_be_read_is_named(read, row, cause):
    with pytest.raises(UsageError, match=cause):
        read({"answer": "x"} | row)


def test_what_a_response_is_graded_on(read):
    read({"prompt": "7*8?", "answer": 56}, template_options=("thinking=true",))
    assert [rewarded(read.prompts[0], text) for text in (r"\boxed{56}", r"\boxed{5}</think>\boxed{56}")] == [
        0,
        1,
    ]
    read(
        {"prompt": [user("7*8?"), assistant("Answer:")], "answer": 56},
        {"prompt": "a", "options": [8, 56], "answer": 56},
    )
    assert rewarded(read.prompts[0], " 56, of course") == 1
    assert [rewarded(read.prompts[1], f"Answer: {answer}") for answer in ("B", "56", "A")] == [1, 1, 0]
    read({"prompt": "a", "answer": ["12", "twelve"]}, {"prompt": "b", "answer": [1, 4]})
    assert grade("Answer: twelve", read.prompts[0].problem.label) and read.prompts[1].problem.label == "1, 4"
    assert "boxed" not in read({"prompt": "Reply in <answer></answer>.", "answer": 1}, instruction=None)[0]


def test_rows_without_an_answer_are_skipped_and_counted_by_every_command(tiny_model, tmp_path, capsys):
    labels = ["1", "proof", "", "notfound", "#REF!", "N/A", float("nan"), "(7)", "Na", *map(str, range(41))]
    file = write_rows(
        tmp_path / "d.jsonl", [{"question": f"q{i}", "answer": a} for i, a in enumerate(labels)]
    )
    assert (len(load_data(file).problems), len(load_data(file, needs_labels=False).problems)) == (44, 50)
    model = ("--model", tiny_model, "--max-new-tokens", 1, "--device", "cpu", "--data")
    for command in (("data",), ("train", "--dry-run", *model), ("eval", "--max-problems", 1, *model)):
        assert status(*command, file) == 0
        printed = capsys.readouterr().out
        assert "1 row with a blank label, the first being row 3" in printed and "'(7)' in row 8" in printed
        assert "5 rows whose label is no answer, the first being 'proof' in row 2" in printed
    write_rows(file, [{"question": f"q{i}", "answer": "" if 0 < i < 7 else 1} for i in range(50)])
    with pytest.raises(UsageError, match=r"row 2: it has no label\. Fill.* 6 of 50 rows"):
        load_data(file)
    assert results(tmp_path, "data", file)["without_label"] == 6


def test_a_duplicate_must_match_in_what_its_reward_can_read(read):
    rows = [{"prompt": "Guess.", "secret": secret, "answer": "1"} for secret in (3, 5, 8, 5)]
    for own, count in ((True, 3), (False, 1)):
        read(*rows, own=own)
        assert len(read.prompts) == count
    read(*({"question": "How many?", "body": story, "answer": 1} for story in "xz"))
    assert len(read.prompts) == 2
    read({"prompt": "a", "answer": json.dumps(label := {"target": 10, "numbers": [2, 3]})}, own=True)
    assert read.prompts[0].problem.structured_label == label


def test_a_huge_prompt_is_skipped_without_being_tokenized_whole(read):
    tracemalloc.start()
    _, notices = read({"prompt": "1 " * (3 << 20), "answer": 1}, {"prompt": "a", "answer": 1})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Its ids alone would take 48 MiB.
    assert "Skipped 1 of 2" in notices and peak < 40 << 20


@pytest.mark.parametrize("chat_template", [True, False])
def test_healthy_prompts_are_described_without_advice(chat_template):
    settings = PromptSettings(chat_template=chat_template)
    prompts = load_prompts(load_data("arithmetic:0-3"), TOKENIZER, settings, 500, pytest.fail)
    first, stops = describe_prompts(prompts, TOKENIZER, settings)
    assert first.startswith("First prompt: ") and stops.startswith("Stop ids: ")
    assert ("<|im_start|>" in first) == chat_template
    assert first.endswith("(no chat template)") != chat_template
