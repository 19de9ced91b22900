"""The gguf package's reader and decoder judge the files. tests/outside/llama_cpp serves them."""

import json

import numpy as np
import pytest
import torch
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import Qwen2Tokenizer

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.export.gguf_file import check_gguf, read_gguf, write_gguf
from fp4rl.export.gguf_vocabulary import SPLITTINGS, Splitting, read_vocabulary
from fp4rl.learner import Learner
from fp4rl.models import Decoder, LoRA, ModelConfig, load_model, save_model
from fp4rl.models.files.checkpoint import split_parameters
from tests.support.commands import results, status
from tests.support.gguf_models import CHATML, WIDTHS, splitting_tokenizer, wide_decoder
from tests.support.models import ARCHITECTURES, CPU, YARN
from tests.support.responses import random_responses

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("ignore:Only .* positions")
FEW = (
    "--format",
    "gguf",
    "--data",
    "arithmetic:0-9",
    "--prompts",
    2,
    "--max-new-tokens",
    3,
    "--device",
    "cpu",
)


@pytest.fixture(scope="module")
def tokenizer():
    return splitting_tokenizer(SPLITTINGS["qwen2"], 270)


def decoded(folder):
    stored = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(folder / "model.gguf").tensors
    }
    for name in [name for name in stored if name.endswith(".scale")]:
        weight = name.replace(".scale", ".weight")
        stored[weight] = stored[weight] * stored.pop(name).reshape(-1, *[1] * (stored[weight].ndim - 1))
    return stored


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [("qwen3", "nvfp4-hopper"), ("qwen3-moe", {"base": "nvfp4", "bf16_last": 1}), ("qwen2", "nvfp4-4over6")],
)
def test_gguf_decodes_the_samplers_weights(tmp_path, tokenizer, architecture, recipe):
    model = wide_decoder(recipe, architecture)
    write_gguf(tmp_path, model, tokenizer)
    stored, ours = decoded(tmp_path), {n: p.detach().bfloat16().float() for n, p in model.named_parameters()}
    for name, layer in model.quantized_layers():
        scale = 1 if layer.quantized_weight().scale is None else layer.quantized_weight().scale[..., None]
        ours[f"{name}.weight"] = layer.quantized_weight().values.float() * scale
    names, seen = (
        gguf.get_tensor_name_map(
            gguf.MODEL_ARCH.QWEN3MOE if "moe" in architecture else gguf.MODEL_ARCH.QWEN3, 2
        ),
        set(),
    )
    for name, wanted in split_parameters(model.config, ours.items()):
        parts = name.split(".")
        expert = int(parts.pop(5)) if "experts" in parts else ...
        seen.add(key := names.get_name(".".join(parts), (".weight", ".bias")))
        found = stored[key][expert]
        if architecture == "qwen2" and parts[-2] in ("q_proj", "k_proj"):
            heads = found.reshape(-1, 32, *found.shape[1:])
            found = np.concatenate([heads[:, 0::2], heads[:, 1::2]], 1).reshape(found.shape)
        assert np.array_equal(found, wanted), name
    assert seen == stored.keys()


@pytest.mark.parametrize("architecture", ["llama3-tied", "phi3", "granite-moe"])
def test_the_file_reads_back_as_the_w4a16_model(tmp_path, tokenizer, architecture):
    # Powers of two, which go into Granite's scales and come out again without rounding.
    exact = {
        "embedding_multiplier": 4.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 1 / 16,
        "head_dim": 64,
    }
    model = wide_decoder({"base": "nvfp4-w4a16", "overrides": {"1.self_attn": "bf16"}}, architecture, **exact)
    write_gguf(tmp_path, model, tokenizer)
    responses, loaded = (
        random_responses([(5, 6, 7)], [9]),
        read_gguf(tmp_path, model.config, CPU, model.backend),
    )
    assert torch.equal(Learner(loaded).run(responses).logprobs, Learner(model).run(responses).logprobs)


def test_the_command_writes_the_tokenizer_and_measures_w4a16(tiny_model, tmp_path, capsys):
    record = results(tmp_path, "export", tiny_model, "--out", tmp_path / "out", *FEW)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "model.gguf",
        "fp4rl_export.json",
        "README.md",
    }
    assert [way["computes"] for way in record["served"]] == ["W4A16"] and "8 bits" in capsys.readouterr().out
    assert record["gap_mean_abs"] > 0 and not record["calibration_tokens"]
    fields, ours = gguf.GGUFReader(tmp_path / "out/model.gguf").fields, Tokenizer.load(tiny_model).inner
    assert fields["tokenizer.chat_template"].contents() == ours.chat_template
    tokens = fields["tokenizer.ggml.tokens"].contents()
    assert tokens[: len(ours)] == ours.convert_ids_to_tokens(list(range(len(ours))))
    assert len(tokens) == fields["qwen3.vocab_size"].contents()
    tensors = gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    in_nvfp4 = [tensor.name for tensor in tensors if tensor.tensor_type.name == "NVFP4"]
    assert fields["general.tensor_extra.name"].contents() == in_nvfp4
    marks = fields["general.tensor_extra.prec_a4"]
    assert marks.types[-1].name == "BOOL" and marks.contents() == [False] * len(in_nvfp4)


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4-w4a16"])
def test_an_adapter_must_be_merged_and_that_gives_bf16(tiny_model, tmp_path, capsys, recipe):
    model = load_model(tiny_model, recipe, CPU, lora=LoRA(2))
    for adapter in model.adapters().values():
        adapter.b.data.normal_(std=0.02)
        adapter.sync()
    save_model(model, Tokenizer.load(tiny_model), tmp_path / "adapter")
    assert status("export", tmp_path / "adapter", "--out", tmp_path / "out", *FEW) == 2
    assert "--merge" in capsys.readouterr().err
    record = results(tmp_path, "export", tmp_path / "adapter", "--out", tmp_path / "out", "--merge", *FEW)
    assert record["update_kept"] == pytest.approx(1, abs=0.01) and record["served"][0]["computes"] == "BF16"
    name, layer = "blk.0.attn_output.weight", model.layers[0].self_attn.o_proj
    file_type = gguf.GGUFReader(tmp_path / "out/model.gguf").fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType.MOSTLY_BF16
    change = torch.tensor(decoded(tmp_path / "out")[name]) - model.backend.dequantize(
        layer.quantized_weight()
    )
    assert torch.cosine_similarity(change.flatten(), layer.low_rank.delta().flatten(), 0) > 0.99


