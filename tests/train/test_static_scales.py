"""With --static-scales, what is served is what was trained."""

import json

import pytest
import torch

from fp4rl.diagnostics.layer_statistics import layer_statistics
from fp4rl.errors import UsageError
from fp4rl.experiments.study.plan import FinalEvaluation
from fp4rl.experiments.study.scoring import final_scores
from fp4rl.export import ExportConfig, export_model
from fp4rl.learner import Learner
from fp4rl.models import load_model
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.nvfp4 import DIALECTS
from fp4rl.models.files.static_scales import SCALES_FILE, scaled_layers, set_static_amax, static_amax
from fp4rl.models.settings import TrainedModelSettings
from fp4rl.nn.static_scales import covering_amax
from fp4rl.train import TrainConfig
from tests.support.calibration import calibrated_copy
from tests.support.commands import status
from tests.support.models import CPU
from tests.support.responses import sample, sampler_logprobs, transcripts
from tests.support.runs import stored

pytestmark = pytest.mark.filterwarnings("ignore:Only .* positions", "ignore:training with static scales")
PROMPTS = [tuple(range(5, 20)), (7,)]


def maxima(model):
    return {name: float(amax) for name, amax in static_amax(model).items()}


def weight_scales(model):
    """Each outer scale times its block scales, since an export may move a power of two between them."""
    held = (layer.quantized_weight() for layer in scaled_layers(model).values())
    return [
        (
            weight.scale.double()
            * (1 if weight.block_scales is None else weight.block_scales.float()[..., 0])
        ).tolist()
        for weight in held
    ]


def rescale(model, factor):
    set_static_amax(model, {name: amax * factor for name, amax in static_amax(model).items()})


def export(source, out, form, device=CPU, recipe="auto"):
    sizes = {"prompts": 4, "max_new_tokens": 8, "data": "arithmetic:0-9", "device": str(device)}
    return export_model(
        ExportConfig(model=str(source), out=str(out), format=form, recipe=recipe, **sizes), lambda _: None
    )


def check_served_as_trained(trainer, tmp_path, device):
    assert [row["gap_max_abs"] for row in trainer.train()] == [0, 0]
    assert trainer.policy.optimizer.updates
    trained = transcripts(sample(trainer.policy.model, PROMPTS, 2, 6))
    folders = [trainer.folder.path]
    for form in DIALECTS:
        assert export(folders[0], tmp_path / form, form, device)["gap_max_abs"] == 0
        folders.append(tmp_path / form)
        # An engine reads the checkpoint's own tensors, and none of our files.
        for ours in folders[-1].rglob(SCALES_FILE):
            ours.unlink()
    for folder in folders:
        # As eval, generate and serve load it.
        settings = TrainedModelSettings(model=str(folder), device=str(device))
        served = settings.load_frozen(settings.origin())
        assert maxima(served) == maxima(trainer.policy.model)
        # A scale's last bit seldom shows in so few tokens.
        assert weight_scales(served) == weight_scales(trainer.policy.model)
        assert transcripts(sample(served, PROMPTS, 2, 6)) == trained


