import itertools

import pytest
import torch

from fp4rl.backends import Dispatch, Quantized
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.recipes import BF16, Operand
from tests.support.compare import BF16_ROUNDING, assert_same, on_cpu, relative_error

REFERENCE = ReferenceBackend()
PAIRS = {
    "bf16": (BF16, BF16),
    "bf16 cores": (Operand("nvfp4", "row"), Operand("nvfp4")),
    "fp8 cores": (Operand("nvfp4", "row", scales="fp8_exact"), Operand("nvfp4", scales="fp8_exact")),
    "mixed types": (Operand("fp8"), Operand("nvfp4", "row")),
}
# FP8 tensor cores keep about 14 bits of a running sum.
FP8_ACCUMULATION = 2e-3


def quantized(backend, device, operand, *shape):
    """In the interpreter this takes far longer than a product, so a test uses each result for several cases."""
    return backend.quantize(torch.randn(shape).to(device), operand)


def first_rows(x, count):
    return Quantized(x.values[:count], None if x.scale is None else x.scale[:count])


@pytest.mark.parametrize("pair", PAIRS)
def test_matmul(kernels, device, pair):
    x_operand, weight_operand = PAIRS[pair]
    weight = quantized(kernels, device, weight_operand, 152, 176)
    tolerance = FP8_ACCUMULATION if pair == "fp8 cores" else 1e-6
    for rows in (0, 3, 300):
        x = quantized(kernels, device, x_operand, rows, 176)
        arguments = (x, weight, torch.float32, torch.randn(152).to(device), None)
        error = relative_error(kernels.matmul(*arguments), REFERENCE.matmul(*on_cpu(arguments)))
        assert error < tolerance, rows


@pytest.mark.gpu
@pytest.mark.parametrize("pair", ["bf16", "bf16 cores", "fp8 cores"])
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
def test_a_rows_bits_do_not_depend_on_the_batch(kernels, device, pair):
    x_operand, weight_operand = PAIRS[pair]
    x = quantized(kernels, device, x_operand, 2048, 9728)
    weight = quantized(kernels, device, weight_operand, 2560, 9728)
    whole = kernels.matmul(x, weight, torch.bfloat16, None, None)
    for rows in (1, 24, 128, 256, 300, 384):
        assert_same(kernels.matmul(first_rows(x, rows), weight, torch.bfloat16, None, None), whole[:rows])


@pytest.mark.parametrize("pair", ["bf16", "fp8 cores"])
@pytest.mark.parametrize("counts", [[0, 1, 17, 0, 2], [130, 0, 77]])
def test_grouped_matmul(kernels, device, pair, counts):
    x_operand, weight_operand = PAIRS[pair]
    weight = quantized(kernels, device, weight_operand, len(counts), 152, 176)
    for gathered in (False, True):
        x = quantized(kernels, device, x_operand, 9 if gathered else sum(counts), 176)
        sources = torch.randint(9, (sum(counts),)).int().to(device) if gathered else None
        dispatch = Dispatch(torch.tensor(counts).int().to(device), sources)
        arguments = (x, weight, torch.bfloat16, None, dispatch)
        error = relative_error(kernels.matmul(*arguments), REFERENCE.matmul(*on_cpu(arguments)))
        assert error < BF16_ROUNDING, gathered


@pytest.mark.parametrize("counts", [None, [130, 0, 170], [1, 0, 5]])
def test_input_gradient_reads_a_transposed_view(kernels, device, counts):
    gradient = Quantized(torch.randn(sum(counts or [300]), 192).bfloat16().to(device))
    weight = Quantized(torch.randn(*([3] if counts else []), 192, 144).bfloat16().to(device).mT)
    arguments = (gradient, weight, torch.bfloat16, counts and torch.tensor(counts).int().to(device))
    assert (
        relative_error(kernels.input_gradient(*arguments), REFERENCE.input_gradient(*on_cpu(arguments)))
        < BF16_ROUNDING
    )


@pytest.mark.parametrize("operand", [BF16, Operand("fp8"), Operand("nvfp4", "row")], ids=Operand.describe)
def test_weight_gradient(kernels, device, operand):
    gradient, x = (kernels.quantize(torch.randn(192, n).bfloat16().to(device).T, operand) for n in (272, 144))
    tolerance = FP8_ACCUMULATION if operand.format == "fp8" else 1e-5
    for counts, accumulate in itertools.product([None, [32, 0, 160]], [False, True]):
        start = torch.randn(*([3] if counts else []), 272, 144) if accumulate else None
        arguments = (gradient, x, counts and torch.tensor(counts).int().to(device))
        ours = kernels.weight_gradient(*arguments, start.clone().to(device) if accumulate else None)
        error = relative_error(ours, REFERENCE.weight_gradient(*on_cpu(arguments), start))
        assert error < tolerance, (counts, accumulate)


@pytest.mark.parametrize("renormalize", [True, False])
def test_routing_breaks_ties_towards_the_lower_expert(kernels, device, renormalize):
    logits = torch.randn(20, 12).round()
    for forced in (None, torch.rand(20, 12).argsort()[:, :3].int()):
        choices, gates = kernels.route(
            logits.to(device), 3, renormalize, None if forced is None else forced.to(device)
        )
        expected_choices, expected_gates = REFERENCE.route(logits, 3, renormalize, forced)
        assert_same(choices, expected_choices)
        assert relative_error(gates, expected_gates) < 1e-6


@pytest.mark.parametrize("tokens", [1, 200, 1500])
def test_dispatch(kernels, device, tokens):
    choices = torch.rand(tokens, 5).argsort()[:, :3].int().contiguous()
    for ours, expected in zip(
        kernels.dispatch(choices.to(device), 6), REFERENCE.dispatch(choices, 6), strict=True
    ):
        assert_same(ours, expected)


def test_combine(kernels, device):
    rows, gradient = torch.randn(12, 1100).bfloat16(), torch.randn(4, 1100).bfloat16()
    arguments = (rows.to(device), torch.randperm(12).view(4, 3).int().to(device), torch.rand(4, 3).to(device))
    assert_same(kernels.combine(*arguments), REFERENCE.combine(*on_cpu(arguments)))
    expected = REFERENCE.combine_backward(gradient, *on_cpu(arguments))
    for ours, theirs in zip(kernels.combine_backward(gradient.to(device), *arguments), expected, strict=True):
        assert relative_error(ours, theirs) < 1e-5
