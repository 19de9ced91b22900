import pytest
import torch

from fp4rl.backends import Quantized, get_backend
from fp4rl.formats import quantize_nvfp4
from fp4rl.formats.scale_rules import SCALE_RULES
from fp4rl.models.files.nvfp4 import DIALECTS, INPUT_PEAK
from fp4rl.nn import GroupedLinear, Linear
from fp4rl.nn.static_scales import covering_amax, make_invertible
from tests.support.compare import relative_error
from tests.support.models import CPU


def read_back(amax, peak):
    """The outer scale that a reader gets from each dialect."""
    for dialect in DIALECTS.values():
        stored = dialect._outer(amax, peak).view(amax.shape)
        yield torch.ones_like(stored) / stored if dialect.is_reciprocal else stored


def test_a_covering_maximum_is_the_least_with_a_power_of_two_as_its_scale():
    largest = torch.cat([torch.randn(4096).mul(8).exp(), torch.tensor([2688.0, 2689.0])])[:, None]
    amax = covering_amax(largest)
    assert ((largest <= amax) & (amax < 2 * largest)).all() and amax[-2:, 0].tolist() == [2688, 5376]
    for scale in read_back(amax, INPUT_PEAK):
        assert (scale.frexp().mantissa == 0.5).all() and torch.equal(scale * INPUT_PEAK, amax)


@pytest.mark.parametrize("peak", sorted({rule.peak for rule in SCALE_RULES.values()}))
def test_a_weights_scale_comes_back_from_both_dialects(peak):
    # With the starts of the longest runs of FP32 numbers that do not come back.
    hardest = torch.tensor([1.7451835, 1.6326818, 1.8861451]).nextafter(torch.tensor(2.0))
    before = torch.cat([torch.randn(2048).mul(4).exp(), hardest])[:, None]
    weight = Quantized(None, before.clone(), amax=before * peak)
    assert not all(torch.equal(scale, before) for scale in read_back(weight.amax, peak))
    make_invertible(weight, peak)
    assert all(torch.equal(scale, weight.scale) for scale in read_back(weight.amax, peak))
    assert ((before <= weight.scale) & (weight.scale < before * (1 + 2.0**-14))).all()
    once = weight.scale.clone()
    make_invertible(weight, peak)
    assert torch.equal(weight.scale, once)


def test_zeros_and_nan_keep_their_scale():
    weight = Quantized(None, torch.tensor([0.0, torch.nan]), amax=torch.tensor([0.0, torch.nan]))
    make_invertible(weight, INPUT_PEAK)
    assert weight.scale[0] == weight.amax[0] == 0 and weight.scale[1].isnan()


def test_fixing_a_scale_keeps_the_recipes_codes_and_a_new_one_keeps_its_address():
    layer = Linear(64, 32)
    layer.sync()
    layer.store.fix_input_amax(torch.tensor([21.0]))
    address = layer.store.input_amax.data_ptr()
    layer.store.fix_input_amax(torch.tensor([42.0]))
    layer.sync()
    wanted = quantize_nvfp4(layer.weight)
    assert torch.equal(layer.quantized_weight().codes, wanted.codes)
    assert torch.equal(layer.quantized_weight().block_scales.float(), wanted.scales.float())
    assert (layer.store.input_amax.data_ptr(), float(layer.store.input_amax)) == (address, 42)


def passes(backend, device, experts, amax):
    """The input, the layer, the output's gradient, and the output with the two gradients that follow."""
    torch.manual_seed(0)
    layer = GroupedLinear(2, 64, 32, backend=backend) if experts else Linear(64, 32, False, backend=backend)
    x, gradient = torch.randn(24, 64).bfloat16(), torch.randn(24, 32).bfloat16()
    layer.to(device).sync()
    layer.store.fix_input_amax(torch.tensor([amax], device=device))
    given = x.to(device, copy=True).requires_grad_()
    y = layer(given, [9, 15]) if experts else layer(given)
    y.backward(gradient.to(device))
    return (
        x,
        layer,
        gradient,
        [tensor.float().cpu() for tensor in (y.detach(), given.grad, layer.weight.grad)],
    )


# The first maximum clips about a fifth of the inputs, and the second takes every block scale below E4M3's normals.
@pytest.mark.parametrize("amax", [1.3125, 172032.0])
def test_both_passes_read_the_statically_rounded_input(amax):
    x, layer, gradient, found = passes(get_backend("reference", CPU), CPU, False, amax)
    rounded = quantize_nvfp4(x, amax=torch.tensor([amax])).dequantize()
    weight, gradient = quantize_nvfp4(layer.weight).dequantize(), gradient.float()
    assert relative_error(quantize_nvfp4(x, "row").dequantize(), rounded) > 0.05
    for ours, wanted in zip(
        found, (rounded @ weight.T, gradient @ weight, gradient.T @ rounded), strict=True
    ):
        # Operands of the backward pass, and results, are rounded to BF16.
        assert relative_error(ours, wanted) < 0.005


@pytest.mark.parametrize("experts", [False, True])
def test_the_kernels_agree_with_the_reference(hopper, device, experts):
    ours = passes(hopper, device, experts, 1.3125)[-1]
    for found, wanted in zip(
        ours, passes(get_backend("reference", CPU), CPU, experts, 1.3125)[-1], strict=True
    ):
        # Sums in another order can flip a result's rounding to BF16.
        assert relative_error(found, wanted) < 0.002
