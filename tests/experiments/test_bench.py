import dataclasses
import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch

from fp4rl.experiments.bench import ROWS, peer, vllm_variants
from fp4rl.experiments.bench.arms import drain
from fp4rl.experiments.bench.session import SIZES
from fp4rl.experiments.bench.timing import watching_gpu
from fp4rl.models import ModelConfig
from fp4rl.sampler import Sampler
from tests.support import fake_vllm
from tests.support.commands import results, status

TINY = ("--shapes", "tiny", "--device", "cpu", "--repeats", 1, "--max-new-tokens", 3)


@pytest.fixture
def real(tiny_model):
    return "--model", tiny_model, "--data", "arithmetic:0-9"


@pytest.fixture
def fake_peer(tmp_path, monkeypatch):
    """Installs the stand-in, and returns a function that reads what a variant was asked."""
    site = tmp_path / "site"
    site.mkdir()
    shutil.copy(fake_vllm.__file__, site / "vllm.py")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("VLLM_HOST_IP", "")
    monkeypatch.setattr(vllm_variants, "_is_installed", lambda package: package != "flashinfer")
    return lambda variant, weights: json.loads(
        (tmp_path / f"fp4rl-bench-{variant}/{weights}.json").read_text()
    )


def test_every_row_on_random_weights_runs_at_tiny_shapes(tmp_path, monkeypatch):
    # What torchrun tells its only rank.
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rows = results(tmp_path, "bench", *TINY)
    assert ["reasoning", *rows] == list(ROWS) and not torch.distributed.is_initialized()
    sharded = rows["sharding-cost"]
    assert sharded["ours"]["gap_max_abs"] == 0 and "bytes_sync" not in sharded["baseline"]
    assert 0 < sharded["ours"]["bytes_sync"] < sharded["bf16_broadcast_bytes"]
    served = rows["serve"]
    rates = [served[arm]["tokens_per_second"] for arm in ("ours", "baseline")]
    assert served["value"] == pytest.approx(rates[0] / rates[1])
    step = rows["step"]
    assert step["value"] == step["baseline"]["seconds"] / step["ours"]["seconds"]
    assert step["ours"]["gap_max_abs"] == 0 and len(step["controls"]) == 3 and "CPU" in step["hardware"]
    assert 0 < step["phases"]["ours"]["statistics"] < step["phases"]["ours"]["update"]
    tail = rows["decode-tail"]
    names = [timing["name"] for timing in (tail["ours"], tail["baseline"], *tail["controls"])]
    assert names == [f"{arm}, no drafts" for arm in ("nvfp4-hopper-w4a8", "bf16, not exact", "fp8")]
    cost = rows["speculation-cost"]
    assert cost["value"] == cost["ours"]["seconds"] / cost["baseline"]["seconds"]
    assert cost["baseline"]["tokens_per_pass"] == 1


def test_the_tails_shape_has_the_published_models_size():
    # The published count, less the 73 norms.
    assert ModelConfig.from_dict(SIZES["qwen3"].tail).matrix_weights == 3_075_098_624 - 73 * 2048


