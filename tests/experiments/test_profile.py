import json

import pytest

from fp4rl.experiments.trace import KINDS, split_trace
from fp4rl.runs.folder import PHASES
from tests.support.commands import results


def test_phases_add_up_and_the_comparison_is_worded_by_its_sign(tiny_model, tmp_path, capsys, device):
    flags = ("--max-new-tokens", 4, "--trace", tmp_path / "trace.json", "--device", device)
    result = results(tmp_path, "profile", "--model", tiny_model, *flags)
    for arm in (result["ours"], result["against"]):
        seconds = arm["seconds"]
        # Only a few lines of Python lie between the phases.
        assert 0.8 * seconds["step"] < sum(seconds[phase] for phase in PHASES) <= seconds["step"]
        assert arm["peak_memory_gib"] > 0
    assert result["speedup"] == result["against"]["seconds"]["step"] / result["ours"]["seconds"]["step"]
    assert ("× slower" in capsys.readouterr().out) == (result["speedup"] < 1)
    traced = result["ours"]["traced"]
    assert all(traced[phase][kind] > 0 for phase in ("rollout", "update") for kind in KINDS)
    assert traced["sync"]["quantization"] > 0 == traced["sync"]["gemm"]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_a_gpu_trace_is_split_by_kernel_name():
    spans = [
        ("user_annotation", "fp4rl.rollout", 0, 100),
        ("user_annotation", "fp4rl.update", 100, 100),
        ("gpu_user_annotation", "fp4rl.update", 110, 80),
        ("cpu_op", "aten::mm", 1, 50),
        ("cuda_runtime", "cudaGraphLaunch", 1, 1),
        ("cuda_runtime", "cudaStreamSynchronize", 3, 90),
        ("kernel", "_norm_kernel", 5, 5),
        ("kernel", "packed_gemm", 10, 20),
        ("kernel", "_decoding_kernel", 30, 30),
        ("cuda_driver", "cuLaunchKernelEx", 101, 1),
        ("kernel", "_norm_backward_kernel", 110, 10),
        ("kernel", "nvjet_tst_128x256", 120, 40),
    ]
    events = [
        {"ph": "X", "cat": cat, "name": name, "ts": at, "dur": length} for cat, name, at, length in spans
    ]
    split = split_trace(events, is_quantized=True)
    times = {name: [phase[kind] * 1e6 for kind in (*KINDS, "idle")] for name, phase in split.items()}
    assert times == {
        "rollout": pytest.approx([5, 20, 30, 0, 45]),
        "update": pytest.approx([0, 40, 0, 10, 50]),
    }
    assert [[p[key] for key in ("kernels", "launches", "host_syncs")] for p in split.values()] == [
        [3, 1, 1],
        [2, 1, 0],
    ]
