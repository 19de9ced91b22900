import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.formats import quantize_nvfp4
from fp4rl.formats.scale_rules import FP8_EXACT_SCALES

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = [m * 2.0**-9 for m in range(1, 8)] + [m * 2.0**e for e in range(-9, 6) for m in range(8, 16)][:-1]


def block_costs(weight, decoded, moments):
    return ((weight.double() - decoded.double()).square() * moments).unflatten(1, (-1, 16)).sum(-1)


@pytest.mark.parametrize(
    ("scales", "allowed", "below", "above"), [("fp8_exact", FP8_EXACT_SCALES, 1, 2), ("nearest", E4M3, 2, 5)]
)
def test_each_block_takes_the_cheapest_scale_that_a_search_in_fp64_finds(scales, allowed, below, above):
    weight, moments = torch.randn(6, 64) * torch.logspace(0, -4, 6)[:, None], torch.randn(64).mul(3).exp()
    ours = quantize_nvfp4(weight, scales=scales, moments=moments)
    assert set(ours.scales.float().flatten().tolist()) <= set(allowed)
    outer, costs = float(ours.amax) / ours.peak, block_costs(weight, ours.dequantize(), moments)
    for row, block in torch.cartesian_prod(torch.arange(6), torch.arange(4)).tolist():
        sizes, weights = weight[row].view(4, 16)[block].double().abs(), moments.view(4, 16)[block]
        first = next(i for i, scale in enumerate(allowed) if 6 * scale * outer >= sizes.max() * (1 - 1e-6))
        least = min(
            float(((sizes[:, None] - E2M1 * scale * outer).square().amin(1) * weights).sum())
            for scale in allowed[max(first - below, 0) : first + above + 1]
        )
        # The quantizer and its decoding work in FP32.
        assert costs[row, block] == pytest.approx(least, rel=1e-3)


@pytest.mark.parametrize("scales", ["fp8_exact", "nearest", "four_over_six"])
def test_moments_lower_the_error_of_a_product_with_uneven_inputs(scales):
    weight, x = torch.randn(64, 256), torch.randn(512, 256) * torch.randn(256).mul(1.5).exp()
    plain, calibrated = (
        (x @ (quantize_nvfp4(weight, scales=scales, moments=moments).dequantize() - weight).T).square().mean()
        for moments in (None, x.square().mean(0))
    )
    assert calibrated < 0.6 * plain


@pytest.mark.parametrize("moments", [torch.ones(16), -torch.ones(32), torch.full([32], torch.nan)])
def test_bad_moments_are_refused(moments):
    with pytest.raises(UsageError, match="moments"):
        quantize_nvfp4(torch.randn(2, 32), moments=moments)
