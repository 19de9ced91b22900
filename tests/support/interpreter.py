"""Makes Triton's interpreter round as the hardware does.

As shipped it truncates to BF16, misrounds E4M3, and multiplies BF16 bit patterns as integers in tl.dot.
"""

import functools
import inspect
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.support.assembly import run_assembly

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
    if target == tl.float8e4nv and builder.arch == "sm89":
        # Triton's code for that card truncates to FP16 first.
        data = (np.array(data, dtype=np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32)
    wide = torch.from_numpy(np.array(data, dtype=np.float32))
    wide = wide.clamp(-448, 448) if target == tl.float8e4nv else wide
    return interpreter.TensorHandle(wide.to(real).view(integer).numpy().view(unsigned), target)


def _operand(handle):
    """Tensor cores read only the upper 19 bits of an FP32 number."""
    bits = np.array(_widened(handle), dtype=np.float32).view(np.uint32) & 0xFFFFE000
    return bits.view(np.float32).astype(np.float64)


def _dot(builder, a, b, start, *options):
    """A chain of steps over 32 bytes of depth, each rounded to FP32, so that a tile's depth changes no bit."""
    left, right, sums = _operand(a), _operand(b), start.data
    step = 32 // a.data.itemsize
    for k in range(0, len(right), step):
        sums = (left[:, k : k + step] @ right[k : k + step] + sums).astype(np.float32)
    return interpreter.TensorHandle(sums, start.dtype.scalar)


def _bf16_constant(builder, value):
    return _cast(builder, builder.get_fp32(value), tl.bfloat16)


def _descriptor_add(builder, kind, descriptor, value, indices):
    # The number of cache options depends on the version.
    options = [None] * (len(inspect.signature(builder.create_descriptor_load).parameters) - 2)
    total = builder.create_descriptor_load(descriptor, indices, *options).data + value.data
    builder.create_descriptor_store(descriptor, interpreter.TensorHandle(total, value.dtype), indices)


def _atomic(
    builder, op, pointer, value, mask, *options, run=interpreter.InterpreterBuilder.create_atomic_rmw
):
    """A comparison of two scalars gives an integer, which Triton 3.9 does not take as a mask."""
    return run(
        builder, op, pointer, value, interpreter.TensorHandle(mask.data.astype(bool), tl.int1), *options
    )


def _inline_asm(builder, asm, constraints, arguments, types, *options):
    """Waits and prefetches do nothing. Each of the elements that a register packs is computed in its lowest bits."""
    result = builder.get_int32(0)
    if arguments and "prefetch" not in asm:
        dtype = types[0].scalar
        words = run_assembly(asm, [argument.data.astype(np.uint32) for argument in arguments])
        result = interpreter.TensorHandle(words.astype(interpreter._get_np_dtype(dtype)), dtype)
    return SimpleNamespace(get_result=lambda index: result)


def _launch(self, *arguments, run=interpreter.GridExecutor.__call__, **options):
    interpreter.interpreter_builder.arch = options.get("arch")
    return run(self, *arguments, **options)


def _untyped_tuple(self, values, type=None, make=tl.tuple.__init__):
    if type is None:
        self.values = list(values)
    else:
        make(self, values, type)


_BLOCK_FIELDS, _TENSOR_FIELDS = {}, {}


def _block_type(self, element, shape, make=tl.block_type.__init__):
    key = (element.name, *map(int, shape))
    if key not in _BLOCK_FIELDS:
        make(self, element, shape)
        _BLOCK_FIELDS[key] = vars(self)
    self.__dict__ = _BLOCK_FIELDS[key]


def _tensor(self, handle, type, make=tl.tensor.__init__):
    if type.name not in _TENSOR_FIELDS:
        make(self, None, type)
        _TENSOR_FIELDS[type.name] = vars(self)
    self.__dict__ = _TENSOR_FIELDS[type.name].copy()
    self.handle = handle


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
    # Every operation would check its result's shape and work out its fields again.
    tl.block_type.__init__ = _block_type
    tl.tensor.__init__ = _tensor


@functools.cache
def repair_interpreter():
    builder = interpreter.InterpreterBuilder
    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.create_dot = _dot
    builder.create_inline_asm = _inline_asm
    builder.get_bf16 = _bf16_constant
    builder.create_descriptor_reduce = _descriptor_add
    builder.create_atomic_rmw = _atomic
    interpreter.GridExecutor.__call__ = _launch
    np.seterr(all="ignore")
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        # NumPy 2.4 no longer turns a one-element array into a number.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
    _skip_wasted_work()
