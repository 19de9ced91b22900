"""The package works away from its checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_runs_after_installing(tmp_path, route):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    source, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if route == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, source], check=True)
    assert (site / "fp4rl" / "backends" / "hopper" / "packed_gemm.cu").exists()
    environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    located = subprocess.check_output(
        [sys.executable, "-c", "import fp4rl; print(fp4rl.__file__)"], cwd=tmp_path, env=environment
    )
    assert located.decode().startswith(str(site))
    subprocess.run(
        [site / "bin" / "fp4rl", "demo", "--out", "run", "--steps", "3"],
        cwd=tmp_path,
        env=environment,
        check=True,
    )
    assert (tmp_path / "run" / "model" / "model.safetensors").exists()
