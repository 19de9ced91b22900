"""The kernels compile for their cards, which need not be present."""

import json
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


def compiled(backend, capabilities, scope):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", backend, capabilities, scope]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["target"] for kernel in kernels} == set(capabilities.split(","))
    assert [kernel for kernel in kernels if kernel["miscompiled"] or kernel["regroups"]] == []
    return kernels


@pytest.mark.parametrize(
    ("backend", "capability", "name", "cores", "model"),
    [
        ("hopper", "90", "_gemm_kernel", "wgmma", ""),
        pytest.param("hopper", "90", "_gemm_kernel", "wgmma", "start-check", marks=pytest.mark.slow),
        pytest.param("blackwell", "100", "_grouped_kernel", "fp4", "", marks=pytest.mark.slow),
        *(
            pytest.param("hopper", "90", "_gemm_kernel", "wgmma", model, marks=pytest.mark.slow)
            for model in SHAPES
        ),
        pytest.param("hopper", "90", "_full_pass_kernel", "wgmma", "hybrid", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles(backend, capability, name, cores, model):
    kernels = compiled(backend, capability, model)
    # For the GEMM this is part of exactness: FP8 sums differently through mma.sync.
    assert {kernel["cores"] for kernel in kernels if kernel["name"] == name} == {cores}
    assert max(kernel["shared"] for kernel in kernels) <= 227 * 1024


@pytest.mark.parametrize(
    ("capabilities", "scope"),
    [
        ("80,89,100,120", "quick"),
        pytest.param("80,89", "start-check", marks=pytest.mark.slow),
        # The widest rows.
        pytest.param("89", "Mistral-Small-24B", marks=pytest.mark.slow),
        *(
            pytest.param(capability, "", marks=pytest.mark.slow)
            for capability in ("80", "89", "90", "100", "120")
        ),
    ],
)
def test_the_portable_kernels_need_nothing_of_hoppers(capabilities, scope):
    kernels = compiled("portable", capabilities, scope)
    assert [kernel for kernel in kernels if kernel["needs_hopper"] or kernel["shared"] > 99 * 1024] == []
    assert {kernel["cores"] for kernel in kernels if kernel["name"] == "_gemm_kernel"} == {"mma.sync"}
    assert {kernel["target"] for kernel in kernels if kernel["fp8_cores"]} == set(capabilities.split(",")) - {
        "80"
    }


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "89", "100", "120"])
def test_deltanet_windows_and_wide_heads_compile_for_the_portable_backends_cards(capability):
    kernels = compiled("portable", capability, "hybrid")
    assert [kernel for kernel in kernels if kernel["needs_hopper"] or kernel["shared"] > 99 * 1024] == []
    # Exactness rests on decoding and the full pass sharing these.
    names = [kernel["name"] for kernel in kernels]
    assert names.count("_systems_kernel") == names.count("_recurrence_kernel") == 1
