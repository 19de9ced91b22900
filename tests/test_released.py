"""What the first release computed and named, it still does."""

import graphlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fingerprints import recorded_case

ROOT, RELEASE = Path(__file__).parents[1], "9c6c796"
RECORDED = json.loads((ROOT / "tests/fixtures/fingerprints-v1.json").read_text())


@pytest.mark.parametrize("case", RECORDED)
def test_bytes_samples_and_logprobs_are_the_recorded_ones(case):
    found, wanted = recorded_case(*case.split()), dict(RECORDED[case])
    # The backward pass sums in an order that depends on the processor, and then rounds to BF16 or FP8.
    assert found.pop("gradient_norms", []) == pytest.approx(wanted.pop("gradient_norms", []), rel=0.05)
    assert found == wanted


@pytest.mark.slow
def test_everything_is_bit_equal_to_a_checkout_of_the_release(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a git checkout that holds {RELEASE}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    command = [sys.executable, "-m", "tests.support.fingerprints", "all"]
    runs = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(src)}, stdout=subprocess.PIPE)
        for src in (tmp_path / "src", ROOT / "src")
    ]
    theirs, ours = (json.loads(run.communicate()[0]) for run in runs)
    assert theirs.pop("source").startswith(str(tmp_path)) and len(theirs) > 200
    assert [name for name in theirs if ours[name] != theirs[name]] == []


def test_no_files_import_each_other():
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("fp4rl", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
