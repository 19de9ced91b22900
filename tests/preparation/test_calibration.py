import shutil

import numpy as np
import pytest
import torch

from fp4rl.backends import get_backend
from fp4rl.diagnostics.align import stale_weights
from fp4rl.errors import UsageError
from fp4rl.formats import quantize_nvfp4
from fp4rl.learner import Learner
from fp4rl.models import load_model
from fp4rl.models.files.calibration import CALIBRATION_FILE
from fp4rl.preparation.moments import FEW_TOKENS, measure_moments
from tests.support.calibration import calibrated_copy
from tests.support.commands import status
from tests.support.compare import relative_error
from tests.support.models import CPU
from tests.support.responses import random_texts

FAST, KV4 = "nvfp4-hopper-fast", "nvfp4-hopper-kv4"


def test_moments_are_those_of_transformers_inputs_and_rare_experts_are_pooled(tiny_moe, device):
    from transformers import AutoModelForCausalLM

    theirs, seen = AutoModelForCausalLM.from_pretrained(tiny_moe, dtype=torch.float32), {}
    layer = theirs.model.layers[0]
    layer.self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: seen.update(attended=inputs[0]))
    layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: seen.update(x=inputs[0], chosen=inputs[1]))
    responses = random_texts(8, 24)
    inputs = np.array([[*r.prompt_ids, *r.token_ids[:-1]] for r in responses])
    with torch.no_grad():
        theirs(torch.from_numpy(inputs))
    model = load_model(tiny_moe, "bf16", device, get_backend("auto", device, exact=False), trainable=False)
    moments = measure_moments(model, responses)
    ours = {name: tensor.cpu() for name, tensor in moments.by_projection.items()}
    assert moments.tokens == inputs.size
    # BF16 against FP32, in which a token or two may also choose another expert.
    expected = seen["attended"].square().mean((0, 1))
    assert torch.allclose(ours["layers.0.self_attn.o_proj"], expected, rtol=0.05)
    squares, few = seen["x"].square(), []
    for expert in range(6):
        own = squares[(seen["chosen"] == expert).any(1)]
        few += [expert] * (len(own) < FEW_TOKENS)
        filled = torch.cat([own, squares.mean(0).expand(max(FEW_TOKENS - len(own), 0), -1)])
        assert (ours["layers.0.mlp.gate_up_proj"][expert] / filled.mean(0) - 1).abs().mean() < 0.03
    assert moments.pooled_experts["layers.0.mlp"] == few and 0 < len(few) < 6


def test_key_means_are_those_of_transformers_cache(tiny_model, device):
    from transformers import AutoModelForCausalLM

    responses = random_texts(8, 24)
    inputs = torch.tensor([[*r.prompt_ids, *r.token_ids[:-1]] for r in responses])
    with torch.no_grad():
        cache = AutoModelForCausalLM.from_pretrained(tiny_model)(inputs, use_cache=True).past_key_values
    expected = torch.stack([layer.keys.float().mean((0, 2)) for layer in cache.layers])
    means = measure_moments(load_model(tiny_model, "bf16", device, trainable=False), responses).key_means
    # BF16 against FP32.
    assert relative_error(means, expected) < 0.02


def test_key_means_centre_an_nvfp4_cache_wherever_the_model_goes(make, tiny_model, tmp_path):
    calibrated_copy(tiny_model, tmp_path / "start")
    trainer = make(model=str(tmp_path / "start"), recipe=KV4)
    assert [row["gap_max_abs"] for row in trainer.train()] == [0, 0]
    assert "no key means" not in "".join(trainer.describe())
    assert "no key means" in "".join(make(out="plain", recipe=KV4).describe())
    masters, responses = trainer.policy.model, random_texts(2, 12)
    stored = [
        load_model(at, KV4, CPU, trainable=False)
        for at in (trainer.folder.model, trainer.folder.checkpoint(2))
    ]
    centred = Learner(masters).run(responses).logprobs
    for model in (masters.twin(KV4), *stored):
        assert torch.equal(Learner(model).run(responses).logprobs, centred)
    with_fp8 = Learner(masters.twin(FAST)).run(responses).logprobs
    masters.set_key_means(None)
    assert not torch.equal(Learner(masters).run(responses).logprobs, centred)
    assert torch.equal(Learner(masters.twin(FAST)).run(responses).logprobs, with_fp8)
    with pytest.raises(UsageError, match="key_means has shape"):
        masters.set_key_means(stored[0].key_means[1:])


def assert_calibrated(model, masters, moments):
    for name, layer in model.projections().items():
        master = masters.get_submodule(name).weight.cpu()
        expected = quantize_nvfp4(master, scales=layer.recipe.weight.scales, moments=moments[name])
        assert torch.equal(layer.quantized_weight().codes.cpu(), expected.codes)
        assert not torch.equal(
            expected.codes, quantize_nvfp4(master, scales=layer.recipe.weight.scales).codes
        )


def test_moments_reach_every_sync_checkpoint_and_export_and_the_gap_stays_zero(
    make, tiny_model, tmp_path, device
):
    moments = calibrated_copy(tiny_model, tmp_path / "start")
    trainer = make(model=str(tmp_path / "start"), recipe=FAST, device=str(device), layer_stats_every=1)
    assert [row["gap_max_abs"] for row in trainer.train()] == [0, 0]
    masters = trainer.policy.model
    assert "calibrated block scales" in "".join(trainer.describe()) and not stale_weights(masters, masters)
    stored = (trainer.folder.model, trainer.folder.checkpoint(2))
    for model in (
        masters,
        masters.twin("nvfp4"),
        *(load_model(at, FAST, CPU, trainable=False) for at in stored),
    ):
        assert_calibrated(model, masters, moments)
    small = ("--prompts", 2, "--max-new-tokens", 2, "--device", "cpu")
    assert status("export", trainer.folder.path, "--out", tmp_path / "exported", *small) == 0
    exported = load_model(tmp_path / "exported", "nvfp4", CPU, trainable=False)
    assert exported.input_moments().keys() == moments.keys()
    for name, layer in exported.projections().items():
        assert torch.equal(
            layer.quantized_weight().codes, masters.get_submodule(name).store.buffers.codes.cpu()
        )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: data[:-64] + bytes(64), "checksum"),
        (lambda data: data.replace(b'"format_version":"1"', b'"format_version":"2"'), "Upgrade"),
    ],
)
def test_damaged_calibration_is_refused(tiny_model, tmp_path, damage, cause):
    calibrated_copy(tiny_model, tmp_path / "model")
    path = tmp_path / "model" / CALIBRATION_FILE
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=cause):
        load_model(path.parent, device=CPU)


def test_calibration_for_other_shapes_is_refused_before_a_run_starts(make, tiny_model, tiny_moe, tmp_path):
    calibrated_copy(tiny_moe, tmp_path / "other")
    shutil.copy(tmp_path / "other" / CALIBRATION_FILE, shutil.copytree(tiny_model, tmp_path / "model"))
    with pytest.raises(UsageError, match=r"belongs to another model: layers\.0\..* has shape"):
        make(model=str(tmp_path / "model"))
    assert not (tmp_path / "run").exists()
