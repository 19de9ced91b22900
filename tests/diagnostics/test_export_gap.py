"""diagnose --model, when the sampler serves an export of that model."""

import numpy as np
import pytest
import torch

from fp4rl.backends import get_backend
from fp4rl.diagnostics.diagnosis import diagnose
from fp4rl.diagnostics.export_gap import Rescored
from fp4rl.diagnostics.served import load_export, weights_alone
from fp4rl.export import ExportConfig, export_model
from fp4rl.models import load_model, locate
from fp4rl.recipes import get_recipe
from tests.support.commands import results, status, write_rows
from tests.support.models import CPU, save_with_tokenizer, transformers_model
from tests.support.responses import sample

pytestmark = pytest.mark.filterwarnings("ignore:Only .* positions")
W4A8 = "nvfp4-hopper-w4a8"


def confident_model(folder, seed):
    """A temperature shows only on likely tokens, which a random head does not give."""
    torch.manual_seed(seed)
    model = transformers_model("qwen3")
    model.lm_head.weight.data *= 4
    return save_with_tokenizer(model, folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return confident_model(tmp_path_factory.mktemp("model"), 0)


@pytest.fixture(scope="module")
def exports(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    few = {"data": "arithmetic:0-9", "prompts": 4, "max_new_tokens": 4, "device": "cpu", "prepare": "none"}
    for recipe in (W4A8, "nvfp4"):
        export_model(ExportConfig(model=str(model), out=str(folder / recipe), recipe=recipe, **few))
    return folder


def engine(export, computes):
    return load_export(locate(export), computes, CPU, get_backend("auto", CPU, False), "auto")


def rows_of(sampler, temperature=1.0):
    return [
        {
            "prompt_ids": response.prompt_ids,
            "token_ids": response.token_ids.tolist(),
            "sampler_logprobs": response.sampler_logprobs.tolist(),
        }
        for response in sample(sampler, [(first, 7) for first in range(40)], 1, 6, temperature, stop_ids=())
    ]


@pytest.fixture
def diagnosed(model, tmp_path):
    def diagnosed(rows, recipe, *flags, learner=model):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        return results(
            tmp_path, "diagnose", file, "--model", learner, "--recipe", recipe, "--device", "cpu", *flags
        )

    return diagnosed


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


@pytest.mark.parametrize("recipe", [W4A8, pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_an_export_served_as_w4a16_is_the_only_finding(exports, diagnosed, recipe):
    result = diagnosed(rows_of(engine(exports / recipe, "W4A16")), recipe)
    assert kinds(result) == ["export"]
    assert "W4A16" in result["findings"][0]["message"] and "Nothing else looks wrong" in result["verdict"]
    assert result["served"][0]["gap_mean_abs"] < 0.3 * result["gap_mean_abs"]


@pytest.mark.slow
def test_static_scales_are_tested_on_the_export_itself(exports, diagnosed, capsys):
    rows = rows_of(engine(exports / "nvfp4", "W4A4"))
    assert "export" not in kinds(diagnosed(rows, "nvfp4"))
    assert "add --export" in capsys.readouterr().out
    result = diagnosed(rows, "nvfp4", "--export", exports / "nvfp4")
    assert kinds(result) == ["export"] and "W4A4 with static scales" in result["findings"][0]["message"]


def test_a_learner_that_rounding_flattens_is_not_taken_for_a_temperature(tmp_path):
    """As in a large W4A8 model: the gap is small, and the learner is a little less sure of likely tokens."""
    generator = np.random.default_rng(0)
    sampler = -generator.exponential(0.2, (40, 50))

    def file(name, flattening, noise):
        learner = sampler * np.exp(generator.normal(flattening, noise, sampler.shape))
        rows = [
            {"learner_logprobs": ours.tolist(), "sampler_logprobs": theirs.tolist()}
            for ours, theirs in zip(learner, sampler, strict=True)
        ]
        return write_rows(tmp_path / name, rows)

    trained = file("trained.jsonl", 0.08, 0.25)
    served = Rescored("W4A16", file("served.jsonl", 0, 0.1))
    assert kinds(diagnose(trained).result) == ["temperature"]
    assert kinds(diagnose(trained, rescored=[served]).result) == ["export"]


def test_a_temperature_is_still_named(exports, diagnosed):
    rows = rows_of(engine(exports / W4A8, "W4A16"), temperature=0.7)
    assert "temperature" in kinds(diagnosed(rows, W4A8))
    assert kinds(diagnosed(rows, W4A8, "--temperature", 0.7)) == ["export"]


@pytest.mark.slow
def test_a_fault_that_the_recipe_hides_comes_second(exports, diagnosed):
    rows = rows_of(engine(exports / "nvfp4", "W4A16"))
    for row in rows:
        row["sampler_logprobs"][0] -= 0.3
    result = diagnosed(rows, "nvfp4")
    assert kinds(result) == ["export", "first_token"] and "Something else" in result["verdict"]


def test_a_sampler_that_rounds_activations_in_its_own_way_is_not_taken_for_w4a16(model, diagnosed):
    other = load_model(model, {"base": "nvfp4", "activation": {"scales": "fp8_exact"}}, CPU)
    result = diagnosed(rows_of(other), "nvfp4")
    assert "export" not in kinds(result) and "does not explain" in result["notes"][-1]


@pytest.mark.slow
def test_an_export_of_other_weights_is_stale(exports, diagnosed, tmp_path):
    rows = rows_of(engine(exports / W4A8, "W4A16"))
    other = confident_model(tmp_path / "other", 1)
    result = diagnosed(rows, W4A8, "--export", exports / W4A8, learner=other)
    assert kinds(result) == ["stale"] and "other weights" in result["findings"][0]["message"]


def test_overridden_layers_lose_their_activations_rounding_too():
    recipe = weights_alone(get_recipe({"base": "nvfp4", "overrides": {"down_proj": W4A8}}))
    ((_, inner),) = recipe.overrides
    assert inner.activation.format == "bf16" and inner.weight == get_recipe(W4A8).weight


def test_an_export_that_cannot_be_compared_is_refused(model, tmp_path, capsys):
    file = write_rows(tmp_path / "rows.jsonl", [])
    assert status("diagnose", file, "--export", model) == 2
    assert "come with --model" in capsys.readouterr().err
    other = save_with_tokenizer(transformers_model("qwen3", vocab_size=288), tmp_path / "other")
    assert status("diagnose", file, "--model", model, "--export", other) == 2
    assert "vocabulary differs" in capsys.readouterr().err
