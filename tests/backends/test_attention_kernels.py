import itertools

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
    RowRuns,
)
from fp4rl.backends.cache import single_kv_cache
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.backends.self_check import decoding_differences
from fp4rl.formats import quantize_fp8_heads
from tests.backends.test_cache import second_cache_of_nan
from tests.support.compare import BF16_ROUNDING, assert_same, on_cpu, relative_error

REFERENCE = ReferenceBackend()
HEADS = Heads(query=6, kv=2, dim=32, softmax_scale=0.2)
FAMILIES = [(70, [1, 140, 9]), (0, [33]), (5, [])]
CPU = torch.device("cpu")


def make_rotation(layout, with_gains=False, round_to_fp8=False):
    angles = torch.randn(256, HEADS.dim // 2).to(layout.device)
    gains = [torch.randn(HEADS.dim).to(layout.device) if with_gains else None for _ in range(2)]
    return RotaryInputs(layout.positions, angles.cos(), angles.sin(), *gains, 1e-6, round_to_fp8)


def random_heads(layout, heads=HEADS.total):
    return torch.randn(layout.rows, heads, HEADS.dim).bfloat16().to(layout.device)


@pytest.mark.parametrize(("with_gains", "gain_offset"), [(False, 0.0), (True, 0.0), (True, 1.0)])
def test_rotate(kernels, device, with_gains, gain_offset):
    layout = PackedLayout([(20, [3, 14])], device)
    qkv, gradient, rotation = (
        random_heads(layout).flatten(1),
        random_heads(layout),
        make_rotation(layout, with_gains)._replace(gain_offset=gain_offset),
    )
    rotated = kernels.rotate(qkv, HEADS, rotation, None)
    assert (
        relative_error(rotated, REFERENCE.rotate(qkv.cpu(), HEADS, on_cpu(rotation), None))
        < BF16_ROUNDING / 10
    )
    rounded = kernels.rotate(qkv, HEADS, rotation._replace(round_to_fp8=True), None)
    assert_same(rounded[:, : HEADS.query], rotated[:, : HEADS.query])
    assert_same(rounded[:, HEADS.query :], quantize_fp8_heads(rotated[:, HEADS.query :].cpu()).dequantize())
    arguments = (gradient, qkv, HEADS, rotation)
    for ours, expected in zip(
        kernels.rotate_backward(*arguments), REFERENCE.rotate_backward(*on_cpu(arguments)), strict=True
    ):
        assert ours is expected is None or relative_error(ours, expected) < BF16_ROUNDING / 10


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    "families",
    [FAMILIES, [(30, [1000, 1000])], [(0, [1024]), (24, [1000])], [(9, [70] * 19)]],
    ids=["ragged", "long", "alone", "many"],
)
def test_attention_and_its_gradient(kernels, device, exact, families):
    if device.type == "cpu" and (not exact or max(families[0][1]) >= 1000):
        pytest.skip("the library's kernels and long sequences need a GPU")
    kernels.exact = exact
    layout, cpu_layout = PackedLayout(families, device, padding=3), PackedLayout(families, CPU, padding=3)
    rotated, gradient = random_heads(layout), random_heads(layout, HEADS.query)
    gradient[-3:] = 0
    out, saved = kernels.attend(rotated, HEADS, layout)
    assert (
        relative_error(out[:-3], REFERENCE.attend(rotated.cpu(), HEADS, cpu_layout)[0][:-3]) < BF16_ROUNDING
    )
    ours = kernels.attend_backward(gradient, rotated, saved, HEADS, layout)
    expected = REFERENCE.attend_backward(gradient.cpu(), rotated.cpu(), (), HEADS, cpu_layout)
    for part, expected_part in zip(HEADS.split(ours), HEADS.split(expected), strict=True):
        # The kernel also rounds softmax weights and their gradients to BF16.
        assert relative_error(part, expected_part) < 2 * BF16_ROUNDING


