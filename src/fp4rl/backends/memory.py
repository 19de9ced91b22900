"""How much memory a device has to spare."""

import os

import torch


def free_bytes(device: torch.device) -> int:
    """On a GPU, counts what torch has cached but is not using. On a CPU, a fixed quarter of the RAM."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
