"""Runs bursts of decoding steps on fixed buffers, as CUDA graphs where the backend allows."""

import functools
from collections.abc import Sequence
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
from fp4rl.sampler.sequence import Outputs, SequenceState, pages_for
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
    def of(cls, running: Sequence[SequenceState], page_table: NDArray[np.int32], steps: int) -> "Burst":
        tokens = np.array([sequence.inputs[-1] for sequence in running], np.int64)
        prefix_lengths = np.array([len(sequence.prefix.tokens) for sequence in running], np.int64)
        generated = np.array([sequence.generated for sequence in running], np.int64)
        streams = np.array([sequence.request.stream for sequence in running], np.uint64)
        # Each step adds one token. Positions, slots and random numbers all follow from its place in the response.
        numbers = generated + np.arange(steps)[:, None]
        # A sequence's own tokens start on a new page, since others share the prefix's last one.
        prefix_padding = -prefix_lengths % PAGE_TOKENS
        return cls(
            tokens,
            prefix_lengths,
            page_table,
            positions=prefix_lengths + numbers,
            slots=slots_at(page_table, prefix_lengths + prefix_padding + numbers),
            uniforms=stream_uniforms(streams, numbers),
        )


class Decoded(NamedTuple):
    """[steps, sequences, ...]."""

    tokens: Indices
    logprobs: NDArray[np.float32]
    extras: Outputs
    """Those of a Response's routes, top_ids and top_logprobs that were asked for."""


def graph_batch_size(sequences: int) -> int:
    """16, 32, 64, 96, 128, 192, 256, 384, ...: few graphs, and little padding."""
    power_of_two = max(1 << (sequences - 1).bit_length(), 16)
    three_quarters = power_of_two * 3 // 4
    if power_of_two > 64 and sequences <= three_quarters:
        return three_quarters
    return power_of_two


def _upload(target: Tensor, source: NDArray[np.generic], axis: int) -> None:
    """`source` has an entry for each sequence along `axis`. The rest of `target` becomes zero."""
    padded = np.zeros(target.shape, source.dtype)
    padded.swapaxes(0, axis)[: source.shape[axis]] = source.swapaxes(0, axis)
    target.copy_(torch.from_numpy(padded))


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
        self.model = model
        self.cache = cache
        self.uses_graphs = graphs and model.backend.supports_graphs and model.device.type == "cuda"
        self.burst_steps = PAGE_TOKENS if model.device.type == "cuda" else 1
        width = graph_batch_size(max_batch)
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=model.device)
        self._cursor = zeros(1)
        """The step within the burst."""
        self._sequence_inputs = zeros(2, width)
        """Each sequence's next input token, and the length of its prefix."""
        self._step_inputs = zeros(self.burst_steps, 3, width)
        """For each step: positions, cache slots, and the bits of the FP64 random numbers."""
        self._settings = torch.ones(3, width, dtype=torch.float64, device=model.device)
        """RowSettings.values."""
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
        """By batch size and rules, oldest first."""
        self._addresses: list[int] = []
        """Of the model's tensors, when the graphs were captured."""
        self._samplings: list[Sampling] = []
        self._rules: tuple[int, ...] = ()

    def follow_weights(self) -> None:
        """A graph's replay calls no layer, so outdated weights are refreshed here, and moved ones noticed."""
        model = self.model
        tensors = [part for _, layer in model.quantized_layers() for part in layer.quantized_weight()]
        tensors += [*static_amax(model).values(), *model.parameters(), *model.buffers(), model.key_means]
        addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
        if addresses != self._addresses:
            self._graphs = {}
            self._addresses = addresses

    def run(self, burst: Burst, samplings: list[Sampling]) -> Decoded:
        """`samplings` has an entry for each sequence."""
        steps, sequences = burst.positions.shape
        self._load_settings(samplings)
        if self.uses_graphs:
            batch = graph_batch_size(sequences)
            # Before the burst is loaded, because a capture overwrites the inputs.
            step = self._graph(batch).replay
        else:
            batch = sequences
            step = functools.partial(self._step, batch)
        self._load_burst(burst, batch)
        for _ in range(steps):
            step()
        arrays = {
            name: output[:steps, :sequences].to("cpu", copy=True).numpy()
            for name, output in self._outputs.items()
        }
        tokens = arrays.pop("tokens")
        logprobs = arrays.pop("logprobs")
        return Decoded(tokens, logprobs, arrays)

    def _load_settings(self, samplings: list[Sampling]) -> None:
        if samplings != self._samplings:
            settings = RowSettings.of(samplings, self.model.effective_temperature(1.0))
            self._settings[:, : len(samplings)].copy_(torch.from_numpy(settings.values))
            self._rules = settings.rules
        # Also when they are equal, since the same objects compare fastest.
        self._samplings = list(samplings)

    def _load_burst(self, burst: Burst, batch: int) -> None:
        """Padding rows are all zeros: token 0 at position 0, on the scratch page."""
        _upload(self._sequence_inputs, np.stack([burst.tokens, burst.prefix_lengths]), axis=1)
        step_inputs = np.stack([burst.positions, burst.slots, burst.uniforms.view(np.int64)], axis=1)
        _upload(self._step_inputs[: len(step_inputs)], step_inputs, axis=2)
        _upload(self._page_table[:batch, : burst.page_table.shape[1]], burst.page_table, axis=0)
        self._cursor.zero_()

    def _step(self, batch: int) -> None:
        """Reads and writes only the fixed buffers, so that a graph can replay it."""
        backend = self.model.backend
        tokens, prefix_lengths = self._sequence_inputs[:, :batch]
        positions, slots, uniform_bits = self._step_inputs.index_select(0, self._cursor)[0, :, :batch]
        step = Pass(DecodeBatch(self._page_table[:batch], prefix_lengths, positions), self.cache, slots)
        logits = self.model.head.logits(self.model(tokens, step))
        temperature, top_p, rule = self._settings[:, :batch]
        uniforms = uniform_bits.view(torch.float64)
        chosen, logprobs = choose_tokens(backend, logits, uniforms, temperature, top_p, rule, self._rules)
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

    def _graph(self, batch: int) -> torch.cuda.CUDAGraph:
        key = (batch, *self._rules)
        if key not in self._graphs:
            self._graphs[key] = self._capture(batch)
            if len(self._graphs) > _MOST_GRAPHS:
                oldest = next(iter(self._graphs))
                del self._graphs[oldest]
        return self._graphs[key]

    def _capture(self, batch: int) -> torch.cuda.CUDAGraph:
        for buffer in (self._cursor, self._sequence_inputs, self._step_inputs, self._page_table):
            buffer.zero_()
        # A first step outside the graph compiles the kernels.
        self._step(batch)
        # All graphs share one pool of memory.
        oldest = next(iter(self._graphs.values()), None)
        pool = None if oldest is None else oldest.pool()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            self._step(batch)
        return graph
