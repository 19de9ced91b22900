"""Samples responses. Its log-probs always come from its own decoding."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from fp4rl.backends import PAGE_TOKENS
from fp4rl.backends.memory import free_bytes
from fp4rl.errors import UsageError, require
from fp4rl.models import Decoder
from fp4rl.runs import Response
from fp4rl.sampler.decoding import Burst, Decoded, DecodingRunner
from fp4rl.sampler.prefill import prefill
from fp4rl.sampler.scheduler import Indices, Scheduler
from fp4rl.sampler.settings import Request, Sampling, stream_uniforms

# Left free beside the cache, for a prefill's activations and the graphs.
_WORKING_BYTES = 3 << 30


class _Transcripts:
    """What all responses have produced so far."""

    def __init__(self, requests: Sequence[Request], sampling: Sampling) -> None:
        self.requests, self.sampling = requests, sampling
        self.streams = np.array([request.stream for request in requests], dtype=np.uint64)
        self.inputs = np.zeros((len(requests), sampling.max_new_tokens + 1), dtype=np.int64)
        self.inputs[:, 0] = [request.prompt_ids[-1] for request in requests]
        self.logprobs = np.zeros((len(requests), sampling.max_new_tokens), dtype=np.float32)
        self.finished = np.zeros(len(requests), dtype=bool)
        self.extras: dict[str, np.ndarray] = {}

    def plan(self, scheduler: Scheduler, running: Indices, steps: int) -> Burst:
        generated = scheduler.generated[running]
        numbers = generated + np.arange(steps)[:, None]
        return Burst(
            tokens=self.inputs[running, generated],
            prefix_lengths=scheduler.prefix_lengths[running],
            page_table=scheduler.page_table[running, : scheduler.held[running].max()],
            positions=scheduler.prefix_lengths[running] + numbers,
            slots=scheduler.own_slots(running, numbers),
            uniforms=stream_uniforms(self.streams[running], numbers),
        )

    def record(self, scheduler: Scheduler, running: Indices, decoded: Decoded) -> list[int]:
        """Keeps each response's tokens up to its first EOS, and returns the responses that have ended."""
        steps = len(decoded.tokens)
        numbers = scheduler.generated[running] + np.arange(steps)[:, None]
        self.inputs[running, numbers + 1] = decoded.tokens
        self.logprobs[running, numbers] = decoded.logprobs
        for name, values in decoded.extras.items():
            if name not in self.extras:
                self.extras[name] = np.zeros((*self.logprobs.shape, *values.shape[2:]), dtype=values.dtype)
            self.extras[name][running, numbers] = values
        stops = np.isin(decoded.tokens, self.sampling.stop_ids)
        self.finished[running] = stops.any(0)
        scheduler.generated[running] += np.where(self.finished[running], stops.argmax(0) + 1, steps)
        ended = self.finished[running] | (scheduler.generated[running] == self.sampling.max_new_tokens)
        return list(running[ended].tolist())

    def response(self, scheduler: Scheduler, index: int, weight_version: int) -> Response:
        length, prefix_routes = scheduler.generated[index], scheduler.prefixes[index].routes
        extras: dict[str, Any] = {name: values[index, :length] for name, values in self.extras.items()}
        if prefix_routes is not None:
            extras["routes"] = np.concatenate([prefix_routes, extras["routes"]])
        return Response(
            prompt_ids=self.requests[index].prompt_ids,
            token_ids=self.inputs[index, 1 : length + 1].copy(),
            sampler_logprobs=self.logprobs[index, :length].copy(),
            finished=bool(self.finished[index]),
            weight_version=weight_version,
            **extras,
        )


class Generator(Protocol):
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None] | None = None
    ) -> list[Response]: ...


class Sampler:
    """In exact mode a response depends on its request alone: not on the batch, the cache's size or the order."""

    def __init__(
        self,
        model: Decoder,
        max_batch: int = 256,
        cache_tokens: int | None = None,
        record_routes: bool = False,
        graphs: bool = True,
        top_tokens: int = 0,
    ) -> None:
        """`cache_tokens` defaults to what the requests can use, within the memory that is free."""
        require(max_batch >= 1, "max_batch", max_batch, "be at least 1")
        self.model, self.max_batch, self.cache_tokens = model, max_batch, cache_tokens
        self.record_routes = record_routes and model.config.experts is not None
        self.cache = model.new_cache()
        self.runner = DecodingRunner(model, self.cache, max_batch, self.record_routes, graphs, top_tokens)
        self.preemptions = 0
        """How often the last call ran out of cache."""

    @torch.no_grad()
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None] | None = None
    ) -> list[Response]:
        """One response for each request, in order. `progress` is told how many have just ended."""
        if not requests:
            return []
        self._check(requests, sampling)
        scheduler = Scheduler(requests, sampling.max_new_tokens, self.max_batch)
        transcripts = _Transcripts(requests, sampling)
        pages = self._cache_pages(scheduler)
        scheduler.give_pages(pages)
        self.cache.allocate(pages)
        try:
            while scheduler.waiting or scheduler.running:
                prefill(
                    self.model,
                    self.cache,
                    scheduler,
                    scheduler.admit(),
                    transcripts.inputs,
                    self.record_routes,
                )
                left = sampling.max_new_tokens - int(scheduler.generated[scheduler.running].max())
                steps = min(self.runner.burst_steps, left)
                running = scheduler.reserve(steps)
                decoded = self.runner.run(transcripts.plan(scheduler, running, steps), sampling)
                ended = transcripts.record(scheduler, running, decoded)
                scheduler.retire(ended)
                if progress and ended:
                    progress(len(ended))
        finally:
            self.cache.release()
        self.preemptions = scheduler.preemptions
        return [transcripts.response(scheduler, index, self.model.version) for index in range(len(requests))]

    def _check(self, requests: Sequence[Request], sampling: Sampling) -> None:
        config = self.model.config
        room = config.max_positions - sampling.max_new_tokens
        for prompt in {request.prompt_ids for request in requests}:
            rule = f"be from 1 to {room}: the model's {config.max_positions} positions less max_new_tokens"
            require(0 < len(prompt) <= room, "a prompt's length", len(prompt), rule)
            for token in (min(prompt), max(prompt)):
                require(
                    0 <= token < config.vocabulary,
                    "a prompt's token",
                    token,
                    f"be an id below {config.vocabulary}",
                )

    def _cache_pages(self, scheduler: Scheduler) -> int:
        if self.cache_tokens is None:
            free = free_bytes(self.model.device)
            available = max(free - _WORKING_BYTES, free // 2) // self.cache.page_bytes
            source, fix = "free memory", "Lower --max-new-tokens, or use --kv-cache fp8."
        else:
            available, source, fix = 1 + self.cache_tokens // PAGE_TOKENS, "cache_tokens", "Raise it."
        if available < scheduler.least_pages:
            raise UsageError(
                f"{source} holds a cache of {max(available - 1, 0) * PAGE_TOKENS} tokens, but the longest response "
                f"needs {(scheduler.least_pages - 1) * PAGE_TOKENS}. {fix}"
            )
        return min(available, scheduler.most_pages)
