import itertools

import pytest
import torch

from fp4rl.backends import Dispatch
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.learner import Learner
from fp4rl.recipes import get_recipe
from tests.support.compare import BF16_ROUNDING, assert_same, heavy_tailed, on_cpu, relative_error
from tests.support.models import random_decoder
from tests.support.responses import flat_gradient, sample, sampler_logprobs

RECIPES = ["nvfp4-hopper", "nvfp4-hopper-w4a8", "nvfp4", "nvfp4-w4a16"]
CUDA = torch.device("cuda", 0)


def assert_packed_equals_expanded(backend, recipe, x, weight, bias, dispatch):
    from fp4rl.backends.hopper.packed_gemm import can_multiply, packed_gemm
    from fp4rl.backends.kernels.gemm import gemm

    recipe = get_recipe(recipe)
    x, weight = (
        backend.quantize(x.cuda(), recipe.activation),
        backend.quantize(weight.cuda(), recipe.weight, pack=True),
    )
    assert can_multiply(x, weight.packed_only(), torch.bfloat16)
    packed = packed_gemm(x, weight.packed_only(), bias, dispatch)
    assert (
        relative_error(packed, ReferenceBackend().matmul(*on_cpu((x, weight, torch.float32, bias, dispatch))))
        < BF16_ROUNDING
    )
    assert_same(packed, gemm(x, weight, torch.bfloat16, bias, dispatch))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 64, 256), (16, 640, 9728), (60, 4096, 1280), (13, 9728, 768), (30, 8512, 512), (150, 8512, 512)],
)
@pytest.mark.parametrize("device", [CUDA])
def test_dense(hopper, recipe, rows, columns, depth):
    weight = heavy_tailed(columns, depth) if rows == 13 else torch.randn(columns, depth)
    bias = torch.randn(columns).cuda() if rows == 1 else None
    assert_packed_equals_expanded(hopper, recipe, torch.randn(rows, depth).bfloat16(), weight, bias, None)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("device", [CUDA])
def test_by_expert(hopper, recipe, gathered):
    counts = torch.tensor([0, 1, 17, 0, 8, 3] * 7)
    sources = torch.randint(9, (int(counts.sum()),)).int().cuda() if gathered else None
    x = torch.randn(9 if gathered else int(counts.sum()), 2048).bfloat16()
    weight = torch.randn(len(counts), 128, 2048) * torch.rand(len(counts), 1, 1)
    assert_packed_equals_expanded(hopper, recipe, x, weight, None, Dispatch(counts.int().cuda(), sources))


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-hopper-fast"])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
def test_holding_weights_packed_only_changes_no_result(device, recipe, architecture):
    shape = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "moe_intermediate_size": 256,
        "num_hidden_layers": 1,
    }
    results, sizes = [], []
    for storage in ("expanded", "packed"):
        model = random_decoder(recipe, architecture, device, storage=storage, **shape)
        model.sync()
        responses = sample(model, group_size=2 if device.type == "cpu" else 12, max_new_tokens=12)
        assert_same(
            Learner(model, 0.9).run(responses, lambda _, logprobs: logprobs.sum()).logprobs,
            sampler_logprobs(responses),
        )
        results.append((sampler_logprobs(responses), flat_gradient(model)))
        sizes.append(model.weight_bytes())
    assert_same(results[0][0], results[1][0])
    assert relative_error(results[0][1], results[1][1]) < 1e-6
    assert sizes[1] < 0.75 * sizes[0]


@pytest.mark.parametrize("is_fp8", [True, False])
def test_it_compiles_without_serializing_the_tensor_cores(is_fp8):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    from fp4rl.backends.hopper.nvrtc import compile_for_hopper
    from fp4rl.backends.hopper.packed_gemm import PackedGemmPlan, kernel_source, shared_bytes

    has_size = f"static_assert(sizeof(Shared) == {shared_bytes(PackedGemmPlan(16, 4, 2), 2 - is_fp8)});"
    cubin, log = compile_for_hopper(kernel_source(16, 2, is_fp8, 4) + has_size)
    assert cubin.startswith(b"\x7fELF")
    assert "serialized" not in log


def test_every_plan_fits_in_shared_memory():
    pytest.importorskip("triton")
    from fp4rl.backends.hopper.packed_gemm import choose_plan, shared_bytes

    for rows, columns, itemsize, experts in itertools.product(
        range(1, 300), (64, 5120, 51200), (1, 2), (0, 8)
    ):
        assert shared_bytes(choose_plan(rows, columns, 2048, itemsize, experts, 132), itemsize) <= 227 << 10
