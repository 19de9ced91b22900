"""A cache that fills the card must fit in torch's default allocator too, whose segments have fixed sizes."""

import os
import subprocess
import sys

import pytest
import torch

from fp4rl.policy.estimate import GIB
from fp4rl.sampler import Sampler, Sampling, group_requests
from tests.support.models import random_decoder

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
SHARE = 12 * GIB
# Six fill the share. Each has room for one of the model's eight layers of cache, but not for two.
SEGMENT = 1900 << 20
KEPT = 64 << 20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device=GPU)


@pytest.fixture
def sampler():
    """In a process that may take SHARE more of the card."""
    sizes = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8}
    model = random_decoder("bf16", device=GPU, max_position_embeddings=4096, **sizes)
    sampler = Sampler(model, speculate="off")
    torch.cuda.empty_cache()
    before = torch.cuda.get_per_process_memory_fraction(GPU)
    allowed = torch.cuda.memory_reserved(GPU) + SHARE
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(GPU)[1], GPU)
    yield sampler
    sampler.cache.release()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(before, GPU)


@pytest.mark.parametrize(("in_use", "least_cache"), [(0, 8 * GIB), (5, GIB)])
def test_the_cache_fits_among_the_segments_of_earlier_work(sampler, in_use, least_cache):
    kept, passing = [], []
    for segment in range(6):
        allocate(SEGMENT)
        (kept if segment < in_use else passing).append(allocate(KEPT))
        passing.append(allocate(SEGMENT - KEPT))
    passing.clear()

    # Together they could use 15 GiB.
    tickets = [sampler.add(request, Sampling(4000)) for request in group_requests([(7, 8)], 256, 0, 0)]
    sampler.step()
    assert sampler.cache.held_bytes > least_cache
    assert all(sampler.so_far(ticket) is not None for ticket in tickets)


@pytest.mark.parametrize("is_expandable", [False, True])
def test_only_fixed_segments_strand_memory(is_expandable):
    program = (
        "import torch; from fp4rl.backends.memory import stranded_bytes; "
        "tensors = [torch.empty(size, device='cuda') for size in (1, 1 << 20)]; "
        "print(stranded_bytes(tensors[0].device))"
    )
    environment = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    environment["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{is_expandable}"
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=120)
    assert (int(printed) == 0) == is_expandable
