"""What --merge writes by default, and which merges it refuses."""

import re

import pytest
import torch
from safetensors.torch import load_file

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.export import ExportConfig, export_model
from fp4rl.models import LoRA, load_model, save_model
from fp4rl.models.files.checkpoint import split_parameters
from fp4rl.models.files.layouts import write_layout
from tests.support.adapters import with_random_b
from tests.support.commands import results, status
from tests.support.models import CPU

RECIPE = "nvfp4-hopper-w4a8"
FEW = ("--data", "arithmetic:0-9", "--prompts", 2, "--max-new-tokens", 2, "--device", "cpu")


def on_the_grid(model, folder, recipe):
    write_layout(folder, load_model(model, recipe, CPU, trainable=False), "modelopt", {})
    Tokenizer.load(model).save(folder)
    return folder


@pytest.fixture(scope="module")
def bases(tiny_model, tmp_path_factory):
    return {
        "original": tiny_model,
        "on the grid": on_the_grid(tiny_model, tmp_path_factory.mktemp("base"), RECIPE),
    }


def trained(base, folder, deviation=0.002, recipe=RECIPE):
    """Some projections have no adapter."""
    model = with_random_b(load_model(base, recipe, CPU, lora=LoRA(4, None, ("self_attn",))), deviation)
    save_model(model, Tokenizer.load(base), folder)
    return model


def decoded_plus_update(layer, backend):
    held = layer.quantized_weight()
    weight = backend.expand(held).float() * held.scale.unsqueeze(-1)
    if layer.low_rank is not None:
        weight = weight + layer.low_rank.delta()
    return weight.bfloat16()


@pytest.mark.parametrize("base", ["original", "on the grid"])
def test_a_merge_is_the_trained_model_in_bf16(bases, tmp_path, base):
    model = trained(bases[base], tmp_path / "adapter")
    config = ExportConfig(
        model=str(tmp_path / "adapter"), out=str(tmp_path / "out"), merge=True, max_new_tokens=2, device="cpu"
    )
    record = export_model(config)
    assert (record["format"], record["adapter"]) == ("bf16", "merged")
    assert record["update_kept"] == pytest.approx(1, abs=0.05)
    written = load_file(tmp_path / "out/model.safetensors")
    wanted = [
        (f"{name}.weight", decoded_plus_update(layer, model.backend))
        for name, layer in model.projections().items()
    ]
    for name, weight in split_parameters(model.config, wanted):
        assert torch.equal(written[name], weight), name


def refusal(tmp_path, capsys, *flags):
    """The share kept, the noise, and the whole message."""
    assert status("export", tmp_path / "adapter", "--out", tmp_path / "out", "--merge", *FEW, *flags) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]
    message = capsys.readouterr().err
    kept, noise = re.search(r"keep (-?\d+)% .* noise of ([\d.]+) times", message).groups()
    return int(kept) / 100, float(noise), message


def test_a_merge_with_more_noise_than_update_is_refused_unless_allowed(bases, tmp_path, capsys):
    trained(bases["original"], tmp_path / "adapter")
    kept, noise, message = refusal(tmp_path, capsys, "--format", "compressed-tensors")
    assert kept > 0.5 and noise > 1
    assert "Leave out --format to merge in BF16" in message and "--allow-lossy-merge" in message
    flags = ("--merge", "--format", "compressed-tensors", "--allow-lossy-merge", "--out", tmp_path / "out")
    record = results(tmp_path, "export", tmp_path / "adapter", *FEW, *flags)
    assert record["format"] == "compressed-tensors"
    assert record["update_noise"] == pytest.approx(noise, abs=0.005)


def test_a_merge_that_rounds_straight_back_is_refused(tiny_model, tmp_path_factory, tmp_path, capsys):
    base = on_the_grid(tiny_model, tmp_path_factory.mktemp("base"), "nvfp4-w4a16")
    trained(base, tmp_path / "adapter", deviation=1e-5, recipe="nvfp4-w4a16")
    kept, noise, _ = refusal(tmp_path, capsys, "--format", "modelopt")
    assert abs(kept) < 0.05 and noise < 0.05


def test_an_update_finer_than_bf16_is_refused(bases, tmp_path, capsys):
    trained(bases["original"], tmp_path / "adapter", deviation=1e-7, recipe="bf16")
    *_, message = refusal(tmp_path, capsys)
    assert "merging in BF16" in message and "Leave out --merge" in message


@pytest.mark.slow
def test_a_large_update_merges_in_four_bits(bases, tmp_path):
    trained(bases["original"], tmp_path / "adapter", deviation=0.03)
    flags = ("--merge", "--format", "modelopt", "--out", tmp_path / "out")
    record = results(tmp_path, "export", tmp_path / "adapter", *FEW, *flags)
    assert record["served"][0]["computes"] == "W4A16" and 0 < record["update_noise"] < 1


def test_allowing_a_lossy_merge_needs_a_merge():
    with pytest.raises(UsageError, match="come with --merge"):
        ExportConfig(allow_lossy_merge=True)
