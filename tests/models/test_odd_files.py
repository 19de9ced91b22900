"""Model folders that say one thing and hold another, and older programs that read ours."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.models import load_model, save_model
from fp4rl.models.files.checkpoint import stored_recipe
from tests.support.chat import chatml_tokenizer
from tests.support.commands import status
from tests.support.models import CPU, save_with_tokenizer, transformers_model


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_with_tokenizer(transformers_model("llama3-tied"), tmp_path_factory.mktemp("tied"))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_head_of_its_own_is_kept_whatever_the_config_says(tied, tmp_path, recwarn, factor):
    source = shutil.copytree(tied, tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    head = tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    save_model(load_model(source, "bf16", CPU), Tokenizer.load(source), tmp_path / "saved")
    assert any("unlike its embedding" in str(warning.message) for warning in recwarn) == (factor == 2)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(theirs.lm_head.weight, head) and theirs.config.tie_word_embeddings == (factor == 1)


def test_what_we_write_has_the_spellings_of_both_versions_of_transformers(tied, tmp_path):
    save_model(load_model(tied, "bf16", CPU), tokenizer := chatml_tokenizer(), tmp_path)
    config, stated = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("config", "tokenizer_config")
    )
    assert config["rope_theta"] == 500 and config["rope_scaling"]["rope_type"] == "llama3"
    assert (
        AutoConfig.from_pretrained(tmp_path).rope_parameters
        == AutoConfig.from_pretrained(tied).rope_parameters
    )
    assert stated["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in stated
    again = AutoTokenizer.from_pretrained(tmp_path)
    assert again.get_vocab() == tokenizer.inner.get_vocab() and "<think>" in again.all_special_tokens
    ends = json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    assert again.convert_ids_to_tokens(ends) == ["<|end|>", "<|im_end|>"]


def test_a_tokenizer_that_would_lose_its_spaces_is_read_as_stored(tied, monkeypatch):
    wrong = type("Mislabelled", (SimpleNamespace,), {"__call__": lambda *_, **__: {"input_ids": []}})
    monkeypatch.setattr(
        AutoTokenizer, "from_pretrained", lambda *_, **__: wrong(decode=lambda *_, **__: "ab")
    )
    with pytest.warns(UserWarning, match="loses this model's spaces"):
        tokenizer = Tokenizer.load(tied)
    assert tokenizer.decode(tokenizer.encode(["a b"])) == ["a b"]


def test_an_empty_template_is_not_taken_for_none(tied, tmp_path):
    (shutil.copytree(tied, tmp_path / "copy") / "chat_template.jinja").write_text("")
    with pytest.raises(UsageError, match=r"chat_template\.jinja is empty"):
        Tokenizer.load(tmp_path / "copy")


@pytest.fixture(scope="module")
def modelopt(tied, tmp_path_factory):
    out, few = tmp_path_factory.mktemp("modelopt") / "out", ("--prompts", 2, "--max-new-tokens", 1)
    assert (
        status(
            "export",
            tied,
            "--format",
            "modelopt",
            "--data",
            "arithmetic",
            "--device",
            "cpu",
            "--out",
            out,
            *few,
        )
        == 0
    )
    return out


def mixed(*algorithms):
    layers = {f"layer{index}": {"quant_algo": name} for index, name in enumerate(algorithms)}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"config_groups": {"group_0": {"input_activations": None}}}, ("bf16", "bf16")),
        ({"quant_algo": "nvfp4", "kv_cache_quant_algo": "fp8"}, ("nvfp4", "fp8")),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, ("nvfp4", "fp8")),
        (mixed("NVFP4", "nvfp4"), ("nvfp4", "bf16")),
        (mixed("NVFP4", "FP8"), ("nvfp4", "bf16")),
        (mixed("NVFP4", "W4A8_AWQ"), "quantized_layers is 'W4A8_AWQ'"),
        (mixed("FP8"), "be NVFP4 or W4A16_NVFP4 for some layer"),
        ({"kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo is 'NVFP4'"),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, "kv_cache_scheme"),
    ],
)
def test_modelopts_variants(modelopt, tmp_path, changes, outcome):
    folder = shutil.copytree(modelopt, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    if isinstance(outcome, str):
        with pytest.raises(UsageError, match=outcome):
            stored_recipe(folder)
        return
    if outcome[0] == "bf16":
        tensors = load_file(folder / "model.safetensors")
        save_file({k: v for k, v in tensors.items() if "input_scale" not in k}, folder / "model.safetensors")
    recipe = load_model(folder, stored_recipe(folder), CPU, trainable=False, static_scales=True).recipe
    assert (recipe.activation.format, recipe.kv_cache) == outcome
