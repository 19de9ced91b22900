import pytest

from fp4rl.arguments import named_rows
from fp4rl.tasks import load_data, load_problems

datasets = pytest.importorskip("datasets")


def labelled(columns, **features):
    rows = datasets.Dataset.from_dict(columns)
    return rows.cast(datasets.Features(rows.features | features))


@pytest.fixture(params=["hub", "parquet", "object"])
def source_of(request, tmp_path, monkeypatch):
    def source(rows):
        if request.param == "object":
            return named_rows("data", rows, "rows")
        if request.param == "hub":
            monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": rows})
            return "hub:owner/set"
        rows.to_parquet(tmp_path / "set.parquet")
        return tmp_path / "set.parquet"

    return source


def test_a_label_is_its_class_name_and_minus_one_is_none(source_of):
    columns = {"question": list("abcdefghijk"), "label": [0, 1] * 5 + [-1]}
    data = load_data(source_of(labelled(columns, label=datasets.ClassLabel(names=["no", "yes"]))))
    assert [problem.label for problem in data.problems] == ["no", "yes"] * 5
    assert data.skipped == 1


def test_an_index_is_not_taken_for_an_option(source_of):
    columns = {"question": ["What is 1+1?"], "choices": [["1", "2", "3", "0"]], "answer": [1]}
    (problem,) = load_problems(source_of(labelled(columns, answer=datasets.ClassLabel(names=list("ABCD")))))
    assert problem.label == "B"


def test_classes_are_named_inside_lists_and_nested_columns(source_of):
    kind = datasets.ClassLabel(names=["cat", "dog"])
    columns = {"question": ["Which?"], "gold": [{"kind": 1, "age": 1}], "tags": [[1, 0]]}
    rows = labelled(columns, gold={"kind": kind, "age": datasets.Value("int64")}, tags=datasets.List(kind))
    (problem,) = load_problems(source_of(rows), label_column="gold.kind")
    assert problem.label == "dog"
    assert (problem.columns["gold"]["age"], problem.columns["tags"]) == (1, ["dog", "cat"])
