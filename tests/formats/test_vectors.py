"""Bytes that Transformer Engine, ModelOpt and torchao produced."""

import pytest
import torch
from safetensors.torch import load_file

from fp4rl import Linear
from fp4rl.formats import hadamard_transform, quantize_mxfp8, quantize_nvfp4, swizzle_scales
from tests.support.compare import assert_same

EXTREME = ["extreme_huge", "extreme_tiny"]
ORDINARY = [
    "all_zero",
    "gaussian",
    "huge",
    "outliers",
    "ties_e4m3",
    "ties_pow2",
    "ties_scale",
    "tiny",
    "weight_like",
    "wide_range",
    "zeros",
]
MODES = {
    "tensor": {},
    "token": {"outer": "row"},
    "tile16": {"block": "16x16"},
    "tensor_46mae256": {"scales": "four_over_six"},
    "token_46mae256": {"outer": "row", "scales": "four_over_six"},
    "tile16_46mae256": {"block": "16x16", "scales": "four_over_six"},
    "tensor_46mse256": {"scales": "four_over_six_mse"},
    "token_46mse256": {"outer": "row", "scales": "four_over_six_mse"},
    "tensor_46mae448": {"scales": "four_over_six_448"},
}


def vectors(shared, name):
    return load_file(shared / "vectors" / f"{name}.safetensors")


def assert_same_bytes(quantized, stored, key):
    assert_same(quantized.codes.view(torch.uint8), stored[f"{key}.codes"])
    assert_same(quantized.scales.view(torch.uint8), stored[f"{key}.scales"])


@pytest.mark.parametrize("case", [*ORDINARY, *EXTREME, "ragged"])
def test_nvfp4_and_mxfp8(shared, device, case):
    stored = vectors(shared, case)
    x = stored["x"].to(device)
    for mode, options in MODES.items():
        if case != "ragged" or "tile" not in mode:
            quantized = quantize_nvfp4(x, **options)
            assert_same_bytes(quantized, stored, f"te.{mode}")
            assert_same(quantized.amax, stored[f"te.{mode}.amax"])
    assert_same_bytes(quantize_mxfp8(x), stored, "modelopt.mxfp8_rceil")


@pytest.mark.parametrize("case", ORDINARY)
def test_both_hadamard_stages(shared, device, case):
    stored = vectors(shared, case)
    assert_same(hadamard_transform(stored["x"].to(device).T), stored["te.rht_t.transformed"])
    assert_same_bytes(quantize_nvfp4(stored["te.rht_t.transformed"].to(device)), stored, "te.rht_t")


@pytest.mark.parametrize("outer", ["tensor", "token"])
@pytest.mark.parametrize("block", ["1x16", "16x16"])
def test_the_product(shared, device, outer, block):
    stored = vectors(shared, "gemm")
    recipe = {
        "base": "nvfp4",
        "activation": {"outer": outer.replace("token", "row")},
        "weight": {"block": block},
    }
    layer = Linear(256, 48, bias=False, recipe=recipe, device=device)
    layer.weight.data.copy_(stored["w"])
    expected = stored[f"te.{outer}_w{block}.y"]
    # The order of the FP32 sum differs.
    assert (layer(stored["x"].float().to(device)).cpu() - expected).abs().max() < 1e-5 * expected.abs().max()


def test_the_scale_swizzle(shared):
    stored = vectors(shared, "swizzle")
    shapes = [key.removesuffix(".linear") for key in stored if key.endswith(".linear")]
    assert shapes
    for shape in shapes:
        assert_same(swizzle_scales(stored[f"{shape}.linear"]), stored[f"{shape}.swizzled"])
