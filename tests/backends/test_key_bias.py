"""What a large bias on the keys, as Qwen2 has, does to the FP8 cache. `pytest -s` prints the figures."""

import pytest
import torch

from fp4rl import Policy
from fp4rl.backends import Heads, PackedLayout, RotaryInputs
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.models import load_model
from fp4rl.models.files.key_bias import LARGE_KEY_BIAS
from fp4rl.models.settings import TrainedModelSettings
from fp4rl.recipes import get_recipe
from tests.support.compare import relative_error
from tests.support.models import CPU, save_with_tokenizer, transformers_model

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


@pytest.mark.parametrize(("projection", "cache"), [("k_proj", "bf16"), ("q_proj", "fp8")])
def test_such_a_model_gets_a_bf16_cache_unless_one_is_typed(tmp_path, make, projection, cache):
    theirs = transformers_model("qwen2")
    getattr(theirs.model.layers[1].self_attn, projection).bias.detach()[-1] = -120
    folder = save_with_tokenizer(theirs, tmp_path / "qwen2")
    for typed in (None, "fp8"):
        settings = {"model": str(folder), "device": "cpu", "kv_cache": typed}
        sampling = TrainedModelSettings(recipe="fp8", **settings)
        models = [
            Policy(**settings).model,
            make(**settings, prepare="none", recipe="bf16", sampler_recipe="fp8").policy.sampler_model,
            sampling.load_frozen(sampling.origin()),
            load_model(folder, get_recipe("fp8") if typed else "fp8", CPU),
        ]
        assert {model.recipe.kv_cache for model in models} == {typed or cache}
