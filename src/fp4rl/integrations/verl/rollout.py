"""Our sampler as verl's rollout. It decodes in each learner's own process, so no weights are sent or copied."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

from fp4rl.errors import UsageError
from fp4rl.integrations.verl.dispatcher import Dispatcher, SamplingRequest
from fp4rl.integrations.verl.job import NAME
from fp4rl.policy import Policy
from fp4rl.sampler import Sampling, group_requests

# A call through Ray takes about a millisecond, in which the GPU waits. New requests wait for the slice's end.
_SLICE_SECONDS = 0.1


class Rollout(base.BaseRollout):
    _step = 0

    async def resume(self, tags: list[str]) -> None:
        """The sampler takes its cache when requests come."""

    async def release(self) -> None:
        """The sampler frees its cache when the last request ends."""

    async def update_weights(self, weights: Policy, global_steps: int | None = None, **_: Any) -> None:
        self._policy = weights
        if global_steps is not None:
            self._step = global_steps
        self._numbers: dict[int, int] = {}

    def _room_after(self, prompt: Sequence[int]) -> int:
        """As in verl's own rollouts, a response ends where the model's positions or max_model_len do."""
        positions = self._policy.model.config.max_positions
        positions = min(positions, self.config.max_model_len or positions)
        if len(prompt) >= positions:
            raise UsageError(
                f"a prompt has {len(prompt)} tokens, which leaves none of the {positions} positions for a response. "
                "Lower data.max_prompt_length, and set data.filter_overlong_prompts."
            )
        return positions - len(prompt)

    def advance(self, requests: Sequence[SamplingRequest]) -> dict[int, TokenOutput | str]:
        """Adds the requests, and decodes for a while. Returns, by number, the responses and refusals that are ready."""
        sampler = self._policy.sampler
        eos_ids = () if self.config.ignore_eos else self._policy.stop_ids
        ready: dict[int, TokenOutput | str] = {}
        for request in requests:
            stops = (*eos_ids, *request.stop_ids)
            seen = Counter({request.prompt_ids: request.place})
            # The streams of `fp4rl train`, whose steps count from 1.
            (seeded_request,) = group_requests(
                [request.prompt_ids], 1, self.config.seed, self._step + 1, seen
            )
            try:
                limit = min(request.max_tokens, self._room_after(request.prompt_ids))
                sampling = Sampling(limit, stops, request.temperature, request.top_p, request.top_k)
                self._numbers[sampler.add(seeded_request, sampling)] = request.number
            except UsageError as error:
                ready[request.number] = str(error)
        end = time.monotonic() + _SLICE_SECONDS
        while sampler.busy and time.monotonic() < end:
            for ticket, response in sampler.step().items():
                ready[self._numbers.pop(ticket)] = TokenOutput(
                    token_ids=response.token_ids.tolist(),
                    log_probs=response.sampler_logprobs.tolist(),
                    stop_reason="completed",
                    extra_fields={"global_steps": self._step},
                )
        return ready


class _RemoteRollout:
    """The Rollout inside one of verl's workers."""

    def __init__(self, worker: Any) -> None:
        self.worker = worker

    async def __call__(self, requests: Sequence[SamplingRequest]) -> Any:
        return await self.worker.__ray_call__.remote(_advance, requests)


def _advance(worker: Any, requests: Sequence[SamplingRequest]) -> Any:
    (rollout,) = (role.rollout for role in worker.worker_dict.values() if getattr(role, "rollout", None))
    return rollout.advance(requests)


class Replica(RolloutReplica):
    """All replicas share one dispatcher."""

    async def init_hybrid(self, worker_group: Any) -> None:
        self._group = worker_group
        await super().init_hybrid(worker_group)

    async def launch_servers(self) -> None:
        if not hasattr(self, "_group"):
            raise UsageError(
                f"the rollout {NAME!r} reads the actor's weights, so it can serve no other model."
            )
        name = f"{NAME}_{self._group.name_prefix}"
        config = self.config
        # Every open request is a call under way.
        options = {"name": name, "get_if_exists": True, "num_cpus": 0, "max_concurrency": 1 << 20}
        self._server_handle = (
            ray.remote(Dispatcher)
            .options(**options)
            .remote(
                list(map(_RemoteRollout, self._group.workers)), config.prompt_length, config.response_length
            )
        )
        self.servers = [self._server_handle]
        self._server_address = f"{name}_{self.replica_rank}"

    async def sleep(self) -> None:
        await self._server_handle.finish.remote()

    async def _nothing(self, **_: Any) -> None:
        """The sampler is always awake, and the actor's profiler sees it."""

    wake_up = start_profile = stop_profile = _nothing


base._ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.Rollout"
RolloutReplicaRegistry.register(NAME, lambda: Replica)
