import copy

import pytest
import torch

from fp4rl.backends import get_backend
from fp4rl.diagnostics.kl import mean_kl
from fp4rl.formats import quantize_nvfp4
from fp4rl.models import load_model
from fp4rl.preparation import rounding
from fp4rl.preparation.compensation import compensate, compensated
from fp4rl.preparation.moments import measure_moments
from fp4rl.preparation.smoothing import smooth
from fp4rl.recipes import Operand
from tests.support.responses import random_texts


@pytest.mark.parametrize(
    "operand",
    [Operand("nvfp4", scales="fp8_exact"), Operand("nvfp4", "row"), Operand("nvfp4", block="16x16")],
    ids=Operand.describe,
)
def test_each_block_is_the_least_squares_answer_to_the_rounding_before_it(device, operand):
    x = torch.randn(2000, 12) @ torch.randn(12, 64) + torch.randn(2000, 64)
    products, weights = (x.T @ x / len(x)).double(), torch.randn(2, 32, 64)
    factor = torch.linalg.cholesky(products.inverse(), upper=True).float().expand(2, -1, -1)
    results = compensated(weights.to(device), factor.to(device), operand)
    for weight, moved, moments in zip(weights, *(result.cpu() for result in results), strict=True):
        form = (operand.outer, operand.block, operand.scales)
        ours, plain = quantize_nvfp4(moved, *form, moments=moments), quantize_nvfp4(weight, *form)
        assert torch.equal(ours.amax, plain.amax)
        error, limit = (weight - ours.dequantize()).double(), ours.amax[:, None]
        for start in (16, 32, 48):
            shift = error[:, :start] @ products[:start, start:] @ products[start:, start:].inverse()
            best, own = (weight[:, start:] + shift)[:, :16].float(), moved[:, start : start + 16]
            is_free = own.abs() < limit
            assert torch.allclose(own[is_free], best[is_free], atol=1e-4)
        assert (x @ error.T.float()).square().mean() < 0.6 * (
            x @ (weight - plain.dequantize()).T
        ).square().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 32, 16), (3, 256, 512)], ids=str)
@pytest.mark.parametrize(
    "operand",
    [Operand("nvfp4", scales="fp8_exact"), Operand("nvfp4", "row"), Operand("nvfp4", block="16x16")],
    ids=Operand.describe,
)
def test_rounding_as_a_cuda_graph_changes_no_bit(operand, shape, monkeypatch):
    weights = torch.randn(shape, device="cuda")
    x = torch.randn(shape[0], 2000, shape[2], device="cuda")
    factors = torch.stack([rounding.inverse_factor(rows.T @ rows, len(rows)) for rows in x])
    replayed = compensated(weights, factors, operand)
    monkeypatch.setattr(rounding, "_as_graph", lambda function, *_: function)
    assert all(map(torch.equal, replayed, compensated(weights, factors, operand)))


def test_smoothing_keeps_what_the_masters_compute_and_compensation_lowers_the_kl(tiny_moe, device):
    backend = get_backend("auto", device, exact=False)
    teacher, student = (load_model(tiny_moe, r, device, backend) for r in ("bf16", "nvfp4-hopper-fast"))
    with torch.no_grad():
        for model in (teacher, student):
            for name, parameter in model.named_parameters():
                if name.endswith("layernorm.weight"):
                    parameter[::16] *= 8
                elif name.endswith(("qkv_proj.weight", "gate_up_proj.weight", "gate.weight")):
                    parameter[..., ::16] /= 8
            model.sync()
    seen, held_out = random_texts(64, 32), random_texts(16, 32, seed=1)
    student.set_input_moments(measure_moments(teacher, seen).by_projection)
    student.sync()
    calibrated, smoothed = mean_kl(teacher, student, held_out), copy.deepcopy(student)
    smooth(smoothed, range(2))
    smoothed.sync()
    assert mean_kl(teacher, smoothed.twin("bf16"), held_out) < calibrated / 50
    list(compensate(student, seen, backend))
    assert mean_kl(teacher, student, held_out) < mean_kl(teacher, smoothed, held_out) < 0.7 * calibrated