@pytest.mark.parametrize("cache_format", ["bf16", "fp8"])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_decoding_after_a_shared_prefix_equals_the_full_pass(
    kernels, device, cache_format, in_pieces, monkeypatch
):
    if in_pieces:
        monkeypatch.setattr("fp4rl.backends.reference.attention._CPU_PIECE", 1)
    prefix, length = 21, 60
    for backend, place in ((kernels, device), (REFERENCE, CPU)):
        layout = PackedLayout([(prefix, [length])], place)
        cache = second_cache_of_nan(HEADS, cache_format, place)
        pages = torch.tensor([5, 2, 7, 0, 3, 6], dtype=torch.int32, device=place)
        places = torch.where(layout.positions < prefix, layout.positions, layout.positions + 11)
        slots = pages[places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
        rotation = make_rotation(layout, round_to_fp8=cache_format == "fp8")
        rotated = backend.rotate(random_heads(layout).flatten(1), HEADS, rotation, CacheWrite(cache, slots))
        positions = torch.tensor([prefix, 63, 64, prefix + length - 1], device=place)
        batch = DecodeBatch(pages.repeat(4, 1), torch.full_like(positions, prefix), positions)
        decoded = backend.attend_cached(rotated[positions], cache, batch)
        whole = backend.attend(rotated, HEADS, layout)[0]
        assert_same(decoded, whole[positions])
        # Runs of 1, 0 and 7 rows. The last crosses a tile's end, and takes two blocks of columns.
        positions = torch.tensor([prefix, *range(61, 68)], device=place)
        runs = RowRuns(torch.tensor([0, 1, 1, 8], device=place), 8)
        batch = DecodeBatch(batch.page_table[:3], batch.prefix_lengths[:3], positions, runs)
        assert_same(backend.attend_cached(rotated[positions], cache, batch), whole[positions])


@pytest.mark.parametrize(("cache_format", "dim"), [("bf16", 64), ("fp8", 128), ("nvfp4", 64)])
def test_sharing_a_sequence_among_programs_changes_no_bit(kernels, device, cache_format, dim, monkeypatch):
    from fp4rl.backends.hopper import cached_attention
    from fp4rl.backends.kernels import attention
    from fp4rl.backends.kernels.decoding import attend_cached, choose_plan

    if device.type == "cpu":
        for module in ("attention", "decoding"):
            monkeypatch.setattr(f"fp4rl.backends.kernels.{module}.KEY_SPAN", attention.KEY_TILE)
    heads, span = Heads(query=1, kv=1, dim=dim, softmax_scale=0.2), attention.KEY_SPAN.value
    # The full pass's last tile of queries lies on both sides of a span's end.
    prefix, length = 2 * span - PAGE_TOKENS, 40
    layout, pages = PackedLayout([(prefix, [length])], device), (prefix + length) // PAGE_TOKENS + 1
    cache = single_kv_cache(heads, cache_format, pages, device)
    angles = torch.randn(layout.rows, dim // 2).to(device)
    nvfp4 = NVFP4Caching(layout.positions, None, True) if cache.is_nvfp4 else None
    rotation = RotaryInputs(
        layout.positions, angles.cos(), angles.sin(), None, None, 1e-6, cache.is_fp8, nvfp4
    )
    qkv = torch.randn(layout.rows, 3 * dim).bfloat16().to(device)
    rotated = kernels.rotate(qkv, heads, rotation, CacheWrite(cache, layout.positions))
    positions = torch.tensor([span - 1, span, 2 * span - 1, 2 * span + 9], device=device)
    whole = kernels.attend(rotated, heads, layout)[0][positions]
    expected = REFERENCE.attend(rotated.cpu(), heads, PackedLayout([(prefix, [length])], CPU))[0]
    assert relative_error(whole, expected[positions.cpu()]) < BF16_ROUNDING
    batch = DecodeBatch(torch.arange(pages).int().repeat(4, 1).to(device), positions * 0, positions)
    for sharers, records in [(1, 1), (2, 4), (3, 2)]:
        plan = choose_plan(4, cache_format, dim, 4)._replace(sharers=sharers, records=records)
        assert_same(attend_cached(rotated[positions], cache, batch, kernels.target, plan), whole)
    in_runs = DecodeBatch(
        batch.page_table[:3],
        positions[:3] * 0,
        positions,
        RowRuns(torch.tensor([0, 2, 2, 4], device=device), 8),
    )
    assert_same(attend_cached(rotated[positions], cache, in_runs, kernels.target), whole)
    if kernels.name == "hopper" and cached_attention.is_faster(batch, cache, device):
        for records, rows in itertools.product([1, 2, 4], [batch, in_runs]):
            assert_same(cached_attention.attend_cached(rotated[positions], cache, rows, records), whole)
    assert not cache.table.arrivals.any()


@pytest.mark.parametrize(
    ("cache_format", "dim", "window"), [("fp8", 256, 70), ("nvfp4", 64, 9), ("bf16", 32, 64)]
)
def test_a_window_hides_what_lies_behind_it_from_every_kernel(
    kernels, device, cache_format, dim, window, monkeypatch
):
    from fp4rl.backends.kernels import attention

    if device.type == "cpu":
        for module in ("attention", "decoding"):
            monkeypatch.setattr(f"fp4rl.backends.kernels.{module}.KEY_SPAN", attention.KEY_TILE)
    heads, span = Heads(query=1, kv=1, dim=dim, softmax_scale=0.1, window=window), attention.KEY_SPAN.value
    prefix, length = 2 * span - PAGE_TOKENS, 40
    layout, cpu_layout = (PackedLayout([(prefix, [length, 3])], place) for place in (device, CPU))
    pages = layout.rows // PAGE_TOKENS + 1
    cache = single_kv_cache(heads, cache_format, pages, device)
    angles = torch.randn(layout.rows, dim // 2).to(device)
    nvfp4 = NVFP4Caching(layout.positions, None, True) if cache.is_nvfp4 else None
    rotation = RotaryInputs(
        layout.positions, angles.cos(), angles.sin(), None, None, 1e-6, cache.is_fp8, nvfp4
    )
    qkv, gradient = (torch.randn(layout.rows, count, dim).bfloat16().to(device) for count in (3, 1))
    slots = torch.arange(layout.rows, device=device)
    rotated = kernels.rotate(qkv.flatten(1), heads, rotation, CacheWrite(cache, slots))
    whole, saved = kernels.attend(rotated, heads, layout)
    assert relative_error(whole, REFERENCE.attend(rotated.cpu(), heads, cpu_layout)[0]) < BF16_ROUNDING
    expected = REFERENCE.attend_backward(gradient.cpu(), rotated.cpu(), (), heads, cpu_layout)
    assert (
        relative_error(kernels.attend_backward(gradient, rotated, saved, heads, layout), expected)
        < 2 * BF16_ROUNDING
    )

    page_table = torch.arange(pages).int().repeat(2, 1).to(device)
    early = torch.tensor([2, window + 1], device=device)
    assert_same(
        kernels.attend_cached(rotated[early], cache, DecodeBatch(page_table, early * 0, early)), whole[early]
    )
    positions = 2 * span + torch.tensor([-2, -1, 0, 1, 8], device=device)
    behind = (2 * span - 2 - window) // PAGE_TOKENS
    for memory in cache.tensors:
        memory[:behind].view(torch.uint8).fill_(0xFF)
    runs = RowRuns(torch.tensor([0, 4, 5], device=device), 8)
    batch = DecodeBatch(page_table, early * 0, positions, runs)
    assert_same(kernels.attend_cached(rotated[positions], cache, batch), whole[positions])


@pytest.mark.parametrize(("cache_format", "dim"), [("bf16", 128), ("fp8", 64), ("nvfp4", 128)])
def test_the_cuda_kernel_compiles_with_the_shared_memory_that_it_is_given(cache_format, dim):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    from fp4rl.backends.hopper.cached_attention import SharedLayout, kernel_source
    from fp4rl.backends.hopper.nvrtc import compile_for_hopper

    has_size = f"static_assert(sizeof(Team) == {SharedLayout.of(dim, cache_format, 2).team_bytes});"
    source = kernel_source(Heads(32, 8, dim, 0.088), cache_format, blocks=2)
    assert compile_for_hopper(source + has_size)[0].startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize(
    "heads",
    [
        Heads(32, 8, 128, 0.088),
        Heads(32, 4, 128, 0.088),
        Heads(9, 3, 64, 0.125),
        HEADS,
        Heads(16, 4, 256, 0.0625),
        Heads(8, 4, 256, 0.0625, 1024),
        Heads(32, 32, 128, 0.1, 2047),
    ],
    ids=str,
)
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
def test_decoding_equals_the_full_pass_at_length(kernels, device, heads, fp8_cache):
    assert decoding_differences(kernels, heads, fp8_cache, device, tokens=3000) == 0