def test_real_steps_are_timed_beside_the_peer(real, fake_peer, tmp_path, monkeypatch, capsys):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    # The stand-in fails with suffix drafts.
    rows = results(
        tmp_path,
        "bench",
        "rollout-moe",
        "reasoning",
        *real,
        *TINY,
        "--no-controls",
        "--peer",
        "vllm",
        expected=1,
    )
    assert list(rows) == ["reasoning", "rollout-moe"] and not list(Path.cwd().iterdir())
    assert "vLLM failed as suffix" in capsys.readouterr().err

    row = rows["reasoning"]
    assert ["time_rollout_without_drafts" in step for step in row["steps"]] == [False, False, True]
    timed = row["steps"][2]
    assert row["value"] == timed["time_rollout_without_drafts"] / timed["time_rollout"]
    whole = row["whole_step"]
    assert whole["ours"]["seconds"] == timed["time_step"] and timed["gap_max_abs"] == 0
    saved = timed["time_rollout_without_drafts"] - timed["time_rollout"]
    assert whole["baseline"]["seconds"] - whole["ours"]["seconds"] == pytest.approx(saved)

    plain, ngram, suffix = row["peers"]
    assert (plain["tokens"], plain["longest_response"]) == (timed["tokens"], timed["longest_response"])
    assert plain["seconds"] == plain["measured_seconds"] and plain["preemptions"] == 0
    assert ngram["tokens"] == 8 * fake_vllm.FREE_LENGTH and ngram["seconds"] < ngram["seconds_at_most"]
    assert (
        "error" in suffix
        and row["against_peer"] == min(plain["seconds"], ngram["seconds"]) / timed["time_rollout"]
    )
    forced, free = (fake_peer(variant, "auto") for variant in ("plain", "ngram"))
    warm_up, rollout = free["calls"]
    assert rollout["requests"] == forced["calls"][1]["requests"] != warm_up["requests"]
    assert all(each["stop_token_ids"] and each["max_tokens"] == 3 for each in rollout["samplings"])
    assert (free["environment"]["VLLM_HOST_IP"], free["environment"]["VLLM_NO_USAGE_STATS"]) == (
        "127.0.0.1",
        "1",
    )
    with pytest.raises(ProcessLookupError):
        os.kill(free["pid"], 0)

    assert [(each["variant"], each["tokens"]) for each in rows["rollout-moe"]["peers"]] == [("plain", 8 * 3)]
    dummy = fake_peer("plain", "dummy")
    assert dummy["config"] == SIZES["tiny"].moe
    assert dummy["environment"]["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] == "uniform_random"


def test_the_control_of_real_steps_samples_their_lengths_in_fp8(real, tmp_path, monkeypatch):
    sampled = []

    def noting(sampler, tickets):
        responses = drain(sampler, tickets)
        sampled.append((sampler.model.recipe.name, sum(map(len, responses))))
        return responses

    monkeypatch.setattr("fp4rl.experiments.bench.reasoning.drain", noting)
    row = results(tmp_path, "bench", "reasoning", *real, *TINY)["reasoning"]
    assert sampled[-1] == ("fp8", row["steps"][2]["tokens"])
    (control,) = row["controls"]
    assert control["value"] == row["baseline"]["seconds"] / control["seconds"]


def test_the_peer_gets_a_hybrid_in_the_form_that_it_is_published_in(fake_peer, tmp_path):
    results(tmp_path, "bench", "rollout-hybrid", *TINY, "--no-controls", "--peer", "vllm")
    config = fake_peer("plain", "dummy")["config"]
    assert config["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    assert ModelConfig.from_dict(config).layers == ModelConfig.from_dict(SIZES["tiny"].hybrid).layers


@pytest.mark.parametrize("row", ["reasoning", "speculation-cost"])
def test_a_log_prob_that_drafts_move_by_one_bit_fails_the_row(row, real, monkeypatch, capsys):
    class Moved(Sampler):
        def __init__(self, *arguments, speculate):
            super().__init__(*arguments, speculate=speculate)
            self.flipped_bit = int(speculate == "off")

        def generate(self, *arguments):
            *others, last = super().generate(*arguments)
            bits = last.sampler_logprobs.view("int32") ^ self.flipped_bit
            return [*others, dataclasses.replace(last, sampler_logprobs=bits.view("float32"))]

    for module in ("reasoning", "arms"):
        monkeypatch.setattr(f"fp4rl.experiments.bench.{module}.Sampler", Moved)
    monkeypatch.setattr("fp4rl.experiments.bench.arms.check_agreement", lambda *_: None)
    assert status("bench", row, *(real if row == "reasoning" else ()), *TINY, "--recipe", "bf16") == 1
    assert "drafts have changed a token or a log-prob" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_gpu_that_never_waits_is_seen_as_busy():
    matrix = torch.randn(8192, 8192, device="cuda")
    end = time.monotonic() + 3
    with watching_gpu(matrix.device) as shares:
        while time.monotonic() < end:
            (matrix @ matrix).sum().item()
    assert 0.5 < max(shares) <= 1


def test_the_peers_time_for_our_lengths_lies_between_the_ratios_of_work():
    def seconds(lengths, step, token, read):
        return step * max(lengths) + token * sum(lengths) + read * sum(length**2 / 2 for length in lengths)

    ours, theirs = [100, 40, 10], [90, 80, 5]
    ratios = peer.work_ratios(ours, theirs)
    for costs in torch.rand(50, 3).mul(torch.tensor([1, 1, 0.02])).tolist():
        assert min(ratios) < seconds(ours, *costs) / seconds(theirs, *costs) < max(ratios)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stpe"], "a benchmark's name"),
        (["step", "--shapes", "qwen3"], "need a free GPU"),
        (["step", "reasoning", "--data", "arithmetic"], "Add --model"),
        (["--model", "folder"], "Add --data"),
        (["step", "--model", "folder"], "come with the row reasoning"),
        (["step", "reasoning", "--model", "/absent/model", "--data", "arithmetic"], "no such folder"),
        (["step", "--peer", "vllm"], "one of the rows reasoning, rollout, rollout-moe"),
        (["step", "rollout", "--peer", "vllm"], "needs the module vllm"),
        (["rollout", "--peer-variants", "plain"], "come with --peer vllm"),
        (["rollout", "--peer", "vllm", "--peer-variants", "ngram"], "include one without drafts"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(vllm_variants, "_is_installed", lambda _: False)
    shapes = () if "--shapes" in arguments else ("--shapes", "tiny")
    assert status("bench", *arguments, *shapes, "--device", "cpu") == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
