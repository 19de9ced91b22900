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


@functools.lru_cache(1)
def compile_for_hopper(source: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log. The last is kept, for a source with several functions."""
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

    def __init__(
        self, source: str, name: str, threads: int, shared_bytes: int, overlapped: bool = False
    ) -> None:
        """An `overlapped` one may start before the last kernel has ended, and waits for it by itself."""
        from cuda.bindings import driver

        self.overlapped, self._config = overlapped, functools.lru_cache(256)(self._new_config)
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
        config = self._config(grid, torch.cuda.current_stream().cuda_stream)
        _checked(self.driver.cuLaunchKernelEx(config, self.function, (values, types), 0))

    def _new_config(self, grid: tuple[int, int], stream: int) -> Any:
        config, overlap = self.driver.CUlaunchConfig(), self.driver.CUlaunchAttribute()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes, config.hStream = self.shared_bytes, self.driver.CUstream(stream)
        overlap.id = self.driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = int(self.overlapped)
        config.attrs, config.numAttrs = [overlap], 1
        return config
