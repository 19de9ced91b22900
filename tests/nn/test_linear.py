import copy

import pytest
import torch
import torch.nn.functional as F

from fp4rl import GroupedLinear, Linear, NormLinear, SwiGLULinear
from fp4rl.backends import get_backend
from fp4rl.errors import UsageError
from fp4rl.formats import hadamard_transform, quantize_fp8, quantize_mxfp8, quantize_nvfp4
from fp4rl.formats.elements import unpack_e2m1
from fp4rl.nn import sync_weights
from fp4rl.recipes import get_recipe, recipe_names
from tests.support.compare import BF16_ROUNDING, assert_same, relative_error

FROM_ORIGINALS = {
    "base": "nvfp4",
    "dgrad_weight": {"source": "original"},
    "wgrad_activation": {"source": "original"},
}
# Stochastic rounding has a statistical test of its own. Everything else in the recipe is checked here.
BLOCK_NEAREST = {
    "base": "nvfp4-block",
    "dgrad_gradient": {"rounding": "nearest"},
    "wgrad_gradient": {"rounding": "nearest"},
}
RECIPES = {name: name for name in recipe_names()} | {
    "nvfp4-block": BLOCK_NEAREST,
    "originals": FROM_ORIGINALS,
}


def decoded(x, operand):
    """An operand in FP64, straight from the formats."""
    x = hadamard_transform(x) if operand.hadamard else x
    if operand.format == "nvfp4":
        q = quantize_nvfp4(x, operand.outer, operand.block, operand.scales)
        values = unpack_e2m1(q.codes) * q.scales.float().repeat_interleave(16, -1)
        return values.double() * (q.amax * (1 / q.peak))[:, None]
    if operand.format == "bf16":
        return x.bfloat16().double()
    return (
        (quantize_mxfp8(x) if operand.format == "mxfp8" else quantize_fp8(x, operand.outer))
        .dequantize()
        .double()
    )


def fp64_products(recipe, x, weight, gradient):
    forward_x, forward_weight = decoded(x, recipe.activation), decoded(weight, recipe.weight)

    def transposed(operand, original, forward):
        if operand.source == "reused":
            return forward.T
        if operand.source == "original":
            return decoded(original.T, operand)
        return decoded(forward.float().bfloat16().T, operand)

    of_input = (
        decoded(gradient, recipe.dgrad_gradient) @ transposed(recipe.dgrad_weight, weight, forward_weight).T
    )
    if recipe.wgrad_activation.source == "reused":
        token_scales = x.abs().amax(1).float() * (1 / recipe.activation.peak)
        of_weight = decoded(gradient.T.float() * token_scales, recipe.wgrad_gradient) @ (
            forward_x / token_scales[:, None]
        )
    else:
        of_weight = (
            decoded(gradient.T, recipe.wgrad_gradient) @ transposed(recipe.wgrad_activation, x, forward_x).T
        )
    return forward_x @ forward_weight.T, of_input, of_weight


def run(layer, x, gradient, *extra):
    x = x.detach().to(layer.weight.device).requires_grad_()
    layer.zero_grad()
    out = layer(x, *extra)
    out.backward(gradient.to(out))
    return out, x.grad, layer.weight.grad


@pytest.mark.parametrize("name", RECIPES)
def test_all_three_products_match_fp64_on_the_same_operands(device, name):
    recipe = get_recipe(RECIPES[name])
    layer = Linear(256, 96, bias=False, recipe=recipe, device=device)
    x, gradient = (
        torch.randn(384, width).mul(torch.rand(384, 1) + 0.1).bfloat16().float() for width in (256, 96)
    )
    # FP32 sums are within 1e-6 of FP64. FP8 tensor cores keep about 14 bits of a running sum. A wrong operand
    # would be off by 2e-3 (BF16), 3e-2 (FP8) or 1e-1 (FP4).
    tolerance = 2e-3 if device.type == "cuda" and recipe.weight.fits_e4m3 else 1e-5
    for ours, expected in zip(
        run(layer, x, gradient), fp64_products(recipe, x, layer.weight.detach().cpu(), gradient), strict=True
    ):
        assert relative_error(ours, expected) < tolerance


