"""Runs bursts of decoding steps on fixed buffers, as CUDA graphs where the backend allows."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4rl.backends import PAGE_TOKENS, DecodeBatch, PagedCache
from fp4rl.models import Decoder, Pass
from fp4rl.models.files.static_scales import static_amax
from fp4rl.nn.vocabulary import logprobs_at
from fp4rl.sampler.choosing import RowSettings, choose_tokens
from fp4rl.sampler.scheduler import Indices, slots_at
from fp4rl.sampler.sequence import Draft, pages_for
from fp4rl.sampler.settings import Sampling, stream_uniforms

_MOST_GRAPHS = 64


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

    @classmethod
    def of(cls, running: Sequence[Draft], page_table: NDArray[np.int32], steps: int) -> "Burst":
        tokens = np.array([draft.inputs[-1] for draft in running], np.int64)
        prefix_lengths = np.array([len(draft.prefix.tokens) for draft in running], np.int64)
        numbers = np.array([draft.generated for draft in running]) + np.arange(steps)[:, None]
        slots = slots_at(page_table, prefix_lengths + -prefix_lengths % PAGE_TOKENS + numbers)
        uniforms = stream_uniforms(np.array([draft.request.stream for draft in running], np.uint64), numbers)
        return cls(tokens, prefix_lengths, page_table, prefix_lengths + numbers, slots, uniforms)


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
        self._settings = zeros(3, width, dtype=torch.float64) + 1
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
        self._graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}
        self._addresses: list[int] = []
        self._samplings: list[Sampling] = []
        self._rules: tuple[int, ...] = ()
        self._single: float | None = None

    def follow_weights(self) -> None:
        """A graph's replay calls no layer, so outdated weights are refreshed here, and moved ones noticed."""
        held = [part for _, layer in self.model.quantized_layers() for part in layer.quantized_weight()]
        read = (*held, *static_amax(self.model).values(), *self.model.parameters(), *self.model.buffers())
        addresses = [tensor.data_ptr() for tensor in (*read, self.model.key_means) if tensor is not None]
        if addresses != self._addresses:
            self._graphs, self._addresses = {}, addresses

    def run(self, burst: Burst, sampling: Sampling | Sequence[Sampling]) -> Decoded:
        steps, sequences = burst.positions.shape
        batch = graph_batch_size(sequences) if self.uses_graphs else sequences
        samplings = [sampling] * sequences if isinstance(sampling, Sampling) else sampling
        if samplings != self._samplings:
            values, self._rules = RowSettings.of(samplings, self.model.effective_temperature(1.0))
            self._settings[:, :sequences].copy_(torch.from_numpy(values))
            # Backends that were written for a single temperature still get one where they can.
            self._single = float(values[0, 0]) if (values[0] == values[0, 0]).all() else None
        self._samplings = list(samplings)
        step = self._replay(batch) if self.uses_graphs else lambda: self._step(batch, self._single)
        self._load(burst, batch)
        for _ in range(steps):
            step()
        arrays = {
            name: out[:steps, :sequences].to("cpu", copy=True).numpy() for name, out in self._outputs.items()
        }
        return Decoded(arrays.pop("tokens"), arrays.pop("logprobs"), arrays)

    def _load(self, burst: Burst, batch: int) -> None:
        """Padding rows are all zeros: token 0 at position 0, on the scratch page."""
        steps, sequences = burst.positions.shape

        def upload(target: Tensor, source: NDArray[np.generic], axis: int) -> None:
            padded = np.zeros(target.shape, source.dtype)
            padded.swapaxes(0, axis)[:sequences] = source.swapaxes(0, axis)
            target.copy_(torch.from_numpy(padded))

        upload(self._starts, np.stack([burst.tokens, burst.prefix_lengths]), 1)
        plan = np.stack([burst.positions, burst.slots, burst.uniforms.view(np.int64)], axis=1)
        upload(self._plan[:steps], plan, 2)
        upload(self._page_table[:batch, : burst.page_table.shape[1]], burst.page_table, 0)
        self._cursor.zero_()

    def _step(self, batch: int, single: float | None = None) -> None:
        tokens, prefix_lengths = self._starts[:, :batch]
        positions, slots, uniform_bits = self._plan.index_select(0, self._cursor)[0, :, :batch]
        step = Pass(DecodeBatch(self._page_table[:batch], prefix_lengths, positions), self.cache, slots)
        logits = self.model.head.logits(self.model(tokens, step))
        temperatures, top_p, rule = self._settings[:, :batch]
        temperature, backend = single or temperatures, self.model.backend
        uniforms = uniform_bits.view(torch.float64)
        chosen, logprobs = choose_tokens(backend, logits, uniforms, (temperature, top_p, rule), self._rules)
        results = {"tokens": chosen, "logprobs": logprobs}
        if "routes" in self._outputs:
            results["routes"] = step.routes.stacked().short()
        if self._top_tokens:
            ids = logits.topk(self._top_tokens).indices
            normalizer = backend.score(logits, chosen, temperature).log_normalizer
            results["top_ids"] = ids.int()
            results["top_logprobs"] = logprobs_at(logits, ids, normalizer, temperature)
        for name, result in results.items():
            self._outputs[name][:, :batch].index_copy_(0, self._cursor, result[None])
        tokens.copy_(chosen)
        self._cursor += 1

    def _replay(self, batch: int) -> Callable[[], None]:
        key = (batch, *self._rules)
        if key not in self._graphs:
            for buffer in (self._cursor, self._starts, self._plan, self._page_table):
                buffer.zero_()
            # A first step outside the graph compiles the kernels.
            self._step(batch)
            graph, oldest = torch.cuda.CUDAGraph(), next(iter(self._graphs), key)
            with torch.cuda.graph(graph, pool=self._graphs[oldest].pool() if self._graphs else None):
                self._step(batch)
            self._graphs[key] = graph
            if len(self._graphs) > _MOST_GRAPHS:
                del self._graphs[oldest]
        return self._graphs[key].replay
