"""What can be tested without the card: shapes, the scales' order, and the start-up check."""

import numpy as np
import pytest
import torch

from fp4rl import Linear
from fp4rl.backends import Quantized
from fp4rl.errors import Fp4rlError, UsageError
from fp4rl.formats.elements import unpack_e2m1
from fp4rl.recipes import get_recipe
from tests.support.compare import relative_error

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("device", [torch.device("cpu")], ids=["cpu"])


def decode_as_the_card_would(codes, swizzled):
    rows, blocks = len(codes), codes.shape[1] // 8
    r, c = torch.arange(rows)[:, None], torch.arange(blocks)
    offsets = (r // 128 * -(-blocks // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    return unpack_e2m1(codes.view(torch.uint8)) * swizzled.float()[offsets].repeat_interleave(16, 1)


@pytest.fixture
def simulated_card(hopper, monkeypatch):
    """Stands in for the two native instructions, and counts their uses."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    calls, scaled_mm = [], torch._scaled_mm

    def dense(a, b, a_scales, b_scales, out_dtype):
        # PyTorch's own rules for these arguments, which it applies to tensors without data.
        calls.append(
            scaled_mm(*(t.to("meta") for t in (a, b, a_scales, b_scales)), out_dtype=out_dtype).shape
        )
        return decode_as_the_card_would(a, a_scales) @ decode_as_the_card_would(b.t(), b_scales).T

    def grouped(a, a_scales, a_format, b, b_scales, b_format, sums):
        def decode(codes, scales):
            scales = torch.from_numpy(scales.handle.data).view(torch.float8_e4m3fn).float()
            return unpack_e2m1(torch.from_numpy(np.ascontiguousarray(codes))) * scales.repeat_interleave(
                16, 1
            )

        calls.append("grouped")
        product = decode(a.handle.data, a_scales) @ decode(b.handle.data.T, b_scales).T
        return tl.tensor(TensorHandle(sums.handle.data + product.numpy(), tl.float32), sums.type)

    monkeypatch.setattr(torch, "_scaled_mm", dense)
    monkeypatch.setattr(tl, "dot_scaled", grouped)
    return calls


def test_it_warns_checks_itself_and_uses_native_products(simulated_card, device):
    from fp4rl.backends.blackwell import start_blackwell

    with pytest.warns(UserWarning, match="never run on Blackwell hardware"):
        backend = start_blackwell(device, exact=False)
    assert (192, 160) in simulated_card and "grouped" in simulated_card
    assert "native FP4" in backend.arithmetic(get_recipe("nvfp4")) and "never run" in backend.arithmetic(
        get_recipe("bf16")
    )
    simulated_card.clear()
    results = []
    for choice in (backend, "reference"):
        torch.manual_seed(0)
        layer, x = (
            Linear(96, 64, recipe="nvfp4-block", backend=choice),
            torch.randn(32, 96, requires_grad=True),
        )
        out = layer(x)
        results.append((out, *torch.autograd.grad(out, (x, layer.weight), torch.randn(32, 64))))
    assert simulated_card == [(32, 64), (32, 96), (64, 96)]
    for ours, expected in zip(*results, strict=True):
        assert relative_error(ours, expected) < 1e-5


def test_it_refuses_exact_mode_and_a_card_that_disagrees(simulated_card, device, monkeypatch):
    from fp4rl.backends.blackwell import products, start_blackwell

    with pytest.raises(UsageError, match="--no-exact"):
        start_blackwell(device, exact=True)
    swizzle = products.swizzle_scales
    monkeypatch.setattr(
        products,
        "swizzle_scales",
        lambda scales: swizzle(scales.view(torch.uint8).flip(0).view(scales.dtype)),
    )
    with pytest.warns(UserWarning), pytest.raises(Fp4rlError, match="failed its start-up check"):
        start_blackwell(device, exact=False)
    assert not products.is_native(Quantized(torch.zeros(2, 32)), Quantized(torch.zeros(16, 32)))
