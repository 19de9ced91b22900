"""Device functions that several kernels share, and the launch option that keeps their bits stable."""

import triton
import triton.language as tl

# Whether a multiply and an add fuse depends on the code around them, and changes the last bit.
STABLE = {"enable_fp_fusion": False}

FP32_MAX = tl.constexpr(3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)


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
def e8m0_value(exponent: tl.tensor) -> tl.tensor:
    special = (exponent == 0) | (exponent == 255)
    return as_float((exponent << 23) | tl.where(special, 0x400000, 0))


@triton.jit
def encode_scale(amax: tl.tensor, peak: tl.constexpr) -> tl.tensor:
    scale = tl.minimum(tl.div_rn(tl.full(amax.shape, peak, tl.float32), amax), FP32_MAX)
    return tl.where(scale == 0, 1.0, scale)
