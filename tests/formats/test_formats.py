import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.formats import (
    FP8_EXACT_SCALES,
    hadamard_transform,
    quantization_statistics,
    quantize_fp8,
    quantize_fp8_heads,
    quantize_mxfp8,
    quantize_nvfp4,
)
from fp4rl.formats.elements import E2M1_MAGNITUDES, E4M3, pack_e2m1, round_e2m1, to_e4m3, unpack_e2m1
from fp4rl.formats.scale_rules import SCALE_RULES
from tests.support.compare import assert_same, heavy_tailed, relative_error

GRID = torch.tensor(E2M1_MAGNITUDES)


def test_ties_go_to_the_even_code_and_the_even_column_is_the_low_nibble():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 7.0])
    assert round_e2m1(ties).tolist() == (-round_e2m1(-ties)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    assert pack_e2m1(torch.tensor([0.5, 1.0, -0.0, -6.0])).tolist() == [0x21, 0xF8]
    every_byte = torch.arange(256, dtype=torch.uint8)
    assert_same(pack_e2m1(unpack_e2m1(every_byte)), every_byte)


def test_a_block_of_every_value_survives():
    x = torch.cat([GRID, -GRID])[None]
    quantized = quantize_nvfp4(x)
    assert quantized.scales.float().tolist() == [[448]]
    assert_same(quantized.dequantize(), x)


def test_the_fp8_exact_scales_are_all_whose_products_are_e4m3_numbers():
    scales = torch.arange(1, 127, dtype=torch.uint8).view(E4M3).float()
    products = scales[:, None] * GRID
    assert scales[(to_e4m3(products).float() == products).all(1)].tolist() == list(FP8_EXACT_SCALES)
    assert len(FP8_EXACT_SCALES) == 40


@pytest.mark.parametrize("seed", range(5))
def test_fp8_exact_picks_the_best_of_three_neighbours(seed):
    torch.manual_seed(seed)
    x = heavy_tailed(8, 256).double()
    quantized = quantize_nvfp4(x, "row", scales="fp8_exact")
    blocks = (x * 288 / x.abs().amax(1, keepdim=True)).view(-1, 16)
    for block, chosen in zip(blocks, quantized.scales.float().flatten().tolist(), strict=True):
        first = next(
            i for i, scale in enumerate(FP8_EXACT_SCALES) if 6 * scale >= block.abs().max() * (1 - 1e-6)
        )
        errors = {
            scale: float((block.abs()[:, None] - GRID * scale).abs().amin(1).square().sum())
            for scale in FP8_EXACT_SCALES[max(first - 1, 0) : first + 2]
        }
        assert errors[chosen] <= min(errors.values()) * (1 + 1e-4) + 1e-9


@pytest.mark.parametrize(
    ("scales", "most"), [("nearest", 0.0092), ("four_over_six", 0.0080), ("fp8_exact", 0.0084)]
)
def test_the_error_on_gaussian_data(scales, most):
    x = torch.randn(256, 2048)
    assert (
        0.007
        < quantization_statistics(
            x, quantize_nvfp4(x, "row", scales=scales).dequantize()
        ).relative_squared_error
        < most
    )


@pytest.mark.parametrize("scales", SCALE_RULES)
def test_a_rows_codes_ignore_its_neighbours_only_with_a_scale_per_row(scales):
    x = torch.randn(2, 64) * torch.tensor([[1.0], [100.0]])
    for outer, independent in (("row", True), ("tensor", False)):
        alone, beside = (quantize_nvfp4(rows, outer, scales=scales) for rows in (x[:1], x))
        assert torch.equal(alone.dequantize()[0], beside.dequantize()[0]) == independent
    assert quantize_nvfp4(x.view(2, 2, 32), "row", scales=scales).dequantize().shape == (2, 2, 32)


QUANTIZERS = {
    **{scales: lambda x, scales=scales: quantize_nvfp4(x, "row", scales=scales) for scales in SCALE_RULES},
    "tiles": lambda x: quantize_nvfp4(x, block="16x16"),
    "stochastic": lambda x: quantize_nvfp4(x, seed=3),
    "mxfp8": quantize_mxfp8,
    "fp8": quantize_fp8,
    "heads": quantize_fp8_heads,
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_zeros_stay_zero_and_nan_stays_nan(name):
    x = torch.randn(16, 64) * 1e-3
    x[0], x[1, :32], x[2, :32], x[2, 32:] = 0, 0, 1e-12, 1e4
    for sample in (x, x * 0):
        quantized = QUANTIZERS[name](sample)
        decoded = quantized.dequantize()
        assert decoded.isfinite().all() and not decoded[sample == 0].any()
        if quantized.codes.dtype == torch.uint8:
            assert (quantized.scales.view(torch.uint8) & 0x7F != 0x7F).all()
    x[5, 3] = torch.nan
    assert QUANTIZERS[name](x).dequantize()[5, 3].isnan()


def test_underflow_is_counted():
    x = torch.tensor([1e-12, 1e4, 0.0]).repeat_interleave(16)[None]
    statistics = quantization_statistics(x, quantize_nvfp4(x).dequantize())
    assert (statistics.underflowed_blocks, statistics.underflowed_elements) == (1, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_gpu_gives_the_cpus_bytes(name):
    x = heavy_tailed(512, 1024)
    assert_same(QUANTIZERS[name](x.cuda()).dequantize(), QUANTIZERS[name](x).dequantize())


def test_stochastic_rounding_is_unbiased():
    row = torch.cat([torch.linspace(-5.9, 5.9, 15), torch.tensor([6.0])])
    draws = torch.cat(
        [quantize_nvfp4(row.expand(5000, 16), seed=seed).dequantize() for seed in range(1, 9)]
    ).double()
    standard_errors = draws.std(0) / len(draws) ** 0.5
    # Among 16 means, one beyond 4.5 standard errors has a chance of 1e-4. Rounding to nearest is off by hundreds.
    assert ((draws.mean(0) - row).abs() <= 4.5 * standard_errors + 1e-6).all()
    assert all(len(column.unique()) <= 2 for column in draws.T)
    assert not torch.equal(draws[:5000], draws[5000:10000])


def test_the_hadamard_transform_keeps_dot_products():
    a, b = torch.randn(2, 5, 64)
    assert relative_error(hadamard_transform(a) @ hadamard_transform(b).T, a @ b.T) < 1e-6
    assert (hadamard_transform(torch.eye(16)).abs() == 0.25).all()


def test_cache_values_are_exact_in_bf16():
    decoded = quantize_fp8_heads(heavy_tailed(50, 64)).dequantize()
    assert_same(decoded.bfloat16(), decoded)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.zeros(2, 24), {}, "multiple of 16"),
        (torch.zeros(2, 16).int(), {}, "floating-point"),
        (torch.zeros(2, 16), {"outer": "rows"}, "Did you mean 'row'"),
        (torch.zeros(2, 16), {"block": "16x16"}, "multiple of 16 rows"),
        (torch.zeros(16, 16), {"block": "16x16", "outer": "row"}, "spans rows"),
    ],
)
def test_bad_input_is_refused(x, options, message):
    with pytest.raises(UsageError, match=message):
        quantize_nvfp4(x, **options)


@pytest.mark.parametrize("largest", [3e36, 1e38, torch.finfo(torch.float32).max])
@pytest.mark.parametrize("scales", ["nearest", "four_over_six", "fp8_exact"])
def test_the_largest_numbers_decode_as_finite(largest, scales):
    x = torch.linspace(-1, 1, 64).view(2, 32) * largest
    decoded = quantize_nvfp4(x, scales=scales).dequantize().double()
    # Half of E2M1's widest step.
    assert ((decoded - x).abs() <= largest / 5).all()
