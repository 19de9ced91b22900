"""A producer that lets the next kernel start long before it writes, so that a missing wait always shows."""

import triton
import triton.language as tl


@triton.jit
def _late_copy_kernel(source, out, width: tl.constexpr):
    release_and_sleep: tl.constexpr = "griddepcontrol.launch_dependents; nanosleep.u32 500000; // $0"
    tl.inline_asm_elementwise(release_and_sleep, "=r", [], tl.int32, is_pure=False, pack=1)
    places = tl.program_id(0) * width + tl.arange(0, width)
    tl.store(out + places, tl.load(source + places))


def late_copy(source, out):
    _late_copy_kernel[(len(out),)](source, out, out.shape[1])