def test_stochastic_gradients_are_seeded_and_average_to_the_unrounded_one(device):
    layer = Linear(32, 32, bias=False, recipe="nvfp4-block", device=device)
    x, gradient = torch.randn(32, 32), torch.randn(32, 32)
    expected = gradient.double() @ decoded(layer.weight.detach().cpu(), layer.recipe.weight)
    draws = []
    for seed in [0, *range(100)]:
        torch.manual_seed(seed)
        draws.append(run(layer, x, gradient)[1])
    assert_same(draws[0], draws[1])
    assert relative_error(torch.stack(draws[1:]).mean(0), expected) < 0.2 * relative_error(draws[0], expected)


def test_it_is_a_torch_linear():
    layer = Linear(32, 5)
    plain = torch.nn.Linear(32, 5)
    plain.load_state_dict(layer.state_dict())
    assert isinstance(layer, torch.nn.Linear)
    for shape in [(32,), (0, 32), (2, 3, 32)]:
        x = torch.randn(shape, requires_grad=True)
        out = copy.deepcopy(layer)(x)
        assert out.shape == plain(x).shape
        out.relu_().sum().backward()
        assert x.grad.shape == x.shape
    layer(torch.randn(7, 32)).sum().backward()
    assert_same(layer.bias.grad, torch.full([5], 7.0))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.randn(2, 32)).dtype == torch.bfloat16


def test_it_notices_every_update_until_it_is_synced():
    layer, x = Linear(32, 16, bias=False), torch.randn(4, 32)
    with torch.no_grad():
        first = layer(x)
        layer.weight.data.neg_()
        assert_same(layer(x), -first)
        sync_weights(layer)
        address = layer.quantized_weight().values.data_ptr()
        layer.weight.neg_()
        assert_same(layer(x), -first)
        sync_weights(layer)
        assert_same(layer(x), first)
        assert layer.quantized_weight().values.data_ptr() == address


@pytest.mark.parametrize("recipe", recipe_names())
def test_zeros_stay_zero_and_nan_stays_nan(device, recipe):
    layer = Linear(32, 32, bias=False, recipe=recipe, device=device)
    x = torch.randn(4, 32) * 1e-3
    x[0], x[1, :16], x[2, :16], x[2, 16:] = 0, 0, 1e-12, 1e4
    for inputs, gradient in ((x, torch.randn(4, 32)), (x * 0, torch.zeros(4, 32))):
        results = run(layer, inputs, gradient)
        assert all(result.isfinite().all() for result in results)
        assert not results[0][0].any()
    x[3, 5] = torch.nan
    assert layer(x.to(device))[3].isnan().all()


