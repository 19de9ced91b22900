"""How much memory a device has to spare."""

import gc
import os

import torch

# Above what a process holds outside torch's allocator, and below any run's needs.
_FOREIGN_BYTES = 4 << 30


def total_bytes(device: torch.device) -> int:
    """What this process may use of a GPU. torch.cuda.set_per_process_memory_fraction() lowers it."""
    return int(torch.cuda.mem_get_info(device)[1] * torch.cuda.get_per_process_memory_fraction(device))


def free_bytes(device: torch.device) -> int:
    """On a GPU, counts what torch has cached but is not using. On a CPU, a fixed quarter of the RAM."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    ours = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(ours, total_bytes(device)) - torch.cuda.memory_allocated(device)


def stranded_bytes(device: torch.device) -> int:
    """The part of free_bytes() in segments that also hold a tensor, which torch cannot return or join.

    It is 0 with expandable segments, which the command line uses but a caller's own process may not.
    """
    if device.type != "cuda":
        return 0
    return int(torch.cuda.memory_stats(device)["inactive_split_bytes.all.current"])


def return_unused_memory() -> None:
    """To the driver. It collects garbage first, because a dropped model refers to itself."""
    gc.collect()
    torch.cuda.empty_cache()


def is_shared(device: torch.device) -> bool:
    """Whether another process holds memory on this GPU, and so may be slowing it."""
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device) > _FOREIGN_BYTES
