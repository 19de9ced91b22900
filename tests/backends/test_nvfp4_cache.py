import pytest
import torch

from fp4rl.backends import (
    PAGE_TOKENS,
    CacheWrite,
    DecodeBatch,
    Heads,
    NVFP4Caching,
    PackedLayout,
    RotaryInputs,
)
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.backends.self_check import decoding_differences
from fp4rl.errors import UsageError
from fp4rl.formats import quantize_nvfp4
from fp4rl.formats.elements import E4M3
from fp4rl.formats.nvfp4_heads import WIDE_POSITIONS, quantize_nvfp4_heads
from tests.backends.test_cache import second_cache_of_nan
from tests.support.compare import assert_same

REFERENCE, CPU = ReferenceBackend(), torch.device("cpu")


def uneven(*shape):
    """Heads and blocks of very different sizes."""
    sizes = torch.randn(*shape[:-1], shape[-1] // 16).mul(2).exp().repeat_interleave(16, -1)
    return (torch.randn(shape) * sizes * torch.randn(*shape[:-1], 1).mul(3).exp()).bfloat16()


def test_heads_are_nvfp4_after_the_first_positions_and_exact_in_bf16():
    x = uneven(20, 3, 64)
    x[9, 1] = 0
    heads = quantize_nvfp4_heads(x, torch.arange(20))
    values, scale = heads.dequantize(), heads.scale.unsqueeze(-1)
    assert_same(values.bfloat16().float(), values)
    ordinary = quantize_nvfp4(x.float() / scale, "row", scales="fp8_exact", amax=torch.full((20, 3), 288.0))
    # Its dequantize() divides by the peak, which is no power of two.
    expected = ordinary.dequantize().to(E4M3).float() * scale
    assert_same(values[WIDE_POSITIONS:], expected[WIDE_POSITIONS:])
    assert_same(values[:WIDE_POSITIONS], ((x / scale).to(E4M3).float() * scale)[:WIDE_POSITIONS])


def filled(backend, device, heads, qkv, means, prefix, rounds=True):
    """A prefix and its continuation on scattered pages, among memory that holds NaN."""
    layout = PackedLayout([(prefix, [len(qkv) - prefix])], device)
    cache = second_cache_of_nan(heads, "nvfp4", device)
    pages = torch.tensor([5, 2, 7, 0, 3, 6], dtype=torch.int32, device=device)
    places = layout.positions + (layout.positions >= prefix) * (-prefix % PAGE_TOKENS)
    slots = pages[places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
    # No rotation, since the two backends may round one differently.
    cos = torch.ones(len(qkv), heads.dim // 2, device=device)
    caching = NVFP4Caching(layout.positions, None if means is None else means.to(device), rounds)
    rotation = RotaryInputs(layout.positions, cos, 0 * cos, None, None, 1e-6, False, caching)
    rotated = backend.rotate(qkv.flatten(1).to(device), heads, rotation, CacheWrite(cache, slots))
    return rotated, cache, layout, pages


@pytest.mark.parametrize(("dim", "prefix", "has_means"), [(64, 21, True), (128, 2, False)])
def test_the_kernels_store_the_references_bytes_and_decode_as_the_full_pass(
    kernels, device, dim, prefix, has_means
):
    heads = Heads(query=6, kv=2, dim=dim, softmax_scale=0.1)
    qkv, means = uneven(70, heads.total, dim), torch.randn(2, dim) if has_means else None
    # Scores of moderate size, so that many keys count.
    qkv[:, :8] = torch.randn(70, 8, dim) * torch.randn(70, 8, 1).mul(0.5).exp()
    found = []
    for backend, place in ((kernels, device), (REFERENCE, CPU)):
        rotated, cache, layout, pages = filled(backend, place, heads, qkv, means, prefix)
        positions = torch.tensor([prefix, prefix + 3, 63, 69], device=place)
        batch = DecodeBatch(pages.repeat(4, 1), torch.full_like(positions, prefix), positions)
        decoded = backend.attend_cached(rotated[positions], cache, batch)
        assert_same(decoded, backend.attend(rotated, heads, layout)[0][positions])
        found.append((rotated, cache.entries, cache.scales.view(torch.int32)))
    for ours, expected in zip(*found, strict=True):
        assert_same(ours, expected)


def test_outside_exact_mode_the_full_pass_gets_centred_keys_unrounded(kernels, device):
    heads = Heads(query=1, kv=1, dim=64, softmax_scale=0.1)
    qkv, means = uneven(6, 3, 64), torch.randn(1, 64)
    expected = torch.stack([qkv[:, 0], (qkv[:, 1] - means).bfloat16(), qkv[:, 2]], 1)
    for backend, place in ((kernels, device), (REFERENCE, CPU)):
        assert_same(filled(backend, place, heads, qkv, means, 1, rounds=False)[0], expected)


def test_centring_keeps_a_large_key_bias_from_drowning_attention():
    heads, bias = Heads(query=1, kv=1, dim=64, softmax_scale=0.125), 10 * torch.randn(1, 64)
    qkv = (torch.randn(70, 3, 64) + torch.tensor([0, 1, 0])[:, None] * bias).bfloat16()

    def error(means):
        rotated, _, layout, _ = filled(REFERENCE, CPU, heads, qkv, means, 5)
        ours, exact = (REFERENCE.attend(x, heads, layout)[0].float() for x in (rotated, qkv))
        return (ours - exact).norm() / exact.norm()

    # Four bits put about 0.1 of error on the values, and as much on the scores.
    assert error(bias) < 0.2 < 0.5 < error(None)


@pytest.mark.parametrize("dim", [16, 32, 96])
def test_other_head_sizes_run_in_the_reference_and_are_refused_by_the_kernels(hopper, device, dim):
    heads = Heads(query=2, kv=1, dim=dim, softmax_scale=0.2)
    assert decoding_differences(REFERENCE, heads, False, CPU, tokens=20, nvfp4_cache=True) == 0
    for backend, refused in ((hopper, heads), (REFERENCE, heads._replace(dim=dim + 8))):
        with pytest.raises(UsageError, match="--kv-cache fp8"):
            backend.check_nvfp4_cache(refused, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "heads", [Heads(32, 8, 128, 0.088), Heads(32, 4, 128, 0.088), Heads(32, 32, 64, 0.125)], ids=str
)
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
def test_decoding_equals_the_full_pass_at_length(kernels, device, heads):
    assert decoding_differences(kernels, heads, False, device, tokens=3000, nvfp4_cache=True) == 0