@pytest.mark.parametrize(
    ("recipe", "most_bits"), [("nvfp4", 4.7), ("nvfp4-w4a8", 8.3), ("nvfp4-hopper-fast", 8.2), ("fp8", 8.2)]
)
def test_saved_activations_stay_quantized(device, recipe, most_bits):
    layer, saved = Linear(512, 32, bias=False, recipe=recipe, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        layer(torch.randn(64, 512, device=device))
    assert 4 <= 8 * sum(saved) / (64 * 512) <= most_bits


@pytest.mark.parametrize("norm", ["rmsnorm", "layernorm"])
@pytest.mark.parametrize(
    "recipe", ["nvfp4", "nvfp4-hopper-fast", FROM_ORIGINALS], ids=["nvfp4", "fast", "originals"]
)
def test_norm_linear_equals_a_norm_then_a_linear(device, norm, recipe):
    fused = NormLinear(64, 32, recipe=recipe, device=device, norm=norm)
    first = (torch.nn.RMSNorm if norm == "rmsnorm" else torch.nn.LayerNorm)(64, eps=1e-6, device=device)
    second = Linear(64, 32, recipe=recipe, device=device)
    first.weight.data, second.weight.data, second.bias.data = (
        fused.norm_weight.data.normal_(),
        fused.weight.data,
        fused.bias.data,
    )
    x, gradient = (
        torch.randn(2, 9, 64, device=device, requires_grad=True),
        torch.randn(2, 9, 32, device=device),
    )
    expected = second(first(x))
    expected.backward(gradient)
    pairs = [
        *zip(run(fused, x, gradient), (expected, x.grad, second.weight.grad), strict=True),
        (fused.norm_weight.grad, first.weight.grad),
    ]
    for ours, theirs in pairs + ([(fused.norm_bias.grad, first.bias.grad)] if norm == "layernorm" else []):
        assert relative_error(ours, theirs) < BF16_ROUNDING


def test_swiglu_linear_equals_swiglu_then_a_linear(device):
    fused, plain = SwiGLULinear(64, 32, device=device), Linear(64, 32, device=device)
    plain.load_state_dict(fused.state_dict())
    x, gradient = torch.randn(9, 128, device=device, requires_grad=True), torch.randn(9, 32, device=device)
    expected = plain(F.silu(x[:, :64]) * x[:, 64:])
    expected.backward(gradient)
    for ours, theirs in zip(run(fused, x, gradient), (expected, x.grad, plain.weight.grad), strict=True):
        assert relative_error(ours, theirs) < BF16_ROUNDING


@pytest.mark.parametrize(
    "recipe", ["bf16", "nvfp4", "nvfp4-w4a8", "nvfp4-mxfp8-backward", "nvfp4-hopper-fast"]
)
@pytest.mark.parametrize(("counts", "width"), [([0, 1, 17, 0], 352), ([40, 0, 3, 70], 1856)])
def test_grouped_linear_equals_a_loop_over_experts(device, recipe, counts, width):
    grouped = GroupedLinear(4, width, 96, recipe, device)
    grouped.weight.data *= torch.tensor([1.0, 30.0, 0.1, 1.0], device=device)[:, None, None]
    x, gradient = torch.randn(sum(counts), width), torch.randn(sum(counts), 96)
    out, of_input, of_weight = run(grouped, x, gradient, torch.tensor(counts, device=device))
    for expert, rows in enumerate(torch.arange(sum(counts)).split(counts)):
        if not len(rows):
            assert not of_weight[expert].any()
            continue
        single = Linear(width, 96, False, recipe, device)
        single.weight.data = grouped.weight.data[expert].clone()
        expected = run(single, x[rows], gradient[rows])
        assert_same(out[rows], expected[0])
        assert relative_error(of_input[rows], expected[1]) < 1e-5
        # The FP8 gradient has one scale for all experts, and so other roundings (2.7% each) than one expert's.
        assert relative_error(of_weight[expert], expected[2]) < (0.06 if "fast" in recipe else 1e-5)


@pytest.mark.parametrize("recipe", recipe_names())
def test_no_tokens_at_all(device, recipe):
    for layer, extra in (
        (GroupedLinear(3, 32, 32, recipe, device), [[0, 0, 0]]),
        (NormLinear(32, 32, False, recipe, device), []),
    ):
        out, of_input, of_weight = run(layer, torch.zeros(0, 32), torch.zeros(0, 32), *extra)
        assert out.shape == of_input.shape == (0, 32)
        assert not of_weight.any()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-hopper-fast", "nvfp4-mxfp8-backward"])
def test_grouped_linear_never_waits_for_the_host_and_runs_in_a_graph(recipe):
    layer = GroupedLinear(4, 256, 128, recipe, "cuda", torch.bfloat16)
    x = torch.randn(300, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    counts, other_counts = torch.tensor([[0, 1, 299, 0], [100, 0, 50, 150]], device="cuda")

    def step():
        out = layer(x, counts)
        return out.detach(), *torch.autograd.grad(out, (x, layer.weight), out)

    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        counts.copy_(other_counts)
        graph.replay()
        for replayed, eager in zip(captured, step(), strict=True):
            assert_same(replayed, eager)


@pytest.mark.parametrize("width", [24, 232])
def test_an_odd_width_is_refused_by_name(width):
    with pytest.raises(
        UsageError, match=rf"GroupedLinear\(4, {width}, 32\) has in_features = {width}.*multiple of 16"
    ):
        GroupedLinear(4, width, 32)
    with pytest.raises(UsageError, match=f"out_features = {width}"):
        Linear(32, width, recipe="fp8")
    assert Linear(width, width, recipe="bf16")(torch.randn(3, width)).shape == (3, width)


@pytest.mark.parametrize("counts", [[1, 2], [1, 1, 1], [5, -1, 0], [1.0, 1.0, 2.0]])
def test_wrong_counts_are_refused(counts):
    with pytest.raises(UsageError, match="counts"):
        GroupedLinear(3, 32, 32)(torch.randn(4, 32), counts)


@pytest.mark.parametrize("name", ["hopper", "blackwell"])
def test_asking_for_a_card_that_is_not_there_fails_clearly(name):
    with pytest.raises(UsageError, match=f"backend is '{name}', but it needs an? [HB]"):
        get_backend(name, torch.device("cpu"))
    assert "emulated" in get_backend("auto", torch.device("cpu")).arithmetic(get_recipe("nvfp4"))
