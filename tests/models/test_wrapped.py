"""Checkpoints that hold a text model beside a vision tower and an MTP head, from loading to the export."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from fp4rl.errors import UsageError
from fp4rl.export import ExportConfig, export_model
from fp4rl.learner import Learner
from fp4rl.models import Decoder, LoRA, ModelConfig, load_model, save_model
from fp4rl.models.architecture.presets import QWEN3_5_4B, QWEN3_5_35B_A3B
from fp4rl.models.files.carried import is_carried
from fp4rl.models.files.identity import contents_of
from fp4rl.models.files.layouts import write_layout
from fp4rl.models.files.naming import pieces
from fp4rl.models.files.tensors import TensorReader
from fp4rl.models.initialization import train_tokenizer
from fp4rl.policy import Policy
from tests.models.test_against_transformers import their_logprobs
from tests.support.adapters import with_random_b
from tests.support.commands import results, status
from tests.support.compare import assert_same
from tests.support.models import CPU, randomized
from tests.support.responses import random_responses
from tests.support.wrapped import PROCESSOR, save_wrapped

RESPONSES = random_responses([tuple(range(30))], [40])


@pytest.fixture(scope="module", params=["qwen3.5", "qwen3.5-moe", "gemma3"])
def published(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("published")
    return folder, save_wrapped(request.param, folder)[0]


def logprobs(model):
    return Learner(model).run(RESPONSES).logprobs[0]


def assert_close_to_theirs(ours, theirs):
    # We round to BF16 between operations and the oracle does not, which also flips a few tied experts.
    assert (logprobs(ours) - their_logprobs(theirs, RESPONSES[0])).abs().median() < 0.015


def assert_carries_the_other_parts(folder, original):
    ours, theirs = TensorReader(folder), TensorReader(original)
    others = [name for name in theirs.files if "language_model" not in name and "lm_head" not in name]
    assert len(others) > 10
    for name in others:
        assert_same(ours.read(name), theirs.read(name))
    assert json.loads((folder / "preprocessor_config.json").read_text()) == PROCESSOR


def test_the_text_model_is_read_and_a_trained_one_is_still_the_whole_architecture(published, tmp_path):
    folder, theirs = published
    policy = Policy(str(folder), device="cpu", recipe="bf16")
    assert_close_to_theirs(policy.model, theirs)
    policy.forward_backward(RESPONSES, [1.0], loss="cross_entropy")
    policy.optim_step(lr=1e-2)
    policy.save(tmp_path / "saved")
    assert_carries_the_other_parts(tmp_path / "saved", folder)
    loaded, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert type(loaded) is type(theirs) and not report["missing_keys"]
    assert_close_to_theirs(policy.model, loaded)
    assert (logprobs(policy.model) - their_logprobs(theirs, RESPONSES[0])).mean() > 1


@pytest.mark.parametrize(("form", "recipe"), [("bf16", "nvfp4-w4a16"), ("modelopt", "nvfp4-w4a16")])
def test_an_export_has_the_other_parts_and_the_bits_that_were_trained(published, tmp_path, form, recipe):
    folder, _ = published
    out = tmp_path / "out"
    sizes = {"prompts": 2, "max_new_tokens": 4, "device": "cpu"}
    record = export_model(ExportConfig(model=str(folder), out=str(out), format=form, recipe=recipe, **sizes))
    assert_carries_the_other_parts(out, folder)
    if form == "bf16":
        assert_close_to_theirs(
            load_model(folder, recipe, CPU), AutoModelForImageTextToText.from_pretrained(out, dtype="float32")
        )
    else:
        assert record["gap_max_abs"] == 0


@pytest.mark.parametrize("recipe", ["nvfp4-w4a16", "nvfp4-mixed"])
@pytest.mark.parametrize("architecture", ["qwen3.5", "gemma3"])
def test_transformers_finds_every_weight_of_a_quantized_export_under_either_class(
    tmp_path, architecture, recipe
):
    pytest.importorskip("compressed_tensors")
    save_wrapped(architecture, tmp_path / "source")
    sizes = {"prompts": 2, "max_new_tokens": 4, "device": "cpu", "data": "arithmetic:0-3", "prepare": "none"}
    export_model(
        ExportConfig(model=str(tmp_path / "source"), out=str(tmp_path / "out"), recipe=recipe, **sizes)
    )
    for auto_class in (AutoModelForCausalLM, AutoModelForImageTextToText):
        assert not auto_class.from_pretrained(tmp_path / "out", output_loading_info=True)[1]["missing_keys"]


def test_shards_of_any_name_are_read_and_fingerprinted_if_the_index_lists_them(tmp_path):
    save_wrapped("qwen3.5", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    shards = {name: "head.safetensors" if name.startswith("mtp") else "model.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, tmp_path / shard)
    assert load_model(tmp_path, "bf16", CPU).carried.parts() == ["mtp", "visual"]
    assert set(shards.values()) < contents_of(tmp_path).keys()


def test_a_towers_adapters_are_skipped_only_while_they_are_zero(tmp_path):
    from peft import LoraConfig, get_peft_model

    theirs, _ = save_wrapped("gemma3", tmp_path / "base")
    adapted = get_peft_model(theirs, LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    adapted.save_pretrained(tmp_path / "zero")
    assert len(load_model(tmp_path / "zero", "bf16", CPU).adapters()) == 2
    randomized(adapted).save_pretrained(tmp_path / "trained")
    with pytest.raises(UsageError, match="vision towers take no adapter"):
        load_model(tmp_path / "trained", "bf16", CPU)


# Gemma's vision tower has projections of the same names, whose adapters stay zero.
@pytest.mark.filterwarnings("ignore:Found missing adapter keys.*vision_tower")
def test_peft_reads_our_adapters_and_we_read_them_with_or_without_the_wrappers_name(published, tmp_path):
    from peft import PeftModel

    folder, _ = published
    ours = with_random_b(load_model(folder, "bf16", CPU, lora=LoRA(2)))
    save_model(ours, train_tokenizer(["What is 1 + 2?"], 272), tmp_path)
    assert_close_to_theirs(
        ours, PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(folder), tmp_path)
    )
    assert_same(logprobs(load_model(tmp_path, "bf16", CPU)), logprobs(ours))
    file = tmp_path / "adapter_model.safetensors"
    save_file(
        {name.replace("language_model.", ""): tensor.clone() for name, tensor in load_file(file).items()},
        file,
    )
    assert_same(logprobs(load_model(tmp_path, "bf16", CPU)), logprobs(ours))


@pytest.mark.parametrize(
    ("kind", "text", "weights"),
    [
        ("qwen3_5", QWEN3_5_4B, 4.2e9),
        ("qwen3_5_moe", QWEN3_5_35B_A3B, 34.7e9),
        # All that gemma-3-4b's file states of its text model.
        (
            "gemma3",
            {
                "hidden_size": 2560,
                "intermediate_size": 10240,
                "num_hidden_layers": 34,
                "sliding_window": 1024,
            },
            3.9e9,
        ),
    ],
    ids=["Qwen3.5-4B", "Qwen3.5-35B-A3B", "gemma-3-4b"],
)
def test_every_tensor_at_the_published_size_is_read_or_carried(kind, text, weights):
    stated = {"model_type": kind, "text_config": text | {"max_position_embeddings": 128}}
    stated["tie_word_embeddings"] = text.get("tie_word_embeddings", kind == "gemma3")
    with torch.device("meta"):
        theirs = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(**json.loads(json.dumps(stated)))
        )
    shapes = {name: tensor.shape for name, tensor in theirs.named_parameters() if not is_carried(name)}
    config = ModelConfig.from_dict(stated)
    ours = {
        piece.name: piece.of(parameter).shape
        for name, parameter in Decoder(config, "bf16", CPU).named_parameters()
        for piece in pieces(config, name, shapes)
    }
    assert ours == shapes
    assert config.matrix_weights == pytest.approx(weights, rel=0.01)


@pytest.mark.slow
def test_every_command_takes_it(published, tmp_path, make):
    folder, _ = published
    small = ("--data", "arithmetic:0-9", "--max-new-tokens", 20, "--device", "cpu")
    assert results(tmp_path, "align", "--model", folder, *small)["aligned"]
    other = results(tmp_path, "align", "--model", folder, *small, "--sampler-recipe", "bf16", expected=1)
    assert other["first_difference"]["layer"] == "layers.0"
    for command in (("mismatch", "--prompts", 2), ("eval",), ("train", "--dry-run")):
        assert results(tmp_path, *command, "--model", folder, *small)
    assert status("generate", "--model", folder, "--prompt", "What is 1 + 2?", *small[2:]) == 0
    warm = tmp_path / "warm"
    assert (
        status(
            "warmstart",
            "--model",
            folder,
            *small[:2],
            *small[4:],
            "--steps",
            2,
            "--batch-size",
            2,
            "--out",
            warm,
        )
        == 0
    )
    assert_carries_the_other_parts(warm, folder)
    runs = {
        "full": {"prepare": "quick", "save_every": 1, "keep_checkpoints": 1, "layer_stats_every": 1},
        "adapters": {"prepare": "quick", "lora_rank": 2, "kl_weight": 0.1},
        "static": {"recipe": "nvfp4-mixed", "static_scales": True, "prepare": "full"},
        "dialogue": {
            "environment": "tests.support.tools:Game",
            "reward": "auto",
            "max_turns": 2,
            "top_p": 0.9,
        },
    }
    for name, settings in runs.items():
        run = make(name, model=str(folder), **settings)
        assert [row["gap_max_abs"] for row in run.train()] == [0, 0]
        assert ("AutoModelForImageTextToText" in (run.result / "README.md").read_text()) == (
            name == "adapters"
        )
        out = tmp_path / f"{name}-export"
        results(tmp_path, "export", run.result, "--out", out, *small, "--prompts", 4)
        assert_carries_the_other_parts(out / "base" if name == "adapters" else out, folder)


def test_quantized_parts_that_are_only_carried_are_decoded(tmp_path):
    save_wrapped("qwen3.5", tmp_path / "source")
    model = load_model(tmp_path / "source", "nvfp4-w4a16", CPU)
    out = tmp_path / "vendor"
    out.mkdir()
    write_layout(out, model, "modelopt", {})
    tensors, ours = load_file(out / "model.safetensors"), "model.language_model.layers.1.mlp.up_proj."
    theirs = "mtp.layers.0.mlp.up_proj."
    tensors |= {
        theirs + name.removeprefix(ours): tensors[name].clone() for name in tensors if name.startswith(ours)
    }
    save_file(tensors, out / "model.safetensors")
    expected = model.backend.dequantize(model.layers[1].mlp.gate_up_proj.quantized_weight()).chunk(2)[1]
    assert_same(load_model(out, "bf16", CPU).carried.tensors[f"{theirs}weight"], expected)
