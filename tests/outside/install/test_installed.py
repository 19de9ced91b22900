"""Each way of installing, in an environment that has only what pip chose for it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

ENVIRONMENTS = Path(sys.prefix)


@pytest.fixture(params=["wheel", "git"])
def environment(request):
    return ENVIRONMENTS / request.param


def run(folder, *command):
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def contents(package):
    files = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(package)): path.read_bytes() for path in files}


def test_every_committed_file_of_the_package_is_installed(environment, tmp_path):
    located = run(tmp_path, environment / "bin" / "python", "-c", "import fp4rl; print(fp4rl.__file__)")
    package = Path(located.strip()).parent
    assert package.is_relative_to(environment)
    installed, committed = contents(package), contents(ENVIRONMENTS / "source" / "src" / "fp4rl")
    assert [name for name in {*installed, *committed} if installed.get(name) != committed.get(name)] == []
    run(tmp_path, environment / "bin" / "pip", "check")


def test_the_demo_learns_with_no_gap_outside_the_checkout(environment, tmp_path):
    run(tmp_path, environment / "bin" / "fp4rl", "demo", "--out", "demo")
    rows = list(map(json.loads, (tmp_path / "demo" / "metrics.jsonl").read_text().splitlines()))
    rewards = [row["reward"] for row in rows]
    assert len(rows) == 300 and max(row["gap_max_abs"] for row in rows) == 0
    # The gain depends on the processor's last bits; docs/training.md has 0.27.
    assert mean(rewards[-30:]) - mean(rewards[:30]) > 0.1
    assert "Reward by step" in (tmp_path / "demo" / "report.html").read_text()
