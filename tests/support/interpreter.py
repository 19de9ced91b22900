"""Makes Triton's interpreter round as the hardware does.

As shipped it truncates to BF16, misrounds E4M3, and multiplies BF16 bit patterns as integers in tl.dot.
"""

import functools
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_NARROW = {
    tl.bfloat16: (torch.bfloat16, torch.int16, np.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.int8, np.uint8),
}


def _widened(handle):
    if handle.dtype.scalar not in _NARROW:
        return handle.data
    real, integer, _ = _NARROW[handle.dtype.scalar]
    return torch.from_numpy(np.array(handle.data)).view(integer).view(real).float().numpy()


def _cast(builder, source, target, rounding=None):
    data, target = _widened(source), target.scalar
    if target not in _NARROW:
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(target)), target)
    real, integer, unsigned = _NARROW[target]
    wide = torch.from_numpy(np.array(data, dtype=np.float32))
    wide = wide.clamp(-448, 448) if target == tl.float8e4nv else wide
    return interpreter.TensorHandle(wide.to(real).view(integer).numpy().view(unsigned), target)


def _dot(builder, a, b, start, *options):
    sums = _widened(a).astype(np.float64) @ _widened(b).astype(np.float64) + start.data
    return interpreter.TensorHandle(sums.astype(np.float32), start.dtype.scalar)


def _bf16_constant(builder, value):
    return _cast(builder, builder.get_fp32(value), tl.bfloat16)


def _descriptor_add(builder, kind, descriptor, value, indices):
    total = builder.create_descriptor_load(descriptor, indices, None, None).data + value.data
    builder.create_descriptor_store(descriptor, interpreter.TensorHandle(total, value.dtype), indices)


def _inline_asm(builder, asm, constraints, arguments, *options):
    """Waits and prefetches do nothing here. The one assembly that computes widens pairs of E4M3 bytes."""
    result = builder.get_int32(0)
    if "bf16x2" in asm:
        chosen = (arguments[0].data >> (8 if "shr" in asm else 0)).astype(np.uint8)
        result = _cast(builder, interpreter.TensorHandle(chosen, tl.float8e4nv), tl.bfloat16)
    return SimpleNamespace(get_result=lambda index: result)


def _untyped_tuple(self, values, type=None, make=tl.tuple.__init__):
    if type is None:
        self.values = list(values)
    else:
        make(self, values, type)


def _skip_wasted_work():
    """Bookkeeping that changes no result, and takes most of the interpreter's time."""
    # The language would be patched again at every call of a device function.
    interpreter._patch_lang(tl.sum.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    # Outside debug mode, each overflow check is computed and then thrown away.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda of: (
        np.dtype(np.uint64) if of.scalar.is_ptr() else numpy_type(of.scalar)
    )
    # Every tensor's shape is a tuple, whose own type is rarely read.
    tl.tuple.__init__ = _untyped_tuple
    tl.tuple.type = functools.cached_property(lambda self: tl.core._type_for_tuple_values(self.values))
    tl.tuple.type.__set_name__(tl.tuple, "type")


@functools.cache
def repair_interpreter():
    builder = interpreter.InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.create_dot = _dot
    builder.create_inline_asm = _inline_asm
    builder.get_bf16 = _bf16_constant
    builder.create_descriptor_reduce = _descriptor_add
    np.seterr(all="ignore")
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        # NumPy 2.4 no longer turns a one-element array into a number.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
    _skip_wasted_work()
