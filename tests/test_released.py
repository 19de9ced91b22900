"""What earlier releases computed is still computed, and what they stored still opens."""

import graphlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fp4rl.preparation import read_report
from fp4rl.runs import RunFolder
from tests.support.commands import results, status
from tests.support.fingerprints import recorded_case

ROOT, RELEASE = Path(__file__).parents[1], "5102306"
RECORDED = json.loads((ROOT / "tests/fixtures/fingerprints-v1.json").read_text())
STORED = ROOT / "tests/fixtures/release-5102306"
NEXT = json.loads((STORED / "next.json").read_text())


@pytest.mark.parametrize("case", RECORDED)
def test_bytes_samples_and_logprobs_are_the_recorded_ones(case):
    found, wanted = recorded_case(*case.split()), dict(RECORDED[case])
    # The backward pass sums in an order that depends on the processor, and then rounds to BF16 or FP8.
    assert found.pop("gradient_norms", []) == pytest.approx(wanted.pop("gradient_norms", []), rel=0.05)
    assert found == wanted


@pytest.fixture
def release(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "src", "tests"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a git checkout that holds {RELEASE}")
    (checkout := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", checkout], input=archive.stdout, check=True)
    return checkout


def assert_both_print_the_same(arguments_by_checkout, least):
    runs = {
        checkout: subprocess.Popen(
            [sys.executable, *arguments],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout / "src")},
            stdout=subprocess.PIPE,
        )
        for checkout, arguments in arguments_by_checkout.items()
    }
    printed = {checkout: json.loads(run.communicate()[0]) for checkout, run in runs.items()}
    for checkout, digests in printed.items():
        assert digests.pop("source").startswith(str(checkout / "src"))
    theirs, ours = printed.values()
    assert len(theirs) > least and [name for name in theirs if ours[name] != theirs[name]] == []


@pytest.mark.slow
def test_everything_is_bit_equal_to_a_checkout_of_the_release(release):
    arguments = ["-m", "tests.support.fingerprints", "all"]
    assert_both_print_the_same({release: arguments, ROOT: arguments}, least=200)


@pytest.mark.slow
def test_the_commands_store_the_same_bits_as_the_release(release, tmp_path_factory):
    script = ROOT / "tests/support/stored_bits.py"
    arguments = {checkout: [script, tmp_path_factory.mktemp("stored")] for checkout in (release, ROOT)}
    assert_both_print_the_same(arguments, least=100)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of what the release wrote, in another place than it was made in."""
    folder = shutil.copytree(STORED, tmp_path / "project")
    monkeypatch.chdir(folder)
    return folder


def sampled_in_step(run, step):
    rows = (row for row in RunFolder(run).rows("rollouts.jsonl") if row["step"] == step)
    return [{name: row[name] for name in ("token_ids", "sampler_logprobs")} for row in rows]


@pytest.mark.parametrize("run", ["lora-run", "static-run"])
def test_a_stored_run_resumes_as_the_release_did_and_exports(stored, run):
    before = list(RunFolder(run).rows("metrics.jsonl"))
    assert status("train", "--out", run, "--resume", "--steps", 3) == 0
    *earlier, last = RunFolder(run).rows("metrics.jsonl")
    assert earlier == before and last["gap_max_abs"] == 0 < last["grad_norm"]
    assert sampled_in_step(run, 3) == NEXT[run]
    assert status("report", run, "--out", "report.html") == 0
    assert status("export", run, "--out", "exported", "--prompts", 2, "--max-new-tokens", 2) == 0


def test_a_stored_preparation_samples_as_in_the_release(stored):
    flags = "--data arithmetic:0-3 --recipe nvfp4 --prompts-per-step 2 --group-size 4 --max-new-tokens 4 --device cpu"
    assert (
        status(
            "train", "--model", "prepared", "--out", "run", "--steps", 1, "--save-rollouts", *flags.split()
        )
        == 0
    )
    assert sampled_in_step("run", 1) == NEXT["prepared"]
    assert read_report(stored / "prepared")["kl_distilled"] > 0


def test_a_stored_unfinished_preparation_resumes(stored):
    flags = "--data arithmetic:0-5 --recipe nvfp4 --max-new-tokens 4 --batch-size 8 --problems 16 --distill-steps 4"
    resume = ("--model", "start", "--out", "adapted", "--lora-rank", 2, "--device", "cpu", "--resume")
    kl_by_step = results(stored, "prepare", *resume, *flags.split())["kl_by_step"]
    # The last step follows a backward pass, whose order of sums depends on the processor.
    assert kl_by_step == pytest.approx(NEXT["adapted"], rel=0.05) and kl_by_step[:2] == NEXT["adapted"][:2]


def test_no_files_import_each_other():
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("fp4rl", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
