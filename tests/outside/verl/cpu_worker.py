"""An external_lib for CPU ranks, which each worker imports before it builds an engine."""

import os

import torch.distributed as dist
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

# verl's own backend string would name the CPU twice.
if "WG_PREFIX" in os.environ and not dist.is_initialized():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=os.environ["DIST_INIT_METHOD"], rank=rank, world_size=size)

EngineRegistry.register("language_model", "fsdp2", "cpu")(FSDPEngineWithLMHead)
