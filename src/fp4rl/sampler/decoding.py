"""Runs bursts of decoding steps on fixed buffers, as CUDA graphs where the backend allows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4rl.backends import PAGE_TOKENS, DecodeBatch, PagedCache
from fp4rl.models import Decoder, Pass
from fp4rl.nn.vocabulary import logprobs_at
from fp4rl.sampler.filters import keep_likeliest
from fp4rl.sampler.scheduler import Indices, pages_for
from fp4rl.sampler.settings import Sampling


class Burst(NamedTuple):
    """Several steps planned ahead, so that the host need not look between them."""

    tokens: Indices
    """[sequences]: the first step's inputs."""
    prefix_lengths: Indices
    page_table: NDArray[np.int32]
    positions: Indices
    """[steps, sequences], as are the rest."""
    slots: Indices
    uniforms: NDArray[np.float64]


class Decoded(NamedTuple):
    """[steps, sequences, ...]."""

    tokens: Indices
    logprobs: NDArray[np.float32]
    extras: dict[str, NDArray[np.generic]]
    """Those of a Response's routes, top_ids and top_logprobs that were asked for."""


def graph_batch_size(sequences: int) -> int:
    """16, 32, 64, 96, 128, 192, 256, 384, ...: few graphs, and little padding."""
    power = max(1 << (sequences - 1).bit_length(), 16)
    return power * 3 // 4 if power > 64 and sequences <= power * 3 // 4 else power


class DecodingRunner:
    def __init__(
        self,
        model: Decoder,
        cache: PagedCache,
        max_batch: int,
        record_routes: bool,
        graphs: bool,
        top_tokens: int,
    ) -> None:
        self.model, self.cache = model, cache
        self.uses_graphs = graphs and model.backend.supports_graphs and model.device.type == "cuda"
        self.burst_steps = PAGE_TOKENS if model.device.type == "cuda" else 1
        width = graph_batch_size(max_batch)
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=model.device)
        self._cursor = zeros(1)
        self._starts = zeros(2, width)
        self._plan = zeros(self.burst_steps, 3, width)
        self._page_table = zeros(width, pages_for(model.config.max_positions) + 2, dtype=torch.int32)
        output = functools.partial(zeros, self.burst_steps, width)
        self._outputs = {"tokens": output(), "logprobs": output(dtype=torch.float32)}
        if record_routes and (experts := model.config.experts):
            self._outputs["routes"] = output(len(experts.layers), experts.top_k, dtype=torch.int16)
        self._top_tokens = min(top_tokens, model.config.vocabulary)
        if top_tokens:
            self._outputs["top_ids"] = output(self._top_tokens, dtype=torch.int32)
            self._outputs["top_logprobs"] = output(self._top_tokens, dtype=torch.float32)
        self._graphs: dict[tuple[float, ...], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle() if self.uses_graphs else None

    def run(self, burst: Burst, sampling: Sampling) -> Decoded:
        steps, sequences = burst.positions.shape
        batch = graph_batch_size(sequences) if self.uses_graphs else sequences
        step = (
            self._replay(batch, sampling)
            if self.uses_graphs
            else functools.partial(self._step, batch, sampling)
        )
        self._load(burst, batch)
        for _ in range(steps):
            step()
        arrays = {name: output[:steps, :sequences].cpu().numpy() for name, output in self._outputs.items()}
        return Decoded(arrays.pop("tokens"), arrays.pop("logprobs"), arrays)

    def _load(self, burst: Burst, batch: int) -> None:
        """Padding rows are all zeros: token 0 at position 0, on the scratch page."""
        steps, sequences = burst.positions.shape

        def upload(target: Tensor, source: NDArray[np.generic], axis: int) -> None:
            padded = np.zeros(target.shape, source.dtype)
            padded.swapaxes(0, axis)[:sequences] = source.swapaxes(0, axis)
            target.copy_(torch.from_numpy(padded))

        upload(self._starts, np.stack([burst.tokens, burst.prefix_lengths]), 1)
        upload(
            self._plan[:steps],
            np.stack([burst.positions, burst.slots, burst.uniforms.view(np.int64)], axis=1),
            2,
        )
        upload(self._page_table[:batch, : burst.page_table.shape[1]], burst.page_table, 0)
        self._cursor.zero_()

    def _step(self, batch: int, sampling: Sampling) -> None:
        tokens, prefix_lengths = self._starts[:, :batch]
        positions, slots, uniform_bits = self._plan.index_select(0, self._cursor)[0, :, :batch]
        step = Pass(DecodeBatch(self._page_table[:batch], prefix_lengths, positions), self.cache, slots)
        logits = self.model.head.logits(self.model(tokens, step))
        temperature = self.model.effective_temperature(sampling.temperature or 1.0)
        chosen, logprobs = self._choose(logits, uniform_bits.view(torch.float64), sampling, temperature)
        results = {"tokens": chosen, "logprobs": logprobs}
        if "routes" in self._outputs:
            results["routes"] = step.routes.stacked().short()
        if self._top_tokens:
            ids = logits.topk(self._top_tokens).indices
            normalizer = self.model.backend.score(logits, chosen, temperature).log_normalizer
            results |= {
                "top_ids": ids.int(),
                "top_logprobs": logprobs_at(logits, ids, normalizer, temperature),
            }
        for name, result in results.items():
            self._outputs[name][:, :batch].index_copy_(0, self._cursor, result[None])
        tokens.copy_(chosen)
        self._cursor += 1

    def _choose(
        self, logits: Tensor, uniforms: Tensor, sampling: Sampling, temperature: float
    ) -> tuple[Tensor, Tensor]:
        backend = self.model.backend
        if sampling.temperature == 0:
            tokens = logits.argmax(-1)
            return tokens, backend.score(logits, tokens, temperature).logprobs
        return backend.sample(
            keep_likeliest(logits, temperature, sampling.top_k, sampling.top_p), uniforms, temperature
        )

    def _replay(self, batch: int, sampling: Sampling) -> Callable[[], None]:
        key = (batch, sampling.temperature, sampling.top_k, sampling.top_p)
        if key not in self._graphs:
            for buffer in (self._cursor, self._starts, self._plan, self._page_table):
                buffer.zero_()
            # A first step outside the graph compiles the kernels.
            self._step(batch, sampling)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool):
                self._step(batch, sampling)
            self._graphs[key] = graph
        return self._graphs[key].replay
