"""Rounding keys and values to the NVFP4 cache, and storing them. reference/nvfp4_cache.py has the layout."""

import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends import cache
from fp4rl.backends.cache import CacheWrite
from fp4rl.backends.kernels.encoding import e2m1_code, fp8_exact, round_e2m1
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import (
    STABLE,
    as_bits,
    await_inputs,
    cache_pointer,
    cdiv,
    e4m3_byte,
    head_scale,
    magnitude_bits,
    round_e4m3,
)
from fp4rl.backends.kernels.target import Target
from fp4rl.backends.records import Heads, NVFP4Caching
from fp4rl.formats import nvfp4_heads

HEAD_SIZES = (64, 128)
PAGE_TOKENS, PAGE_ROWS = tl.constexpr(cache.PAGE_TOKENS), tl.constexpr(cache.NVFP4_ROWS)
WIDE_POSITIONS = tl.constexpr(nvfp4_heads.WIDE_POSITIONS)
_NARROW_FACTOR = tl.constexpr(2.0**cache.NVFP4_SHIFT)
_SCALE_BYTE_OFFSET = tl.constexpr(cache.SCALE_BYTE_OFFSET)
_HEADS_PER_PROGRAM = 8


@triton.jit
def _woven(fields: tl.tensor, rows: tl.constexpr, parts: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """Cuts each of `rows` into parts, and packs the c-th fields of all parts into word c."""
    by_part = tl.reshape(fields, [rows, parts, fields.numel // (rows * parts)])
    return tl.sum(by_part << (tl.arange(0, parts) * bits)[None, :, None], 1)


@Launcher
@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["positions", "slots"])
def _caching_kernel(
    rotated: tl.tensor,
    positions: tl.tensor,
    key_means: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    slots: tl.tensor,
    rounds: tl.constexpr,
    heads: tl.constexpr,
    block: tl.constexpr,
    target: tl.constexpr,
) -> None:
    dim: tl.constexpr = heads.dim
    await_inputs(target)
    token = tl.program_id(0).to(tl.int64)
    head, channels = (tl.program_id(1) * block + tl.arange(0, block))[:, None], tl.arange(0, dim)[None, :]
    present = head < 2 * heads.kv
    at = rotated + (token * (heads.query + 2 * heads.kv) + heads.query + head) * dim + channels
    x = tl.load(at, present, 0.0).to(tl.float32)
    if key_means is not None:
        x = (
            (x - tl.load(key_means + head * dim + channels, head < heads.kv, 0.0))
            .to(tl.bfloat16)
            .to(tl.float32)
        )
    scale, inverse = head_scale(magnitude_bits(x))
    scaled, scale = x * inverse * 0.5, scale * 2.0
    is_wide = tl.load(positions + token) < WIDE_POSITIONS
    block_scales, divided = fp8_exact(tl.reshape(scaled, [block * dim // 16, 16]))
    elements, wide = round_e2m1(divided), round_e4m3(scaled, target.is_hopper)
    if rounds:
        x = tl.where(is_wide, wide, tl.reshape(elements * block_scales[:, None], [block, dim])) * scale
    tl.store(at, x, present)
    if addresses is not None:
        slot = tl.load(slots + token)
        page_head, offset = slot // PAGE_TOKENS * (2 * heads.kv) + head, slot % PAGE_TOKENS
        words = cache_pointer(addresses + 2 * layer, tl.uint16) + (page_head * PAGE_ROWS + offset) * (
            dim // 4
        )
        words += tl.arange(0, dim // 4)[None, :]
        if is_wide:
            pairs = tl.reshape(_woven(e4m3_byte(wide).to(tl.int32), 2 * block, 2, 8), [block, 2, dim // 4])
            first, second = tl.split(tl.permute(pairs, (0, 2, 1)))
            tl.store(words, first, present)
            tl.store(words + PAGE_TOKENS * (dim // 4), second, present)
        else:
            tl.store(words, _woven(e2m1_code(elements, divided < 0), block, 4, 4), present)
        scales = cache_pointer(addresses + 2 * layer + 1, tl.int32)
        scales += page_head * ((1 + dim // 64) * PAGE_TOKENS) + offset
        tl.store(scales, as_bits(scale * tl.where(is_wide, 1.0, _NARROW_FACTOR)), present)
        ranks = (as_bits(tl.where(is_wide, 1.0, block_scales)) >> 21) - _SCALE_BYTE_OFFSET
        tl.store(
            scales + (1 + tl.arange(0, dim // 64)[None, :]) * PAGE_TOKENS, _woven(ranks, block, 4, 8), present
        )


def write_arguments(write: CacheWrite | None) -> tuple[Tensor | None, int, Tensor | None]:
    """A kernel's `addresses`, `layer` and `slots`."""
    if write is None:
        return None, 0, None
    return write.cache.table.addresses, write.cache.layer, write.slots


def cache_heads(
    rotated: Tensor, heads: Heads, caching: NVFP4Caching, write: CacheWrite | None, target: Target
) -> None:
    cached = write_arguments(write)
    launch = STABLE | target.options(overlapped=True) | {"num_warps": heads.dim // 32}
    _caching_kernel[(len(rotated), cdiv(2 * heads.kv, _HEADS_PER_PROGRAM))](
        rotated,
        caching.positions,
        caching.key_means,
        *cached,
        caching.rounds,
        heads,
        _HEADS_PER_PROGRAM,
        target,
        **launch,
    )
