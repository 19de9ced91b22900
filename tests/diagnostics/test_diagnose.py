import math

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from fp4rl.diagnostics.diagnosis import diagnose
from tests.support.commands import results, status, write_rows
from tests.support.faults import PRECISIONS, planted_files, recorded_files

GOOD = {"learner_logprobs": [-1, -1, -1], "sampler_logprobs": [-1, -0.5, -3]}


@pytest.mark.parametrize(
    "files", [recorded_files, pytest.param(planted_files, marks=[pytest.mark.hub, pytest.mark.slow])]
)
@pytest.mark.parametrize(("recipe", "precision"), PRECISIONS.items())
def test_each_fault_in_a_real_model_is_found_and_health_raises_nothing(recipe, precision, files, tmp_path):
    found, wanted = {}, {}
    for name, rows in files(recipe).items():
        for stated in ("unknown", precision):
            result = diagnose(write_rows(tmp_path / "rows.jsonl", rows), precision=stated).result
            found[name, stated] = [finding["kind"] for finding in result["findings"]]
            wanted[name, stated] = [] if name == "healthy" else [name.partition(":")[0]]
            if name == "stale: one step":
                assert all("cannot tell" in finding["message"] for finding in result["findings"])
    assert found == wanted


def noisy_rows(count=50, length=60, deviation=0.01):
    generator = np.random.default_rng(0)
    sampler = -generator.exponential(1, (count, length)) - 0.1
    learner = sampler + generator.normal(0, deviation, sampler.shape)
    return [
        {"learner_logprobs": p.tolist(), "sampler_logprobs": q.tolist()}
        for p, q in zip(learner, sampler, strict=True)
    ]


def test_three_tokens_by_hand(tmp_path):
    result = results(tmp_path, "diagnose", write_rows(tmp_path / "rows.jsonl", [GOOD]))
    assert [result[name] for name in ("gap_mean_abs", "kl_k1", "kl_k3")] == pytest.approx(
        [0.8333, -0.5, 1.4985], abs=1e-4
    )
    assert result["findings"] == [] and "too few" in result["verdict"] and result["gate_share"] is None


def test_an_error_on_first_tokens_is_placed_at_position_zero(tmp_path, capsys):
    rows = noisy_rows()
    for row in rows:
        row["learner_logprobs"][0] -= 1
    result = results(tmp_path, "diagnose", write_rows(tmp_path / "rows.jsonl", rows))
    assert [finding["kind"] for finding in result["findings"]] == ["first_token"]
    assert max(result["by_position"], key=lambda row: row["gap_mean_abs"])["to"] == 0
    printed = capsys.readouterr().out
    assert "position 0" in printed and "BF16 on both sides" in printed


def test_parquet_with_mapped_fields_and_padding_gives_the_same_result(tmp_path):
    rows = [row | {"advantage": (-1) ** index} for index, row in enumerate(noisy_rows())]
    theirs = [
        {
            "lp": {
                "train": [math.nan, *row["learner_logprobs"], 3.0],
                "infer": [None, *row["sampler_logprobs"], 0.0],
            },
            "response_mask": [0, *[1] * 60, 0],
            "advantages": [0.0, *[row["advantage"]] * 60, 0.0],
        }
        for row in rows
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(theirs), tmp_path / "rows.parquet")
    mapped = results(
        tmp_path, "diagnose", tmp_path / "rows.parquet", "--fields", "learner=lp.train", "sampler=lp.infer"
    )
    assert mapped.pop("masks") == ["response_mask"] and "response_mask" in mapped["notes"].pop()
    assert mapped | {"masks": []} == results(tmp_path, "diagnose", write_rows(tmp_path / "rows.jsonl", rows))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"sampler_logprobs": [-1, -2]}, "lengths must be equal"),
        ({"sampler_logprobs": []}, "lengths must be equal"),
        ({"sampler_logprobs": [-0.5, None, -0.7]}, "1 NaN, null or infinite values, the first at position 1"),
        ({"learner_logprobs": [-0.5, -1, math.nan]}, "position 2"),
        ({"sampler_logprobs": [0.5, 0.9, 0.1]}, "look like probabilities"),
        ({"sampler_logprobs": [12.5, -3, 1]}, "logits"),
        ({"sampler_logprobs": [[-1], [-1], [-1]]}, "list of numbers"),
        ({"sampler_logprobs": None}, "--fields sampler_logprobs="),
        ({"advantage": math.inf}, "advantage"),
    ],
)
def test_a_bad_row_is_named(tmp_path, capsys, change, words):
    assert status("diagnose", write_rows(tmp_path / "rows.jsonl", [GOOD, GOOD | change])) == 2
    message = capsys.readouterr().err
    assert "row 2" in message and words in message


def test_results_never_overwrite_the_file(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [GOOD])
    before = path.read_text()
    assert status("diagnose", path, "--json", path) == status("diagnose", path, "--report", path) == 2
    assert path.read_text() == before


def test_a_run_gives_its_own_precision(make, tmp_path):
    for name, settings in {
        "exact": {},
        "mixed": {"sampler_recipe": "bf16"},
        "w4a4": {"exact": False, "recipe": "nvfp4"},
    }.items():
        make(name, **settings).train()
        result = results(tmp_path, "diagnose", tmp_path / name)
        assert (result["precision"], result["findings"]) == (name, [])
