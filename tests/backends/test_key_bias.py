"""What a large bias on the keys, as Qwen2 has, does to the FP8 cache. `pytest -s` prints the figures."""

import warnings

import pytest
import torch

from fp4rl.backends import Heads, PackedLayout, RotaryInputs
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.models import load_model
from fp4rl.models.network.key_bias import LARGE_KEY_BIAS
from fp4rl.policy.banner import describe_recipe
from tests.support.compare import relative_error
from tests.support.models import CPU, transformers_model

HEADS, TOKENS = Heads(query=4, kv=2, dim=128, softmax_scale=128**-0.5), 512


def attention_error(bias):
    """An FP8 cache's against a BF16 one's, for heads of unit variance with `bias` on four channels of each key."""
    generator, backend, layout = (
        torch.Generator().manual_seed(0),
        ReferenceBackend(),
        PackedLayout([(0, [TOKENS])], CPU),
    )
    qkv = torch.randn(TOKENS, HEADS.total, HEADS.dim, generator=generator)
    # These two pairs hardly turn, so the bias shifts all scores alike, and only its rounding can matter.
    HEADS.split(qkv)[1][..., [62, 63, 126, 127]] += bias
    angles = torch.arange(TOKENS)[:, None] / 1e6 ** (torch.arange(64) / 64)
    outputs = []
    for is_fp8 in (True, False):
        rotation = RotaryInputs(layout.positions, angles.cos(), angles.sin(), None, None, 1e-6, is_fp8)
        rotated = backend.rotate(qkv.flatten(1).bfloat16(), HEADS, rotation, None)
        outputs.append(backend.attend(rotated, HEADS, layout)[0])
    return relative_error(*outputs)


def test_the_fp8_caches_error_grows_with_the_keys_bias():
    errors = {bias: attention_error(bias) for bias in (0, LARGE_KEY_BIAS / 4, LARGE_KEY_BIAS, 100, 400)}
    print({bias: f"{error:.1%}" for bias, error in errors.items()})
    assert errors[LARGE_KEY_BIAS / 4] < 1.5 * errors[0] < errors[LARGE_KEY_BIAS]
    assert errors[0] < 0.05 and errors[100] > 0.15


@pytest.mark.parametrize(
    ("projection", "recipe", "warns"),
    [("k_proj", "fp8", True), ("k_proj", "nvfp4", False), ("q_proj", "fp8", False)],
)
def test_loading_such_a_model_for_an_fp8_cache_warns(tmp_path, projection, recipe, warns):
    theirs = transformers_model("qwen2")
    getattr(theirs.model.layers[1].self_attn, projection).bias.detach()[-1] = -120
    theirs.save_pretrained(tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = load_model(tmp_path, recipe, CPU)
    said = [str(warning.message) for warning in caught]
    assert [("layer 1 have a bias of 120" in text and "--kv-cache bf16" in text) for text in said] == [
        True
    ] * warns
    if projection == "k_proj":
        with pytest.warns(UserWarning, match="bias of 120"):
            describe_recipe(model.twin("fp8"), "Sampler")