@pytest.mark.parametrize(
    ("architecture", "recipe", "changes", "words"),
    [
        ("smollm3", "nvfp4", {}, "model_type smollm3"),
        ("llama", "nvfp4", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3", "nvfp4", {"attention_bias": True}, "attention_bias"),
        ("qwen3-moe", "nvfp4", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3-moe", "nvfp4", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3-moe", "nvfp4", {"moe_intermediate_size": 96}, "down_proj with 96 inputs.*multiple of 64"),
        ("phi4-mini", "nvfp4", {}, "partial_rotary_factor"),
        (
            "phi4-mini",
            "nvfp4",
            {"partial_rotary_factor": 1, "head_dim": 24, "num_attention_heads": 8},
            "longrope",
        ),
        ("qwen3", "nvfp4", {"rope_scaling": YARN | {"beta_fast": 8}}, "beta_fast"),
        ("qwen3", "fp8", {}, "qkv_proj in FP8"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_by_name(tokenizer, architecture, recipe, changes, words):
    config = ModelConfig.from_dict(ARCHITECTURES[architecture] | WIDTHS | changes)
    with pytest.raises(UsageError, match=words):
        check_gguf(Decoder(config, recipe, CPU), tokenizer)


def test_a_window_in_any_layer_bounds_the_context(tmp_path, tokenizer):
    layers = {"use_sliding_window": True, "sliding_window": 47, "max_window_layers": 1}
    model = wide_decoder("nvfp4", "qwen3", **layers)
    (warning,) = check_gguf(model, tokenizer)
    assert "context is 47 tokens" in warning
    write_gguf(tmp_path, model, tokenizer)
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields["qwen3.context_length"].contents() == 47


def test_a_refusal_comes_before_any_weight_is_read(tmp_path, tokenizer, capsys):
    tokenizer.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(ARCHITECTURES["qwen3"]))
    (tmp_path / "model.safetensors").write_text("never read")
    assert status("export", tmp_path, "--recipe", "nvfp4", "--out", tmp_path / "out", *FEW) == 2
    assert "96 inputs" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_qwens_rule_is_known_as_transformers_spells_it():
    inner = Qwen2Tokenizer(vocab={"a": 0, "aa": 1}, merges=[("a", "a")])
    assert read_vocabulary(Tokenizer(inner, {}), 4).splitting == "qwen2"


def test_a_vocabulary_has_kinds_padding_and_every_stop(tokenizer):
    vocabulary = read_vocabulary(tokenizer, 272)
    kinds = dict(zip(vocabulary.tokens, vocabulary.kinds, strict=True))
    wanted = {"a": "NORMAL", "<|im_end|>": "CONTROL", "<think>": "USER_DEFINED", "[PAD271]": "UNUSED"}
    assert wanted.items() <= kinds.items() and len(kinds) == 272
    assert [vocabulary.tokens[vocabulary.special_ids[key]] for key in ("eos", "eot")] == [
        "<|stop|>",
        "<|im_end|>",
    ]
    assert (vocabulary.splitting, vocabulary.chat_template, vocabulary.warnings) == ("qwen2", CHATML, [])


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        ("pre_tokenizer", pre_tokenizers.Metaspace(), "not byte-level"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "not byte-level"),
        ("normalizer", normalizers.Lowercase(), "Lowercase"),
        ("normalizer", None, "pre_tokenizer.*qwen2"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(part, value, words):
    odd = splitting_tokenizer(Splitting((r"\w+",)), 270)
    setattr(odd.inner.backend_tokenizer, part, value)
    with pytest.raises(UsageError, match=words):
        read_vocabulary(odd, 272)


def test_texts_that_llama_cpp_reads_otherwise_are_warned_of():
    odd = splitting_tokenizer(SPLITTINGS["qwen2"], 270)
    odd.inner.backend_tokenizer.normalizer = normalizers.NFC()
    odd.inner.add_tokens([AddedToken("<|sep|>", rstrip=True)])
    warnings = read_vocabulary(Tokenizer(odd.inner, {"eos_token_id": [7, 8]}), 272).warnings
    assert all(words in said for words, said in zip(("NFC", "<|sep|>", "ids [3]"), warnings, strict=True))
