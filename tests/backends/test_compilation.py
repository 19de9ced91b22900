"""The kernels compile for their cards, which need not be present."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
SHAPES = (
    "Mistral-7B-v0.3",
    "Mistral-Small-24B",
    "granite-3.3-2b",
    "SmolLM3-3B",
    "Phi-3-mini-4k",
    "Phi-4",
    "Phi-4-mini",
)


@pytest.mark.parametrize(
    ("capability", "kernel", "cores", "model"),
    [
        (90, "_gemm_kernel", "wgmma", ""),
        pytest.param(100, "_grouped_kernel", "fp4", "", marks=pytest.mark.slow),
        *(pytest.param(90, "_gemm_kernel", "wgmma", model, marks=pytest.mark.slow) for model in SHAPES),
    ],
)
def test_every_kernel_compiles(capability, kernel, cores, model):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), model]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    rows = [line.split() for line in done.stdout.splitlines()]
    # For the GEMM this is part of exactness: FP8 sums differently through mma.sync.
    assert {row[1] for row in rows if row[0] == kernel} == {cores}
    assert max(int(row[2]) for row in rows) <= 227 * 1024
    assert {row[3] for row in rows} == {"sound"}
