"""Adapters over prepared and published bases, and their exports."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import LoRA, load_model, save_model
from fp4rl.models.adapters.frozen import _StreamedStore
from fp4rl.policy.banner import describe_model
from fp4rl.preparation import Preparation, PrepareConfig
from tests.support.adapters import adapter_gradient, with_random_b
from tests.support.commands import results, status
from tests.support.compare import assert_same
from tests.support.models import CPU
from tests.support.responses import random_responses, sample, sampler_logprobs

SMALL = ("--data", "arithmetic:0-9", "--max-new-tokens", 4, "--device", "cpu", "--prompts", 4)
RESPONSES = random_responses([(1, 2, 3)] * 2, [20, 30])


@pytest.mark.parametrize(("stored_in", "is_slower"), [("nvfp4-w4a16", True), ("nvfp4-hopper", False)])
def test_a_published_checkpoints_codes_are_used_as_they_are(tiny_moe, tmp_path, device, stored_in, is_slower):
    assert (
        status(
            "export", tiny_moe, "--recipe", stored_in, "--prepare", "none", *SMALL, "--out", tmp_path / "fp4"
        )
        == 0
    )
    original = load_model(tiny_moe, stored_in, CPU, trainable=False)
    model = with_random_b(load_model(tmp_path / "fp4", "nvfp4-hopper-w4a8", device, lora=LoRA(4)))
    for name, layer in model.projections().items():
        ours, theirs = layer.quantized_weight(), original.get_submodule(name).quantized_weight()
        # A GPU has room to hold so small a base in both forms.
        assert ours.is_expanded == (device.type == "cuda")
        assert layer.recipe.weight.fits_e4m3 != is_slower
        assert_same(ours.codes, theirs.codes)
        assert_same(ours.block_scales, theirs.block_scales)
        # The file holds the reciprocal.
        torch.testing.assert_close(ours.scale.cpu(), theirs.scale, rtol=2e-7, atol=0)
    assert ("BF16 cores" in " ".join(describe_model(model)[2:])) == is_slower
    responses = sample(model, group_size=2, max_new_tokens=4)
    scores = Learner(model, 0.9).run(responses, lambda _, logprobs: logprobs.sum())
    assert_same(scores.logprobs, sampler_logprobs(responses))
    assert adapter_gradient(model).norm() > 0


@pytest.fixture
def adapter(tiny_moe, tmp_path):
    model = with_random_b(load_model(tiny_moe, "nvfp4-w4a16", CPU, lora=LoRA(4)), 0.002)
    save_model(model, Tokenizer.load(tiny_moe), tmp_path / "trained")
    return tmp_path / "trained"


def test_an_export_keeps_base_and_adapter_apart_and_can_move(adapter, tmp_path):
    record = results(tmp_path, "export", adapter, *SMALL, "--format", "modelopt", "--out", tmp_path / "out")
    assert (record["adapter"], record["gap_max_abs"]) == ("apart", 0)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert {path.name for path in moved.iterdir()} == {"base", "adapter", "fp4rl_export.json", "README.md"}
    exported, trained, bare = (
        Learner(load_model(folder, "nvfp4-w4a16", CPU)).run(RESPONSES).logprobs
        for folder in (moved, adapter, moved / "base")
    )
    assert torch.equal(exported, trained) and not torch.equal(exported, bare)


def test_merging_measures_what_survives(adapter, tiny_moe, tmp_path):
    def merged(form, *flags):
        flags += ("--merge", "--format", form, "--out", tmp_path / form)
        return results(tmp_path, "export", adapter, *SMALL, *flags)

    wide, narrow = merged("bf16"), merged("modelopt", "--allow-lossy-merge")
    assert wide["update_kept"] == pytest.approx(1, abs=0.05) and wide["update_noise"] < 0.2
    assert narrow["update_noise"] > 2 and narrow["gap_mean_abs"] > wide["gap_mean_abs"]
    name, pairs = "model.layers.1.mlp.experts.3.up_proj", load_file(adapter / "adapter_model.safetensors")
    a, b = (pairs[f"base_model.model.{name}.lora_{factor}.weight"] for factor in "AB")
    base = load_model(tiny_moe, "nvfp4-w4a16", CPU)
    decoded = base.backend.dequantize(base.layers[1].mlp.gate_up_proj.quantized_weight())[3, 32:]
    change = load_file(tmp_path / "bf16" / "model.safetensors")[f"{name}.weight"].float() - decoded
    assert torch.cosine_similarity(change.flatten(), (8 * b @ a).flatten(), 0) > 0.97
    assert status("export", tiny_moe, *SMALL, "--merge", "--out", tmp_path / "none") == 2


def preparation(model, out, **changes):
    settings = {
        "data": "arithmetic:0-19",
        "max_new_tokens": 8,
        "samples": 1,
        "batch_size": 16,
        "device": "cpu",
    }
    settings |= {
        "recipe": "nvfp4-hopper-w4a8",
        "lora_rank": 8,
        "distill_steps": 10,
        "lr": 1e-3,
        "problems": 128,
    }
    return Preparation(PrepareConfig(model=str(model), out=str(out), **settings | changes), lambda _: None)


def test_prepare_reads_the_bf16_model_by_layer_and_distils_into_the_adapter(tiny_moe, tmp_path, make):
    own, held = preparation(tiny_moe, tmp_path / "prepared"), []
    stores = [layer.store for layer in own.models.bf16.projections().values()]
    for layer in own.models.bf16.layers:
        layer.register_forward_pre_hook(
            lambda *_: held.append(sum(store.buffers is not None for store in stores))
        )
    report = own.prepare()
    assert all(isinstance(store, _StreamedStore) for store in stores) and set(held) == {len(stores) // 2}
    whole = preparation(tiny_moe, tmp_path / "whole", lora_rank=0, distill_steps=0).prepare()
    # The recorded teacher runs in other batches than the live one, and outside exact mode.
    for stage in ("kl_rounded", "kl_calibrated"):
        assert report[stage] == pytest.approx(whole[stage], rel=0.02)
    assert report["kl_distilled"] < report["kl_calibrated"] and report["sampled_in"] == "bf16"
    loaded = make(model=str(tmp_path / "prepared"), recipe="nvfp4-hopper-w4a8").policy.model
    assert_same(*(Learner(model).run(RESPONSES).logprobs for model in (loaded, own.student)))


@pytest.mark.usefixtures("every_stage_helps")
def test_such_a_preparation_resumes_and_needs_no_room_for_bf16(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("fp4rl.preparation.teachers.free_bytes", lambda _: 0)
    assert (
        preparation(tiny_model, tmp_path / "whole", distill_steps=3).prepare()["sampled_in"] == "nvfp4-w4a16"
    )
    for tick in preparation(tiny_model, tmp_path / "parts", distill_steps=3).run():
        if tick.row and tick.done == 1:
            os.kill(os.getpid(), signal.SIGTERM)
    recording = tmp_path / "parts.unfinished" / "teacher.states"
    recording.write_bytes(bytes(2) + (intact := recording.read_bytes())[2:])
    with pytest.raises(UsageError, match=r"teacher\.states is missing or damaged"):
        preparation(tiny_model, tmp_path / "parts", distill_steps=3, resume=True).prepare()
    recording.write_bytes(intact)
    preparation(tiny_model, tmp_path / "parts", distill_steps=3, resume=True).prepare()
    assert (
        len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("whole", "parts")})
        == 1
    )
