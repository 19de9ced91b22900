"""The package works away from its checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fp4rl.experiments.demo import reward_gain
from fp4rl.runs import RunFolder
from tests.support.commands import status

ROOT = Path(__file__).parents[2]


def package_files(site):
    return {path.relative_to(site): path.read_bytes() for path in site.glob("fp4rl/**/*.*")}


def check_demo(out, printed):
    for words in ("Backend: reference", "emulated", "% of", "First prompt: 'What is", "step  300"):
        assert words in printed
    assert (out / "model" / "model.safetensors").exists()
    assert "Reward by step" in (out / "report.html").read_text()
    rows = list(RunFolder(out).rows("metrics.jsonl"))
    first, last = reward_gain(rows)
    assert last - first >= 0.2
    assert max(row["gap_max_abs"] for row in rows) == 0
    assert status("demo", "--out", out) == 2


def test_git_and_a_wheel_install_the_same_package_and_its_demo_learns_offline(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    source, site, from_git = f"git+{ROOT.as_uri()}", tmp_path / "site", tmp_path / "from-git"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    for target, origin in ((site, wheel), (from_git, source)):
        subprocess.run([*pip, "install", "--no-deps", "--no-compile", "--target", target, origin], check=True)
    assert package_files(site) == package_files(from_git) and (from_git / "bin" / "fp4rl").exists()
    assert (site / "fp4rl" / "backends" / "hopper" / "packed_gemm.cu").exists()
    environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    located = subprocess.check_output(
        [sys.executable, "-c", "import fp4rl; print(fp4rl.__file__)"], cwd=tmp_path, env=environment
    )
    assert located.decode().startswith(str(site))
    done = subprocess.run(
        [site / "bin" / "fp4rl", "demo", "--out", "demo"],
        cwd=tmp_path,
        env=environment | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    check_demo(tmp_path / "demo", done.stdout)