KINDS = {
    "dense": {"recipe": {"base": "nvfp4", "name": "last-kept", "bf16_last": 1}, "recompute": "mlp"},
    "moe": {"updates_per_rollout": 2, "weights": "packed", "recompute": "layers"},
    "moe-lora": {"lora_rank": 2},
    "mixed": {"recipe": "nvfp4-mixed"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_run_and_both_exports_sample_as_the_trainer_did(
    make, tiny_model, tiny_moe, tmp_path, kind, device
):
    model = tiny_moe if "moe" in kind else tiny_model
    trainer = make(model=str(model), static_scales=True, device=str(device), **KINDS[kind])
    assert "static activation scales" in "".join(trainer.describe())
    check_served_as_trained(trainer, tmp_path, device)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["nearest", "four_over_six", "fp8_exact"])
def test_so_does_a_calibrated_model_under_any_rule_for_weights(make, tiny_model, tmp_path, rule):
    calibrated_copy(tiny_model, tmp_path / "start")
    recipe = {"base": "nvfp4", "name": f"weights-{rule}", "weight": {"format": "nvfp4", "scales": rule}}
    check_served_as_trained(
        make(model=str(tmp_path / "start"), recipe=recipe, static_scales=True), tmp_path, CPU
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", DIALECTS)
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-mixed"])
def test_so_does_an_adapter_over_a_checkpoints_own_codes(make, tiny_model, tmp_path, form, recipe):
    export(tiny_model, tmp_path / "base", form, recipe=recipe)
    check_served_as_trained(
        make(model=str(tmp_path / "base"), lora_rank=2, static_scales=True), tmp_path, CPU
    )


def test_scales_move_between_steps_and_in_place(make, device):
    """On a GPU, the later rollouts replay the first one's graphs."""
    trainer = make(static_scales=True, steps=3, updates_per_rollout=2, device=str(device))
    model, steps, used = trainer.policy.model, trainer.run(), []
    addresses = [amax.data_ptr() for amax in static_amax(model).values()]
    model.layers[0].register_forward_pre_hook(
        lambda *_: used.append(maxima(model)) if device == CPU else None
    )
    for factor, lowest, highest in ((1 / 16, 8, 64), (1024, 0, 1 / 64)):
        rescale(model, factor)
        before = maxima(model)
        used.clear()
        row = next(steps)
        assert row["gap_max_abs"] == 0 and lowest < row["static_input_peak"] < highest
        assert all(during == before for during in used) and (used or device != CPU)
        rose = [now > before[name] for name, now in maxima(model).items() if now != before[name]]
        assert row["static_scales_changed"] == len(rose) and set(rose) == {factor < 1}
    assert 1 / 16 < next(steps)["static_input_peak"] < 2
    assert [amax.data_ptr() for amax in static_amax(model).values()] == addresses


def test_an_input_that_is_not_finite_moves_no_scale(make):
    policy = make(static_scales=True).policy
    before, layer = maxima(policy.model), policy.model.layers[0].mlp.down_proj
    for value, wanted in ((torch.inf, before), (torch.nan, before), (1000.0, None)):
        with policy.scales.observing():
            layer(torch.full((1, layer.in_features), value), dtype=torch.bfloat16)
        policy.sync()
        grown = {"layers.0.mlp.down_proj": float(covering_amax(torch.tensor([1000.0])))}
        assert maxima(policy.model) == (wanted or before | grown)


@pytest.mark.parametrize("lora_rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_resumed_run_equals_an_unbroken_one(make, lora_rank):
    def trainer(out, **settings):
        return make(out, static_scales=True, kl_weight=0.1, lora_rank=lora_rank, **settings)

    unbroken, broken = trainer("unbroken"), trainer("broken", steps=1)
    for each in (unbroken, broken):
        # Scales that a fresh calibration would not find again.
        rescale(each.policy.model, 4)
        each.train()
    (resumed := trainer("broken", resume=True)).train()
    assert maxima(resumed.policy.model) == maxima(unbroken.policy.model)
    assert list(resumed.folder.rows("rollouts.jsonl")) == list(unbroken.folder.rows("rollouts.jsonl"))
    for name, parameter in unbroken.policy.masters.parameters.items():
        assert torch.equal(parameter, resumed.policy.masters.parameters[name])
    assert lora_rank or stored(resumed.folder) == stored(unbroken.folder)
    assert next(unbroken.folder.rows("metrics.jsonl"))["kl_to_start"] == 0
    with pytest.raises(UsageError, match="static_scales was True and is now False"):
        make("broken", kl_weight=0.1, lora_rank=lora_rank, resume=True, static_scales=False)


@pytest.fixture
def trained(make):
    (trainer := make(static_scales=True, steps=1)).train()
    return trainer.result


def test_scales_that_do_not_apply_are_never_dropped_in_silence(make, trained):
    with pytest.warns(UserWarning, match="do not suit recipe 'nvfp4-hopper'"):
        assert not static_amax(load_model(trained, "nvfp4-hopper", CPU, trainable=False))
    by_token = make("next", model=str(trained), steps=1, kl_weight=0.1, static_scales=False)
    assert "which these settings drop" in by_token.messages[0]
    assert by_token.train()[0]["kl_to_start"] == 0 and not (by_token.result / SCALES_FILE).exists()
    static = load_model(trained, stored_recipe(trained), CPU, trainable=False)
    responses = sample(static, PROMPTS, 1, 6)
    dynamic = load_model(trained, "nvfp4", CPU, trainable=False, trained_scales=False)
    assert not torch.equal(Learner(dynamic).run(responses).logprobs, sampler_logprobs(responses))


def test_a_damaged_file_of_scales_is_named(trained):
    intact = json.loads((trained / SCALES_FILE).read_text())
    name = next(iter(intact["input_amax"]))
    faults = [({"format_version": 2}, "Upgrade"), ({"input_amax": []}, "no input_amax")]
    faults += [({"input_amax": {"layers.9.x": 1.0}}, "another model")]
    faults += [
        ({"input_amax": {name: value}}, "no usable") for value in (0, -1.0, "1", None, 1e39, torch.nan)
    ]
    for change, words in faults:
        (trained / SCALES_FILE).write_text(json.dumps(intact | change))
        with pytest.raises(UsageError, match=f"{SCALES_FILE}.*{words}"):
            load_model(trained, "nvfp4", CPU, trainable=False)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"recipe": "nvfp4-hopper"}, "'nvfp4-hopper' cannot.*fp8_exact scales"),
        ({"recipe": "nvfp4-4over6"}, "'nvfp4-4over6' cannot.*four_over_six scales"),
        ({"recipe": "nvfp4-w4a8"}, "'nvfp4-w4a8' cannot.*activations are MXFP8"),
        ({"recipe": "fp8"}, "'fp8' cannot.*activations are FP8"),
        ({"recipe": "bf16"}, "'bf16' cannot.*activations are BF16"),
        (
            {"recipe": {"base": "nvfp4", "name": "some-a16", "overrides": {"o_proj": "nvfp4-w4a16"}}},
            "are BF16",
        ),
        (
            {"recipe": {"base": "nvfp4", "name": "by-row", "weight": {"format": "nvfp4", "outer": "row"}}},
            "weights are NVFP4, per row",
        ),
        ({"kv_cache": "fp8"}, "kv_cache is 'fp8'"),
        ({"sampler_recipe": "nvfp4-w4a16"}, "sampler_recipe is"),
        ({"sampler_noise": 0.1}, "sampler_noise is"),
    ],
)
def test_arithmetic_that_engines_cannot_repeat_is_refused(settings, words):
    with pytest.raises(UsageError, match=words):
        TrainConfig(static_scales=True, **settings)


def test_generate_says_that_it_uses_them(trained, capsys):
    assert status("generate", "--model", trained, "--prompt", "1", "--max-new-tokens", 2) == 0
    assert "static activation scales" in capsys.readouterr().err


def test_a_study_and_the_layer_statistics_see_the_scales(make):
    trainer = make(static_scales=True, eval_temperature=0.0, reward="math", data="arithmetic:0-4")
    trainer.train()
    model, responses = trainer.policy.model, sample(trainer.policy.model, PROMPTS, 1, 4)

    def measured():
        saturation = max(row["input_saturation"] for row in layer_statistics(model, (), responses))
        return saturation, final_scores(model, trainer.config, 0, "nvfp4", FinalEvaluation())["accuracy"]

    fitting, before = measured()
    rescale(model, 2.0**-20)
    clipping, after = measured()
    assert fitting < 0.1 < 0.5 < clipping and after["own"] < before["own"] and after["bf16"] == before["bf16"]
