"""Sampling split among ranks."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import safetensors.numpy

from fp4rl.policy.ranks.world import World
from fp4rl.response import Response
from fp4rl.sampler import Request, Sampler, Sampling


def _packed(responses: Sequence[Response]) -> bytes:
    arrays: dict[str, np.ndarray] = {
        "ends": np.cumsum(list(map(len, responses)), dtype=np.int64),
        "finished": np.array([response.finished for response in responses], dtype=np.uint8),
        "ids": np.concatenate([np.zeros(0, np.int32), *(r.token_ids for r in responses)], dtype=np.int32),
        "logprobs": np.concatenate([np.zeros(0, np.float32), *(r.sampler_logprobs for r in responses)]),
    }
    return safetensors.numpy.save(arrays)


def _unpacked(data: bytes) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    arrays = safetensors.numpy.load(data)
    ids, logprobs = (np.split(arrays[name], arrays["ends"]) for name in ("ids", "logprobs"))
    for index, finished in enumerate(arrays["finished"]):
        yield ids[index].astype(np.int64), logprobs[index], bool(finished)


class SharedSampler:
    """Each rank samples whole groups, and gets everyone's tokens. Routes and top tokens stay where they are."""

    def __init__(self, sampler: Sampler, world: World, group_size: int) -> None:
        self.sampler, self.world, self.group_size = sampler, world, group_size

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None] | None = None
    ) -> list[Response]:
        share = self.world.share(len(requests), self.group_size)
        own = self.sampler.generate(requests[share.start : share.stop], sampling, progress)
        if not self.world.is_distributed:
            return own
        everyones = [
            parts for data in self.world.gather_bytes(_packed(own), "samples") for parts in _unpacked(data)
        ]
        responses = [
            Response(request.prompt_ids, *parts, is_remote=True)
            for request, parts in zip(requests, everyones, strict=True)
        ]
        responses[share.start : share.stop] = own
        return responses
