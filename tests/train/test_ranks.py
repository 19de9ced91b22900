"""Real processes under torchrun, with gloo on the loopback interface."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from fp4rl.backends import default_device, get_backend
from fp4rl.models import load_model
from fp4rl.runs import RunFolder
from tests.support.calibration import calibrated_copy
from tests.support.models import CPU
from tests.support.ranks import comparable, observed_run
from tests.support.runs import REWARDS
from tests.support.wrapped import save_wrapped

BASE = {
    "data": "arithmetic:0-9",
    "reward": f"{REWARDS}:varied",
    "recipe": "nvfp4",
    "prepare": "none",
    "device": "cpu",
    "steps": 2,
    "prompts_per_step": 5,
    "group_size": 4,
    "max_new_tokens": 5,
    "lr": 1e-3,
    "save_every": 0,
    "save_rollouts": True,
}
JOBS = {
    "dense": {"eval_data": ["arithmetic:0-9:test"], "layer_stats_every": 2},
    "moe": {"recipe": "nvfp4-hopper-fast", "weights": "packed"},
    "empty-share": {"prompts_per_step": 1, "recipe": "nvfp4-w4a8", "top_k": 8, "kl_weight": 0.1},
    "uneven": {"reward": f"{REWARDS}:only_for_small_sums", "micro_batch_tokens": 12, "recompute": "layers"},
    "moe-mixed": {
        "recipe": "bf16",
        "sampler_recipe": "fp8",
        "routing_replay": True,
        "correction": "score-centering",
    },
    "several-updates": {
        "updates_per_rollout": 2,
        "kl_weight": 0.1,
        "resample_rounds": 1,
        "loss": "gspo",
        "reduction": "constant",
        "entropy_weight": 0.01,
    },
    "prepared": {"prepare": "quick", "max_new_tokens": None},
    "no-signal": {"reward": f"{REWARDS}:constant"},
    "moe-lora": {"lora_rank": 2, "reward": f"{REWARDS}:only_for_small_sums", "kl_weight": 0.1},
    "dialogues": {"environment": "tests.support.tools:Game", "reward": "auto", "max_turns": 2, "top_p": 0.95},
    "moe-static": {"static_scales": True, "prompts_per_step": 2},
    "lora-static": {"static_scales": True, "prompts_per_step": 2, "lora_rank": 2},
    "hybrid": {"prompts_per_step": 3},
    "tiles": {"recipe": "nvfp4-block", "exact": False},
    "counted": {"save_every": 100},
}
NOT_COMPARABLE = ("tiles", "counted")
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join(sys.path),
}


def torchrun(ranks, *arguments, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, *launch, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | ENVIRONMENT | environment, capture_output=True, text=True, timeout=400
    )


def jobs_for(dense, moe, folder, **shared):
    jobs = {
        name: BASE
        | {"model": str(moe if "moe" in name else dense), "out": str(folder / name)}
        | shared
        | changes
        for name, changes in JOBS.items()
    }
    for name, source in (("moe", moe), ("uneven", dense)):
        calibrated_copy(source, folder / f"{name}-start")
        jobs[name]["model"] = str(folder / f"{name}-start")
    jobs["empty-share"]["teacher"] = str(dense)
    torch.manual_seed(0)
    save_wrapped("qwen3.5-moe", folder / "hybrid-start")
    jobs["hybrid"]["model"] = str(folder / "hybrid-start")
    return jobs


def run_jobs(ranks, folder, jobs):
    (folder / "jobs.json").write_text(json.dumps(jobs))
    done = torchrun(ranks, "-m", "tests.support.ranks", folder / "jobs.json")
    assert done.returncode == 0, done.stderr[-4000:]


def part(tensors, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def samples(folder, step):
    return [row for row in RunFolder(folder).rows("rollouts.jsonl") if row["step"] == step]


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def check_job(name, job, ranks, alone):
    seen = [load_file(f"{job['out']}-{rank}.safetensors") for rank in range(ranks)]
    wanted, _ = observed_run(job | {"out": str(alone)})
    rows, rows_alone = (list(RunFolder(out).rows("metrics.jsonl")) for out in (job["out"], alone))
    assert [row["step"] for row in rows] == [1, 2]
    device = default_device(job["device"])
    fresh = load_model(
        job["out"],
        job.get("sampler_recipe", job.get("recipe", "nvfp4")),
        device,
        get_backend("auto", device, exact=False),
        storage=job.get("weights", "auto"),
    )
    for tensors in seen:
        assert_equal(part(tensors, "start."), part(wanted, "start."))
        assert_equal(part(tensors, "end."), part(seen[0], "end."))
        for layer_name, layer in fresh.quantized_layers():
            field = "values" if layer.quantized_weight().codes is None else "codes"
            assert_equal(
                tensors[f"end.sampler.{layer_name}.{field}"],
                comparable(field, getattr(layer.quantized_weight(), field)),
            )
        assert name == "tiles" or "lora_rank" in job or tensors["held"] < 1.25 * wanted["held"] / ranks
    if name in NOT_COMPARABLE:
        return
    assert samples(job["out"], 1) == samples(alone, 1)
    assert all(row["gap_max_abs"] == 0 for row in rows) == ("sampler_recipe" not in job)
    for metric in (
        "reward",
        "entropy",
        "kl_from_bf16",
        "kl_to_teacher",
        "gap_mean_abs",
        "routing_flip_rate",
        "start_accuracy/arithmetic:0-9:test",
    ):
        assert rows[0].get(metric) == pytest.approx(rows_alone[0].get(metric))
    ours, theirs = part(seen[0], "gradient."), part(wanted, "gradient.")
    assert ours.keys() == theirs.keys() and bool(ours) == (name != "no-signal")
    # FP32 sums in another order. An FP8 backward pass also scales by each micro-batch's own maximum.
    tolerance = 0.06 if name == "moe" else 1e-4
    for parameter, gradient in theirs.items():
        assert (ours[parameter] - gradient).norm() <= tolerance * gradient.norm(), parameter
    assert rows[0]["grad_norm"] == pytest.approx(
        rows_alone[0]["grad_norm"], rel=0.05 if name == "several-updates" else tolerance
    )


def check_traffic(job, ranks):
    with safe_open(f"{job['out']}-0.safetensors", "pt") as file:
        calls = json.loads(file.metadata()["calls"])[1]
    row, model = list(RunFolder(job["out"]).rows("metrics.jsonl"))[1], load_model(job["model"], "nvfp4", CPU)
    sizes = {"nvfp4": 0, "bf16": 0}
    for _, layer in model.quantized_layers():
        rows, width = layer.weight.shape
        sizes[layer.recipe.weight.format] += -(-rows // (16 * ranks)) * 16 * ranks * width
    vectors = sum(parameter.numel() for parameter in model.parameters() if parameter.dim() == 1)
    maxima = 4 * ranks * len(list(model.quantized_layers()))
    assert row["bytes_sync"] == sizes["nvfp4"] * 9 // 16 + 2 * sizes["bf16"] + maxima
    assert row["bytes_gradients"] == 4 * (sum(sizes.values()) + vectors)
    # Whatever else was sent is smaller than the smallest projection in BF16.
    assert 0 < sum(size for _, size in calls) - row["bytes_sync"] - row["bytes_gradients"] < 2 * 64 * 64


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_ranks_agree_with_one_process(ranks, tiny_model, tiny_moe, tmp_path):
    jobs = jobs_for(tiny_model, tiny_moe, tmp_path)
    run_jobs(ranks, tmp_path, list(jobs.values()))
    for name, job in jobs.items():
        print(f"checking {name}")
        check_job(name, job, ranks, tmp_path / f"{name}-alone")
    check_traffic(jobs["counted"], ranks)


@pytest.mark.slow
def test_a_dead_rank_stops_the_others_and_any_number_resumes(tiny_moe, tmp_path):
    job = BASE | {
        "model": str(tiny_moe),
        "reward": f"{REWARDS}:kills_the_second_rank",
        "reward_process": False,
        "steps": 3,
        "save_every": 1,
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    died = torchrun(
        2, "-m", "fp4rl", "train", "--config", tmp_path / "job.yaml", "--out", tmp_path / "1", DOOMED_RANK="1"
    )
    assert died.returncode and "another rank has died" in died.stderr and died.stdout.count("step    2") == 1
    shutil.copytree(tmp_path / "1", tmp_path / "3")
    observed_run(job | {"out": str(tmp_path / "1"), "resume": True})
    resumed = torchrun(3, "-m", "fp4rl", "train", "--out", tmp_path / "3", "--resume")
    assert resumed.returncode == 0, resumed.stderr[-4000:]
    assert samples(tmp_path / "1", 3) == samples(tmp_path / "3", 3) != []
    assert [row["step"] for row in RunFolder(tmp_path / "3").rows("metrics.jsonl")] == [1, 2, 3]
    for stem in ("adam_exp_avg", "adam_exp_avg_sq"):
        one, three = (
            load_file(RunFolder(tmp_path / name).checkpoint(3) / f"{stem}.safetensors") for name in "13"
        )
        assert all((one[name] - three[name]).norm() <= 1e-4 * one[name].norm() for name in one)


@pytest.mark.gpu
def test_one_gpu_under_nccl_agrees_with_a_plain_run(tiny_model, tiny_moe, tmp_path):
    jobs = jobs_for(tiny_model, tiny_moe, tmp_path, device="cuda")
    run_jobs(1, tmp_path, list(jobs.values()))
    for name, job in jobs.items():
        print(f"checking {name}")
        check_job(name, job, 1, tmp_path / f"{name}-alone")
    check_traffic(jobs["counted"], 1)
