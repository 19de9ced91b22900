import pytest
import torch
from safetensors.torch import load_file

from fp4rl.backends import Norm
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.formats.scale_rules import SCALE_RULES
from fp4rl.recipes import BF16, Operand, get_recipe
from tests.support.compare import BF16_ROUNDING, assert_same, heavy_tailed, on_cpu, relative_error

REFERENCE = ReferenceBackend()
NEAREST, FP8_EXACT = Operand("nvfp4", "row"), Operand("nvfp4", "row", scales="fp8_exact")
OPERANDS = [
    *(Operand("nvfp4", outer, scales=scales) for outer in ("row", "tensor") for scales in SCALE_RULES),
    Operand("nvfp4", block="16x16", scales="fp8_exact"),
    Operand("nvfp4", rounding="stochastic"),
    Operand("fp8", "row"),
    Operand("fp8", "tensor"),
    Operand("mxfp8"),
]


def assert_same_operand(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not None:
            assert_same(ours, theirs)


@pytest.mark.parametrize("operand", OPERANDS, ids=Operand.describe)
def test_quantized_bytes_equal_the_reference(kernels, device, operand):
    x = heavy_tailed(16 if device.type == "cpu" else 2048, 608)
    x[3] = 0
    ours = kernels.quantize(x.to(device), operand, pack=True, seed=5)
    expected = REFERENCE.quantize(x, operand, pack=True, seed=5)
    assert_same_operand(ours, expected)
    assert (ours.codes is None) == (operand.format == "fp8" and kernels.expands_to_e4m3)
    for form in (ours, ours.compact()):
        assert_same(kernels.dequantize(form), REFERENCE.dequantize(expected))


@pytest.mark.parametrize("operand", [NEAREST, Operand("fp8", "row")], ids=Operand.describe)
@pytest.mark.parametrize("is_shared", [True, False], ids=["one-for-all", "one-each"])
def test_rows_take_given_maxima(kernels, device, operand, is_shared):
    # Wider than one program's span. The maxima clip some of it.
    x = torch.randn(5, 2064)
    maxima = torch.linspace(1.5, 9, 1 if is_shared else 5)
    ours = kernels.quantize(x.to(device), operand, pack=True, amax=maxima.to(device).expand(5))
    assert_same_operand(ours, REFERENCE.quantize(x, operand, pack=True, amax=maxima.expand(5)))


@pytest.mark.parametrize(
    "case", ["ties_pow2", "ties_e4m3", "ties_scale", "wide_range", "zeros", "extreme_tiny", "extreme_huge"]
)
def test_quantized_bytes_equal_the_vectors(kernels, device, shared, case):
    vectors = load_file(shared / "vectors" / f"{case}.safetensors")
    operands = {"te.tensor": Operand("nvfp4"), "te.token": NEAREST, "modelopt.mxfp8_rceil": Operand("mxfp8")}
    for key, operand in operands.items():
        ours = kernels.quantize(vectors["x"].to(device), operand, pack=True)
        assert_same(ours.codes.view(torch.uint8), vectors[f"{key}.codes"])
        assert_same(ours.block_scales.view(torch.uint8), vectors[f"{key}.scales"])


@pytest.mark.parametrize(
    "operand",
    [
        *(Operand("nvfp4", scales=scales) for scales in ("fp8_exact", "nearest", "four_over_six")),
        FP8_EXACT,
        Operand("nvfp4", block="16x16", scales="fp8_exact"),
    ],
    ids=Operand.describe,
)
@pytest.mark.parametrize("experts", [(), (2,)], ids=["dense", "experts"])
def test_calibrated_bytes_equal_the_reference(kernels, device, operand, experts):
    rows, width = (16, 208) if device.type == "cpu" else (2048, 2576)
    # Rows over twenty binades reach the smallest scales and the largest.
    x = torch.randn(*experts, rows, width) * torch.logspace(0, -20, rows, 2)[:, None]
    moments = torch.randn(*experts, width).mul(4).exp()
    x[..., 3, :], moments[..., 16:32] = 0, 0
    ours = kernels.quantize(x.to(device), operand, pack=True, moments=moments.to(device))
    assert_same_operand(ours, REFERENCE.quantize(x, operand, pack=True, moments=moments))
    assert not torch.equal(ours.codes.cpu(), REFERENCE.quantize(x, operand, pack=True).codes)


@pytest.mark.parametrize("outer", ["tensor", "row"])
def test_expert_weights_are_rewritten_in_place_and_changes_counted(kernels, device, outer):
    operand = Operand("nvfp4", outer, scales="fp8_exact")
    before = torch.randn(3, 5, 480) * torch.tensor([1.0, 10.0, 0.1])[:, None, None]
    after = before + 0.02 * torch.randn_like(before)
    results = []
    for backend, place in ((kernels, device), (REFERENCE, "cpu")):
        out = backend.quantize(before.to(place), operand, pack=True)
        changed = torch.zeros((), dtype=torch.int64, device=place)
        assert backend.quantize(after.to(place), operand, out=out, changed=changed).values is out.values
        results.append((*out, changed))
    assert_same_operand(*results)
    assert 0 < results[0][-1] < before.numel()


@pytest.mark.parametrize(
    "operand",
    [NEAREST, FP8_EXACT, Operand("nvfp4"), Operand("fp8", "row"), Operand("mxfp8")],
    ids=Operand.describe,
)
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_non_finite_input_stays_non_finite(kernels, device, operand, poison):
    x = torch.randn(16, 608).bfloat16()
    x[1, 590] = poison
    for backend, place in ((kernels, device), (REFERENCE, "cpu")):
        assert not backend.dequantize(backend.quantize(x.to(place), operand, pack=True))[1, 590].isfinite()


@pytest.mark.parametrize(
    "operand", [BF16, NEAREST, FP8_EXACT, Operand("mxfp8"), Operand("nvfp4")], ids=Operand.describe
)
@pytest.mark.parametrize("centered", [False, True])
def test_norm_is_fused_with_quantization(kernels, device, operand, centered):
    x, residual = (torch.randn(5, 608).add(0.5).bfloat16().to(device) for _ in range(2))
    norm = Norm(
        torch.randn(608).to(device), torch.randn(608).to(device) if centered else None, 1e-5, centered
    )
    quantized, stream, normed = kernels.norm(x, residual, norm, operand, True, True)
    _, expected_stream, expected = REFERENCE.norm(*on_cpu((x, residual, norm)), operand, True, True)
    assert_same(stream, expected_stream)
    assert relative_error(normed, expected) < BF16_ROUNDING / 10
    assert_same_operand(quantized, REFERENCE.quantize(normed.cpu(), operand, pack=True))
    assert_same_operand(kernels.norm(x, residual, norm, operand, False, False)[0], quantized)


@pytest.mark.parametrize("centered", [False, True])
def test_norm_backward(kernels, device, centered):
    tensors = tuple(torch.randn(7, 200).bfloat16().to(device) for _ in range(3))
    norm = Norm(torch.randn(200).to(device), None, 1e-5, centered)
    for ours, expected in zip(
        kernels.norm_backward(*tensors, norm), REFERENCE.norm_backward(*on_cpu((*tensors, norm))), strict=True
    ):
        assert relative_error(ours, expected) < BF16_ROUNDING / 10


def test_a_gain_offset_is_added_after_the_gain_is_rounded(kernels, device):
    x, gradient = (torch.randn(7, 200).bfloat16() for _ in range(2))
    # 1 + such a gain is 1 in BF16.
    norm = Norm(torch.full([200], 2.0**-9), None, 1e-5, gain_offset=1.0)
    expected = (torch.nn.functional.rms_norm(x.double(), [200], eps=1e-5) * (1 + 2.0**-9)).bfloat16()
    on_device = norm._replace(gain=norm.gain.to(device))
    assert relative_error(REFERENCE.norm(x, None, norm, BF16, False, True)[2], expected) < BF16_ROUNDING / 10
    assert (
        relative_error(kernels.norm(x.to(device), None, on_device, BF16, False, True)[2], expected)
        < BF16_ROUNDING / 10
    )
    ours = kernels.norm_backward(gradient.to(device), None, x.to(device), on_device)[0]
    assert relative_error(ours, REFERENCE.norm_backward(gradient, None, x, norm)[0]) < BF16_ROUNDING / 10


@pytest.mark.parametrize(
    ("operand", "gating"), [(BF16, "silu"), (FP8_EXACT, "silu"), (FP8_EXACT, "gelu"), (BF16, "sigmoid")]
)
def test_swiglu_is_fused_with_quantization(kernels, device, operand, gating):
    gate_up, gradient = (torch.randn(5, width).mul(3).bfloat16() for width in (2 * 1184, 1184))
    quantized, product = kernels.swiglu(gate_up.to(device), operand, True, True, gating)
    assert (
        relative_error(product, REFERENCE.swiglu(gate_up, operand, True, True, gating)[1])
        < BF16_ROUNDING / 10
    )
    assert_same_operand(quantized, REFERENCE.quantize(product.cpu(), operand, pack=True))
    ours = kernels.swiglu_backward(gradient.to(device), gate_up.to(device), gating)
    assert relative_error(ours, REFERENCE.swiglu_backward(gradient, gate_up, gating)) < BF16_ROUNDING / 10


@pytest.mark.parametrize(
    "operand", [BF16, FP8_EXACT, Operand("fp8", "tensor"), Operand("mxfp8")], ids=Operand.describe
)
def test_a_few_wide_rows_of_swiglu_are_those_of_a_large_batch(kernels, device, operand):
    gate_up = torch.randn(2, 2 * 8224).mul(3).bfloat16()
    quantized, product = kernels.swiglu(gate_up.to(device), operand, True, True)
    assert relative_error(product, REFERENCE.swiglu(gate_up, operand, True, True)[1]) < BF16_ROUNDING / 10
    assert_same_operand(quantized, REFERENCE.quantize(product.cpu(), operand, pack=True))
    if device.type == "cuda":
        assert_same(product, kernels.swiglu(gate_up.repeat(64, 1).to(device), operand, True, True)[1][:2])


@pytest.mark.parametrize(
    "operand", [Operand("fp8"), Operand("mxfp8"), Operand("nvfp4", hadamard=True)], ids=Operand.describe
)
def test_columns_are_gathered_scaled_and_quantized(kernels, device, operand):
    x, factor = heavy_tailed(150, 144), torch.rand(150)
    rows = torch.cat([torch.randperm(150), torch.full([10], -1)]).int()
    ours = kernels.quantize_columns(x.to(device), operand, rows.to(device), factor=factor.to(device))
    assert_same_operand(ours, REFERENCE.quantize_columns(x, operand, rows, factor=factor))


@pytest.mark.parametrize("shape", [(160, 144), (3, 48, 144)])
def test_transpose(kernels, device, shape):
    quantized = kernels.quantize(torch.randn(shape).to(device), Operand("fp8"))
    assert_same(kernels.transpose(quantized), quantized.values.float().mT)


@pytest.mark.parametrize(("recipe", "shape"), [("nvfp4-hopper", (2, 140, 272)), ("nvfp4", (5, 48))])
def test_a_packed_weight_expands_to_its_values(kernels, device, recipe, shape):
    weight = kernels.quantize(heavy_tailed(*shape).to(device), get_recipe(recipe).weight, pack=True)
    assert_same(kernels.expand(weight.packed_only()), weight.values)
    if get_recipe(recipe).weight.fits_e4m3:
        assert_same(kernels.transpose(weight.packed_only()), weight.values.float().mT)
