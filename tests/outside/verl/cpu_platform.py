"""verl has no CPU platform. VERL_USE_EXTERNAL_MODULES loads this one into each of its processes."""

import contextlib

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform


class NoCard:
    """Stands in for torch.cuda, whose memory and streams verl asks about."""

    get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)

    def get_device_name(self, *_):
        return "CPU"

    def mem_get_info(self, *_):
        return 1 << 34, 1 << 34

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: 0


@PlatformRegistry.register("cpu")
class CpuPlatform(PlatformCUDA):
    device_name = vendor_name = "cpu"
    device_module = NoCard()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, _):
        return contextlib.nullcontext()

    def _nothing(self, *_):
        pass

    set_device = synchronize = empty_cache = set_allocator_settings = _nothing


set_platform(CpuPlatform())
