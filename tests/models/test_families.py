"""Each family through the commands, with transformers and PEFT reading what they write."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import Decoder, LoRA, ModelConfig, load_model
from fp4rl.models.initialization import train_tokenizer
from tests.models.test_against_transformers import their_logprobs
from tests.support.commands import results
from tests.support.models import (
    ARCHITECTURES,
    CPU,
    RELEASED_ARCHITECTURES,
    random_decoder,
    save_with_tokenizer,
    transformers_model,
)
from tests.support.published import PUBLISHED
from tests.support.responses import random_responses

pytestmark = pytest.mark.filterwarnings("ignore:Only .* positions")
SMALL = ("--data", "arithmetic:0-9", "--max-new-tokens", 4, "--device", "cpu")
LATER = [name for name in ARCHITECTURES if name not in RELEASED_ARCHITECTURES]


def source(architecture, tmp_path):
    return save_with_tokenizer(transformers_model(architecture), tmp_path / "source")


def assert_alike(folder, theirs):
    (response,) = random_responses([tuple(range(20))], [60])
    ours = Learner(load_model(folder, "bf16", CPU)).run([response]).logprobs[0]
    # We round to BF16 between operations and the oracle does not.
    assert (ours - their_logprobs(theirs, response)).abs().mean() < 0.02


def in_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=[pytest.mark.slow] * (name != "phi4-mini")) for name in LATER]
)
def test_a_run_is_exact_and_resumes_bit_for_bit(make, tmp_path, architecture):
    settings = {"model": str(source(architecture, tmp_path)), "prompts_per_step": 2}
    rows = (whole := make("whole", **settings)).train()
    assert [row["gap_max_abs"] for row in rows] == [0, 0] and rows[0]["grad_norm"] > 0
    make("parts", **settings, steps=1).train()
    (parts := make("parts", **settings, resume=True)).train()
    assert len({(run.result / "model.safetensors").read_bytes() for run in (whole, parts)}) == 1
    assert_alike(whole.result, in_transformers(whole.result))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", LATER)
def test_adapters_are_prepared_trained_and_merged(make, tmp_path, architecture):
    peft = pytest.importorskip("peft")
    base, prepared, merged = source(architecture, tmp_path), tmp_path / "prepared", tmp_path / "merged"
    # Compensation would give the adapter a base of its own, and PEFT is to read the published one.
    options = ("--lora-rank", 2, "--distill-steps", 2, "--compensate", "never")
    results(tmp_path, "prepare", "--model", base, "--out", prepared, *SMALL, *options)
    run = make(model=str(prepared))
    assert [row["gap_max_abs"] for row in run.train()] == [0, 0]
    theirs = peft.PeftModel.from_pretrained(in_transformers(base), run.result)
    assert_alike(run.result, theirs)
    results(
        tmp_path, "export", run.result, "--out", merged, "--merge", "--format", "bf16", "--recipe", "bf16"
    )
    assert_alike(merged, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", LATER)
def test_a_compensated_model_is_exported_and_read_back(make, tmp_path, architecture):
    base, prepared, out = source(architecture, tmp_path), tmp_path / "prepared", tmp_path / "exported"
    options = ("--recipe", "nvfp4", "--compensate", "always", "--distill-steps", 2)
    report = results(tmp_path, "prepare", "--model", base, "--out", prepared, *SMALL, *options)
    assert 0 < report["kl_compensated"] < report["kl_rounded"]
    assert_alike(prepared, in_transformers(prepared))
    results(tmp_path, "export", prepared, "--out", out, *SMALL)
    assert results(tmp_path, "eval", "--model", out, *SMALL)["recipe"] == "nvfp4-as-stored"
    assert [row["gap_max_abs"] for row in make(model=str(out)).train()] == [0, 0]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "Phi-3-mini-4k")) for name in PUBLISHED]
)
def test_a_dry_run_counts_a_published_models_weights(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    train_tokenizer(["What is 1 + 2?"], 272).save(tmp_path)
    parts = results(tmp_path, "train", "--dry-run", "--model", tmp_path, *SMALL)["memory_gib"]["1"]["parts"]
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    # The embedding and the head are padded to whole tiles.
    assert parts["master weights"] * 2**30 == pytest.approx(4 * theirs.num_parameters(), rel=1e-3)


def test_phis_projections_go_by_their_fused_names():
    config = ModelConfig.from_dict(ARCHITECTURES["phi3"])
    model = Decoder(config, {"base": "nvfp4", "overrides": {"qkv_proj": "bf16"}}, CPU)
    formats = [layer.recipe.weight.format for layer in model.projections().values()]
    assert formats == ["bf16", *["nvfp4"] * 3] * 2
    with pytest.raises(UsageError, match=r"names 'q_proj'.*qkv_proj"):
        random_decoder("bf16", "phi3").add_adapters(LoRA(2, targets=("q_proj",)))
