import json

import pyarrow.parquet
import pytest

from fp4rl.errors import UsageError
from fp4rl.tasks import load_data, load_problems


def write_jsonl(path, *rows):
    path.write_text(
        "".join(row if isinstance(row, str) else json.dumps(row) + "\n" for row in rows), encoding="utf-8"
    )
    return path


def test_the_usual_layouts(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "c"}]
    rows = [
        {"question": "a", "answer": "Two and two.\n#### 1,004"},
        {"Problem": "b", "label": 7},
        {"prompt": chat, "reward_model": {"ground_truth": "025"}},
        {"problem": "d", "solution": r"So \boxed{\frac{1}{2}}."},
        {"question": "e", "final_answer": ["$x$"]},
        {"question": "a", "answer": "5"},
    ]
    problems = load_problems(write_jsonl(tmp_path / "d.jsonl", "\ufeff", *rows, "\r\n"))
    assert [problem.label for problem in problems] == ["1,004", "7", "025", r"\frac{1}{2}", "$x$"]
    assert problems[0].messages == [{"role": "user", "content": "a"}] and problems[2].messages == chat


def test_parquet(tmp_path):
    rows = [
        {"prompt": [{"content": text, "role": "user"}], "reward_model": {"ground_truth": "3"}}
        for text in "aba"
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "d.parquet")
    data = load_data(tmp_path / "d.parquet")
    assert (data.rows, [problem.label for problem in data.problems]) == (3, ["3", "3"])


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("d.jsonl", b"\n", "is empty"),
        ("d.jsonl", b'{"question": "a", "answer": "1"}\n{"question', "row 2, is not valid JSON"),
        ("d.jsonl", b"[1]", "row 1, is not a JSON object"),
        ("d.jsonl", b'{"text": "a", "answer": "1"}', "row 1: .*no prompt"),
        ("d.jsonl", b'{"question": "a", "answer": null}', "row 1: .*no label"),
        ("d.jsonl", b'{"prompt": [{"role": "user"}], "answer": "1"}', "role and content"),
        ("d.jsonl", b'{"question": "\xff", "answer": "1"}', "UTF-8"),
        ("d.parquet", b"PAR1", "not a whole parquet file"),
        ("d.xlsx", b"PK", "must end in"),
    ],
)
def test_a_bad_file_is_named_with_its_row(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(UsageError, match=message):
        load_problems(tmp_path / name)


def test_held_out_sums_appear_in_training_in_neither_order():
    train, test = (
        {problem.messages[0]["content"]: problem.label for problem in load_problems(n)}
        for n in ("arithmetic", "arithmetic:test")
    )
    assert len(train) + len(test) == 1600 and len(test) > 150
    for question, label in test.items():
        a, b = (int(part.strip("What is?")) for part in question.split("+"))
        assert label == str(a + b) and not {question, f"What is {b} + {a}?"} & train.keys()


@pytest.mark.parametrize(
    ("name", "rows", "distinct"),
    [
        ("dapo-math-17k/dapo-math-17k.parquet", 17917, 17398),
        ("gsm8k/train.jsonl", 7473, 7473),
        ("math500/test.jsonl", 500, 500),
        ("aime2024/aime-2024.parquet", 960, 30),
        ("minerva/test.jsonl", 272, 272),
    ],
)
def test_published_sets(shared, name, rows, distinct):
    data = load_data(shared / "data" / name)
    assert (data.rows, len(data.problems)) == (rows, distinct)
