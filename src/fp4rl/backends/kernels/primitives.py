"""Device functions that several kernels share, and the launch option that keeps their bits stable."""

import triton
import triton.language as tl

from fp4rl.formats.fp8 import HEAD_EXPONENT_FLOOR

# Whether a multiply and an add fuse depends on the code around them, and changes the last bit.
STABLE = {"enable_fp_fusion": False}

FP32_MAX = tl.constexpr(3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)
_HEAD_EXPONENT_FLOOR = tl.constexpr(HEAD_EXPONENT_FLOOR)


def cdiv(numerator: int, denominator: int) -> int:
    """Triton's own helper costs microseconds, at every launch."""
    return -(-numerator // denominator)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length() if at_least else 0


@triton.jit
def await_inputs(target: tl.constexpr) -> None:
    """Must come before the kernel's first access to memory. Then lets the next kernel start up."""
    if target.is_hopper:
        both: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(both, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def release_next(target: tl.constexpr) -> None:
    """Lets the next kernel start up before this one has waited for its own inputs."""
    if target.is_hopper:
        assembly: tl.constexpr = "griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(assembly, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def zeros(rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """An FP32 accumulator. tl.zeros refuses sizes that were read from a record's fields."""
    return tl.zeros([rows, columns], tl.float32)


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """|x| as integers. They order as the floats do, but their maximum keeps a NaN."""
    return as_bits(x) & 0x7FFFFFFF


@triton.jit
def round_e4m3(x: tl.tensor, is_hopper: tl.constexpr = True) -> tl.tensor:
    """The nearest E4M3 number, as FP32. To store it too, convert this result again: ptxas 12.8 miscompiles
    a conversion whose one result is both stored and widened."""
    if is_hopper:
        rounded = x.to(tl.float8e4nv).to(tl.float32)
    else:
        # For sm_89 Triton's conversion first truncates to FP16, and so misrounds what lies just above a tie.
        size = tl.where(tl.abs(x) > 448.0, 448.0, tl.abs(x))
        # Adding a number whose last place is the grid's spacing makes the FP32 adder do the rounding.
        shift = as_float(tl.maximum(as_bits(size) & 0x7F800000, (127 - 6) << 23)) * 2.0**20
        rounded = as_float(as_bits(size + shift - shift) | (as_bits(x) ^ magnitude_bits(x)))
    return rounded


@triton.jit
def e4m3_byte(x: tl.tensor) -> tl.tensor:
    """The byte of an E4M3 number, from its FP32 bits: ptxas 12.8 miscompiles regrouping a conversion's bytes."""
    bits = as_bits(x * 2.0**-120)
    return ((bits >> 24 & 0x80) | (bits >> 20 & 0x7F)).to(tl.uint16)


@triton.jit
def narrow_e4m3(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """E4M3 numbers for the pointer `like`, which is to int8 where Triton has no E4M3."""
    if like.dtype.element_ty == tl.int8:
        stored = tl.where(x != x, 0x7F, e4m3_byte(x)).to(tl.int8)
    else:
        stored = x.to(tl.float8e4nv)
    return stored


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    """To FP32. An int8 is the byte of an E4M3 number."""
    if stored.dtype == tl.int8:
        bits = stored.to(tl.int32)
        tiny = as_float((bits >> 7 << 31) | ((bits & 0x7F) << 20))
        wide = tl.where((bits & 0x7F) == 0x7F, float("nan"), tiny * 2.0**120)
    else:
        wide = stored.to(tl.float32)
    return wide


@triton.jit
def offset_gains(gains: tl.tensor, offset: tl.constexpr) -> tl.tensor:
    """Adding zero would cost an instruction, and turn -0 into 0."""
    if offset != 0:
        gains += offset
    return gains


@triton.jit
def pair_sum(x: tl.tensor) -> tl.tensor:
    """Row sums as a tree of neighbours. tl.sum's order follows the layout, which the compiler chooses."""
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
    return tl.reshape(x, [x.shape[0]])


@triton.jit
def pair_total(x: tl.tensor) -> tl.tensor:
    """The pair_sum of a whole tensor, as a scalar."""
    return tl.sum(pair_sum(tl.reshape(x, [1, x.numel])), 0)


@triton.jit
def covering_exponent(amax_bits: tl.tensor) -> tl.tensor:
    bits = as_bits(as_float(amax_bits) * (1.0 / 448.0))
    exponent = tl.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23)
    return tl.where(amax_bits >= 0x7F800000, 255, exponent)


@triton.jit
def cache_pointer(addresses: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(addresses).to(tl.pointer_type(dtype)), 16)


@triton.jit
def e8m0_value(exponent: tl.tensor) -> tl.tensor:
    special = (exponent == 0) | (exponent == 255)
    return as_float((exponent << 23) | tl.where(special, 0x400000, 0))


@triton.jit
def head_scale(magnitudes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A cache's power of two for each row of magnitude_bits(), and its inverse."""
    exponent = tl.maximum(covering_exponent(tl.max(magnitudes, 1, keep_dims=True)), _HEAD_EXPONENT_FLOOR)
    return e8m0_value(exponent), e8m0_value((254 - exponent) & 255)


@triton.jit
def encode_scale(amax: tl.tensor, peak: tl.constexpr) -> tl.tensor:
    scale = tl.minimum(tl.div_rn(tl.full(amax.shape, peak, tl.float32), amax), FP32_MAX)
    return tl.where(scale == 0, 1.0, scale)
