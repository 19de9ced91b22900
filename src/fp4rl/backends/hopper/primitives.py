"""Device functions that several kernels share, and the launch option that keeps their bits stable."""

import triton
import triton.language as tl

# Whether a multiply and an add fuse depends on the code around them, and changes the last bit.
STABLE = {"enable_fp_fusion": False}

# For kernels that call await_inputs(): they may start while the kernel before them is still running.
OVERLAPPED = STABLE | {"launch_pdl": True}

FP32_MAX = tl.constexpr(3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)


def cdiv(numerator: int, denominator: int) -> int:
    """Triton's own helper costs microseconds, at every launch."""
    return -(-numerator // denominator)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length() if at_least else 0


@triton.jit
def await_inputs() -> None:
    """Must come before the kernel's first access to memory. Then lets the next kernel start up."""
    both: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
    tl.inline_asm_elementwise(both, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def round_e4m3(x: tl.tensor) -> tl.tensor:
    """The nearest E4M3 number, as FP32. To store it too, convert this result again: ptxas 12.8 miscompiles
    a conversion whose one result is both stored and widened."""
    return x.to(tl.float8e4nv).to(tl.float32)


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
