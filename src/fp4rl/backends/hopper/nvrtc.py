"""Compiling and launching CUDA C++ at run time. CUDA builds of torch bring NVRTC, so no toolkit is needed."""

import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp4rl.errors import Fp4rlError


@functools.cache
def is_available() -> bool:
    return all(importlib.util.find_spec(name) is not None for name in ("cuda", "cuda.bindings"))


@functools.cache
def can_run(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0) and is_available()


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if int(status):
        raise Fp4rlError(f"a CUDA call failed: {status!r}")
    return values[0] if values else None


def compile_for_hopper(source: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    from cuda.bindings import nvrtc

    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    options = [b"--gpu-architecture=sm_90a", b"--std=c++17"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
    _checked(nvrtc.nvrtcGetProgramLog(program, log))
    if int(status):
        raise Fp4rlError(f"NVRTC could not compile a kernel: {log.decode()}")
    cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return cubin, log.decode().strip("\0")


class Kernel:
    """One function, loaded on the current device."""

    def __init__(self, source: str, name: str, threads: int, shared_bytes: int) -> None:
        from cuda.bindings import driver

        self.driver, self.threads, self.shared_bytes = driver, threads, shared_bytes
        module = _checked(driver.cuModuleLoadData(compile_for_hopper(source)[0]))
        self.function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))

    def launch(
        self, grid: tuple[int, int], tensors: Sequence[Tensor | None], integers: Sequence[int]
    ) -> None:
        """On torch's current stream. The function takes the pointers, then the 32-bit integers."""
        values = (*(0 if tensor is None else tensor.data_ptr() for tensor in tensors), *integers)
        types = (ctypes.c_void_p,) * len(tensors) + (ctypes.c_int,) * len(integers)
        stream = torch.cuda.current_stream().cuda_stream
        shape = (*grid, 1, self.threads, 1, 1)
        _checked(
            self.driver.cuLaunchKernel(self.function, *shape, self.shared_bytes, stream, (values, types), 0)
        )
