"""Capturing CUDA graphs."""

import contextlib
import gc
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def capturing(beside: torch.cuda.CUDAGraph | None = None) -> Iterator[torch.cuda.CUDAGraph]:
    """Records the block's kernels in a new graph, which shares its pool of memory with the one `beside` it."""
    graph = torch.cuda.CUDAGraph()
    # Collecting garbage could free another graph, and that would spoil the capture.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, pool=None if beside is None else beside.pool()):
            yield graph
    finally:
        if was_collecting:
            gc.enable()
