"""Files as people really save them."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from fp4rl.errors import UsageError
from fp4rl.tasks import load_data, load_problems
from tests.support.commands import results, status, write_rows

WANTED = [('Two, "2"\nplus 23; é?', "025"), ("Big?", "12345678901234567890")]
ROWS = [{"question": prompt, "answer": label} for prompt, label in WANTED]
CSV = 'question,answer\n"Two, ""2""\nplus 23; é?",025\nBig?,12345678901234567890\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
FORMS = {
    "plain.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "titled.csv": "Question\nWeek 3, checked\n\n"
    + CSV.replace("question,answer", " Question ,ANSWER")
    + ",\n\n",
    "semicolons.csv": "sep=;\n" + CSV.replace(",0", ";0").replace(",1", ";1").replace(",a", ";a"),
    "tabs.tsv": CSV.replace(",0", "\t0").replace(",1", "\t1").replace(",a", "\ta"),
    "excel.tsv": CSV.replace(",0", "\t0").replace(",1", "\t1").replace(",a", "\ta").encode("utf-16"),
    "joined.csv": CSV + "\ufeff" + CSV,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "numbers.jsonl": LINES.replace('"12345678901234567890"', "12345678901234567890"),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"name": "set", "data": ROWS}),
    "lines.json": LINES,
    "list.jsonl": json.dumps(ROWS, indent=2),
    "guarded.csv": CSV.replace("025", '="025"'),
    "powershell.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "big-endian.jsonl": ("\ufeff" + LINES).encode("utf-16-be"),
}


def saved(folder, name, contents):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return folder / name


def pairs(problems):
    return [(problem.messages[0]["content"], problem.label) for problem in problems]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_problems(tmp_path, name):
    assert pairs(load_problems(saved(tmp_path, name, FORMS[name]))) == WANTED


def test_numbers_keep_their_digits(tmp_path):
    labels = ["0", "27.0", "0.10000000000000000001", "4.5e33", "12345678901234567890.0"]
    path = saved(
        tmp_path,
        "a.jsonl",
        "".join(f'{{"prompt": {n}, "label": {label}}}\n' for n, label in enumerate(labels)),
    )
    assert [problem.label for problem in load_problems(path)] == ["0", "27", *labels[2:]]


def test_flags_name_other_columns(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"Task": "one?", "gold": {"value": 1}, "answer": "no"}])
    result = results(tmp_path, "data", path, "--prompt-column", "task", "--label-column", "gold.value")
    assert result["problems"] == 1 and result["first_prompt"].startswith("[user] one?")
    assert pairs(load_problems(path, prompt_column="task", label_column="gold.value")) == [("one?", "1")]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "question,answer\nx,1\nHow many, then?,2\n", "row 3: it has 3 cells"),
        ("a.csv", 'question,answer\nx,1\n"open,2\ny,3\n', "row 3: its quotes are broken"),
        ("a.csv", "question,answer,Answer\nx,1,2\n", "row 1: the column 'answer' comes twice"),
        ("a.csv", "question;answer\nx;12,5\n", "row 2: its label '12,5' may be a decimal"),
        ("a.csv", "question;answer\nx;1.234,50 €\n", "row 2: its label '1.234,50 €' may be a decimal"),
        ("a.csv", "question;answer\nx;0.125\ny;1.200\n", "row 3: its label '1.200' may be a decimal"),
        ("a.csv", "q,a\nx,1\n", "--prompt-column"),
        ("a.csv", "question,answer\né,1\n".encode("cp1252"), "row 2, is not UTF-8"),
        ("a.jsonl", (LINES * 500 + '{"question": "é"}').encode("cp1252"), "row 1001, is not UTF-8"),
        ("a.json", json.dumps(ROWS, indent=1, ensure_ascii=False).encode("cp1252"), "row 3, is not UTF-8"),
        ("a.jsonl", LINES.encode("utf-16")[:-1], "not whole UTF-16"),
        (
            "a.jsonl",
            '{"question": "x", "answer": 1, "label": 2}',
            "row 1: answer and label hold different labels",
        ),
        (
            "a.jsonl",
            '{"question": "x", "problem": "y", "answer": 1}',
            "row 1: question and problem hold different",
        ),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.jsonl", '{"a": ' + "[" * 100_000, "row 1, is nested deeper than the limit of 32"),
        ("a.jsonl", LINES + "x" * (17 << 20), "row 3, is over the limit of 16 MiB"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_what_is_ambiguous_or_too_large_is_refused_with_its_row(tmp_path, name, contents, message):
    with pytest.raises(UsageError, match=message) as refusal:
        load_problems(saved(tmp_path, name, contents))
    assert name in str(refusal.value)


def test_brackets_in_text_are_not_nesting(tmp_path):
    assert (
        len(load_problems(write_rows(tmp_path / "a.jsonl", [{"prompt": '\\"' + "{[" * 99, "label": 1}]))) == 1
    )


def test_the_repeated_dapo_file_and_its_overlap(shared, tmp_path):
    table = pyarrow.parquet.read_table(shared / "data/dapo-math-17k/dapo-math-17k.parquet")
    pyarrow.parquet.write_table(pyarrow.concat_tables([table, table]), tmp_path / "twice.parquet")
    against = [shared / "data/amc2023/test.jsonl", shared / "data/aime2025/test.parquet"]
    result = results(tmp_path, "data", tmp_path / "twice.parquet", "--against", *against)
    assert [result[name] for name in ("rows", "problems", "conflicting_labels")] == [2 * 17_917, 17_398, 7]
    assert [36, 180] in [list(rows.values()) for rows in result["conflicts"]]
    assert [[found["other_row"] - 1 for found in rows] for rows in result["overlap"].values()] == [
        [3, 5, 8, 13, 14, 16, 17, 20, 27, 28, 34, 37, 38],
        [],
    ]


def test_a_problem_overlaps_one_that_only_adds_a_sentence(tmp_path):
    squares = "How many positive perfect squares below 2023 are divisible by 5?"
    ours = [f"{squares} Give an integer.", "What is 1 + 2 + 3?", squares.replace("by 5", "by 7")]
    files = [
        write_rows(tmp_path / name, [{"question": text, "answer": 8} for text in texts])
        for name, texts in {"ours.jsonl": ours, "theirs.jsonl": ["What is 1 + 2?", squares]}.items()
    ]
    for first, second, rows in ((*files, (1, 2)), (*files[::-1], (2, 1))):
        (found,) = results(tmp_path, "data", first, "--against", second)["overlap"].values()
        assert [(each["row"], each["other_row"]) for each in found] == [rows]


def test_the_prompt_is_shown_as_the_model_sees_it_and_stays_text(tiny_model, tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "[red]\x1b[2J Answer:", "label": 1}])
    assert results(tmp_path, "data", path, "--model", tiny_model)["first_prompt"] == "[red]\x1b[2J Answer:\n"
    assert "[red]\\x1b[2J" in capsys.readouterr().out


def test_a_hub_data_set_is_read_through_datasets(monkeypatch):
    datasets, asked = pytest.importorskip("datasets"), []
    splits = datasets.DatasetDict(
        {"train": datasets.Dataset.from_list(ROWS[:1]), "test": datasets.Dataset.from_list(ROWS)}
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda *names: asked.append(names) or splits)
    assert pairs(load_problems("owner/set:main@test")) == WANTED and asked == [("owner/set", "main")]
    with pytest.raises(UsageError, match="@train, @test"):
        load_data("hub:owner/set")
    assert status("data", "owner/missing.jsonl") == 2 and len(asked) == 2


@pytest.mark.parametrize("total", [",Total,12", "TOTAL:,,12", ",Grand total,", '2,Sum,"1,200.50"'])
def test_a_row_of_totals_is_no_problem(tmp_path, total):
    data = load_data(
        saved(tmp_path, "a.csv", f"id,question,answer\n1,Total of 2 and 3?,5\n2,3+4,7\n{total}\n")
    )
    assert pairs(data.problems) == [("Total of 2 and 3?", "5"), ("3+4", "7")]
    assert (data.rows, data.duplicates) == (2, 0)
    assert "Skipped 1 row of totals, the first being row 4" in data.notices[0]


def test_a_space_typed_after_each_comma_is_no_part_of_a_cell(tmp_path):
    (tmp_path / "d.csv").write_text('id, question, answer\n1, "One, plus one?", 2\n')
    assert load_data(tmp_path / "d.csv").problems[0].messages[0]["content"] == "One, plus one?"
