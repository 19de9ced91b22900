"""A rollout split among ranks: each samples and scores whole groups, and gets everyone's results."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import safetensors.numpy
import torch

from fp4rl.learner import Scores
from fp4rl.policy.batch import Batch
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
    ids = np.split(arrays["ids"], arrays["ends"])
    logprobs = np.split(arrays["logprobs"], arrays["ends"])
    for index, finished in enumerate(arrays["finished"]):
        yield ids[index].astype(np.int64), logprobs[index], bool(finished)


def generate_on_all_ranks(
    sampler: Sampler,
    world: World,
    requests: Sequence[Request],
    sampling: Sampling,
    group_size: int,
    progress: Callable[[int], None] | None = None,
) -> list[Response]:
    """Routes, top tokens and cut-offs stay on the rank that sampled them."""
    share = world.share(len(requests), group_size)
    own = sampler.generate(requests[share.start : share.stop], sampling, progress)
    if not world.is_distributed:
        return own
    everyones = [parts for data in world.gather_bytes(_packed(own), "samples") for parts in _unpacked(data)]
    responses = [
        Response(request.prompt_ids, *parts, is_remote=True)
        for request, parts in zip(requests, everyones, strict=True)
    ]
    responses[share.start : share.stop] = own
    return responses


def pooled_scores(own: Scores, batch: Batch, world: World) -> Scores:
    """All ranks' scores of the whole batch. The loss stays this rank's part."""
    if not world.is_distributed:
        return own
    scored = [part for part in (own.logprobs, own.entropy, own.divergence) if part is not None]
    placed = own.logprobs.new_zeros(len(scored), *batch.sampled.shape)
    placed[:, batch.own(range(len(batch))), : own.logprobs.shape[1]] = torch.stack(scored)
    world.sum(placed, "scores")
    own_flips = None if own.flipped is None else own.flipped.tolist()
    counts = world.each(lambda: (own.micro_batches, own_flips))
    flips = [flipped for _, flipped in counts if flipped is not None]
    return Scores(
        logprobs=placed[0],
        entropy=placed[1],
        loss=own.loss,
        micro_batches=sum(micro_batches for micro_batches, _ in counts),
        flipped=torch.tensor(flips).sum(0) if flips else None,
        divergence=None if own.divergence is None else placed[2],
    )
