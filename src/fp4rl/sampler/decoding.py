"""Runs bursts of decoding passes on fixed buffers, as CUDA graphs where the backend allows."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4rl.backends import PAGE_TOKENS, DecodeBatch, PagedCache, RowRuns
from fp4rl.backends.cache import pages_for
from fp4rl.backends.graphs import capturing
from fp4rl.models import Decoder, Pass
from fp4rl.models.files.static_scales import static_amax
from fp4rl.nn.vocabulary import logprobs_at
from fp4rl.sampler.burst import Burst, Decoded
from fp4rl.sampler.choosing import RowSettings, any_cuts, choose_tokens
from fp4rl.sampler.drafts.prediction_head import PredictionHead
from fp4rl.sampler.drafts.speculator import Speculator
from fp4rl.sampler.settings import Sampling, Speculate
from fp4rl.sampler.verifying import LONGEST_RUN, accept, share_rows

BURST_PASSES = {"cpu": 1, "cuda": PAGE_TOKENS}
_MOST_GRAPHS = 64


def graph_batch_size(sequences: int) -> int:
    """16, 32, 64, 96, 128, 192, 256, 384, ...: few graphs, and little padding."""
    power_of_two = max(1 << (sequences - 1).bit_length(), 16)
    three_quarters = power_of_two * 3 // 4
    if power_of_two > 64 and sequences <= three_quarters:
        return three_quarters
    return power_of_two


def _unpadded(sequences: int) -> int:
    return sequences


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
        speculate: Speculate,
        head: PredictionHead | None,
    ) -> None:
        """With `auto` it has a drafter, or the `head`. The sampler has decided whether there is room for one."""
        self.model = model
        self.cache = cache
        self.uses_graphs = graphs and model.backend.supports_graphs and model.device.type == "cuda"
        # No method, since a cycle through the speculator would keep a dropped sampler's memory.
        self._padded = graph_batch_size if self.uses_graphs else _unpadded
        self.burst_steps = BURST_PASSES[model.device.type]
        width = graph_batch_size(max_batch)
        self.speculator = None
        most_tokens = self.burst_steps
        if speculate != "off":
            self.speculator = Speculator(model, cache, width, speculate == "auto", self._padded, head)
            most_tokens *= LONGEST_RUN
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=model.device)
        self._cursor = zeros(1)
        """The pass within a burst without drafts."""
        self._sequence_inputs = zeros(5, width)
        """Each sequence's next input, its prefix's length, its room, its gain in tokens, and its settled limit."""
        pools = len(cache.pools)
        self._token_inputs = zeros(most_tokens, 2 + pools, width)
        """For each token that may be gained: its position, its FP64 random number's bits, and a slot in each pool."""
        self._settings = torch.ones(3, width, dtype=torch.float64, device=model.device)
        """RowSettings.values."""
        self._page_table = zeros(pools, width, pages_for(model.config.max_positions) + 2, dtype=torch.int32)
        output = functools.partial(zeros, most_tokens, width)
        self._outputs = {
            "tokens": output(),
            "logprobs": output(dtype=torch.float32),
            "cutoffs": output(dtype=torch.float32),
        }
        if self.speculator is not None:
            self._outputs["serials"] = output()
        if record_routes and (experts := model.config.experts):
            self._outputs["routes"] = output(len(experts.layers), experts.top_k, dtype=torch.int16)
        self._top_tokens = min(top_tokens, model.config.vocabulary)
        if top_tokens:
            self._outputs["top_ids"] = output(self._top_tokens, dtype=torch.int32)
            self._outputs["top_logprobs"] = output(self._top_tokens, dtype=torch.float32)
        self._graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}
        """By batch size, drafted rows and rules, oldest first."""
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

    def run(self, burst: Burst) -> Decoded:
        sequences = len(burst.sequences)
        batch = self._padded(sequences)
        self._load_settings([sequence.sampling for sequence in burst.sequences])
        step = functools.partial(self._plain_pass, batch)
        if burst.drafted_rows:
            step = functools.partial(self._drafted_pass, batch, burst.drafted_rows)
        # Before the burst is loaded, because a capture overwrites the inputs.
        replay = self._graph((batch, burst.drafted_rows), step).replay if self.uses_graphs else step
        self._load_burst(burst, batch)
        speculator = self.speculator
        if speculator is not None:
            speculator.load(burst, batch)
        start = self._event()
        for _ in range(burst.passes):
            replay()
        end = self._event()
        arriving = {
            name: result.to("cpu", non_blocking=True) for name, result in self._results(burst).items()
        }
        arrived = self._event()
        # After the copies, so that the GPU learns while the host prepares the next burst.
        if speculator is not None:
            speculator.learn(burst.sequences)
        seconds = None
        if start and end and arrived:
            arrived.synchronize()
            # Without graphs, the host's delays would be timed.
            seconds = start.elapsed_time(end) / 1000 if self.uses_graphs else None
        return Decoded.of({name: result.numpy() for name, result in arriving.items()}, seconds)

    def _results(self, burst: Burst) -> dict[str, Tensor]:
        sequences = len(burst.sequences)
        results = {name: output[: len(burst.positions), :sequences] for name, output in self._outputs.items()}
        if not any_cuts(self._rules):
            del results["cutoffs"]
        if burst.drafted_rows:
            results["counts"] = self._sequence_inputs[3, :sequences]
        if self.speculator is not None:
            chances = self.speculator.forecast(burst)
            if chances is not None:
                results["chances"] = chances
        return results

    def _event(self) -> torch.cuda.Event | None:
        if self.model.device.type != "cuda":
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.model.device))
        return event

    def _load_settings(self, samplings: list[Sampling]) -> None:
        if samplings != self._samplings:
            settings = RowSettings.of(samplings, self.model.effective_temperature(1.0))
            self._settings[:, : len(samplings)].copy_(torch.from_numpy(settings.values))
            self._rules = settings.rules
        # Also when they are equal, since the same objects compare fastest.
        self._samplings = samplings

    def _load_burst(self, burst: Burst, batch: int) -> None:
        """Padding rows are all zeros: token 0 at position 0, on the scratch page."""
        gained = np.zeros_like(burst.room)
        inputs = [burst.tokens, burst.prefix_lengths, burst.room, gained, burst.settled_limits]
        _upload(self._sequence_inputs, np.stack(inputs), axis=1)
        token_inputs = np.stack([burst.positions, burst.uniforms.view(np.int64), *burst.slots], axis=1)
        _upload(self._token_inputs[: len(token_inputs)], token_inputs, axis=2)
        _upload(self._page_table[:, :batch, : burst.page_table.shape[2]], burst.page_table, axis=1)
        self._cursor.zero_()

    # A pass reads and writes only the fixed buffers, so that a graph can replay it.

    def _pass(self, batch: int, by_row: Tensor, runs: RowRuns | None) -> Pass:
        """`by_row` holds the rows' token inputs."""
        _, prefix_lengths, _, _, settled_limits = self._sequence_inputs[:, :batch]
        decoded = DecodeBatch(self._page_table[:, :batch], prefix_lengths, by_row[0], runs)
        return Pass(decoded, self.cache, by_row[2:], settled_limits)

    def _pass_ahead(self, batch: int, tokens: int) -> Pass:
        gained = self._sequence_inputs[3, :batch]
        sequences = torch.arange(batch, device=gained.device)
        return self._pass(batch, self._token_inputs[gained + tokens, :, sequences].T.contiguous(), None)

    def _plain_pass(self, batch: int) -> None:
        tokens = self._sequence_inputs[0, :batch]
        by_row = self._token_inputs.index_select(0, self._cursor)[0, :, :batch]
        results = self._sample(tokens, self._pass(batch, by_row, None), by_row[1], self._settings[:, :batch])
        for name, result in results.items():
            self._outputs[name][:, :batch].index_copy_(0, self._cursor, result[None])
        tokens.copy_(results["tokens"])
        self._cursor += 1

    def _drafted_pass(self, batch: int, count: int) -> None:
        """Wrong drafts' rows write results and cache entries too. Later passes overwrite both before any is read."""
        assert self.speculator is not None
        tokens, _, first_room, gained, _ = self._sequence_inputs[:, :batch]
        room = first_room - gained
        drafts = self.speculator.drafts(batch, functools.partial(self._pass_ahead, batch))
        rows = share_rows(drafts.chances, room, count)
        owners = rows.places // LONGEST_RUN
        numbers = gained[owners] + rows.places % LONGEST_RUN
        by_row = self._token_inputs[numbers, :, owners].T.contiguous()
        step = self._pass(batch, by_row, RowRuns(rows.starts, LONGEST_RUN))
        inputs = torch.cat([tokens[:, None], drafts.tokens], 1).take(rows.places)
        results = self._sample(inputs, step, by_row[1], self._settings[:, owners])
        for name, result in results.items():
            self._outputs[name][numbers, owners] = result
        sampled, accepted = accept(rows, results["tokens"], drafts.tokens, room)
        # A sequence without room has no such row, and takes another's. It gains nothing more in this burst.
        last_rows = rows.starts[:-1] + accepted - 1
        tokens.copy_(results["tokens"][last_rows])
        gained += accepted
        self.speculator.advance(sampled, accepted, results["serials"][last_rows])

    def _sample(
        self, tokens: Tensor, step: Pass, uniform_bits: Tensor, settings: Tensor
    ) -> dict[str, Tensor]:
        """A row for each of `tokens`, by the names of the outputs."""
        backend = self.model.backend
        hidden = self.model(tokens, step)
        logits = self.model.head.logits(hidden)
        temperature, top_p, rule = settings
        uniforms = uniform_bits.view(torch.float64)
        chosen, logprobs, cutoffs = choose_tokens(
            backend, logits, uniforms, temperature, top_p, rule, self._rules
        )
        results = {"tokens": chosen, "logprobs": logprobs}
        if cutoffs is not None:
            results["cutoffs"] = cutoffs
        if self.speculator is not None:
            results["serials"] = self.speculator.note_rows(hidden, chosen, step)
        if "routes" in self._outputs:
            results["routes"] = step.routes.stacked().short()
        if self._top_tokens:
            ids = logits.topk(self._top_tokens).indices
            normalizer = backend.score(logits, chosen, temperature).log_normalizer
            results["top_ids"] = ids.int()
            results["top_logprobs"] = logprobs_at(logits, ids, normalizer, temperature)
        return results

    def _graph(self, size: tuple[int, int], step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        key = (*size, *self._rules)
        if key not in self._graphs:
            self._graphs[key] = self._capture(step)
            if len(self._graphs) > _MOST_GRAPHS:
                oldest = next(iter(self._graphs))
                del self._graphs[oldest]
        return self._graphs[key]

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        for buffer in (self._cursor, self._sequence_inputs, self._token_inputs, self._page_table):
            buffer.zero_()
        # A first pass outside the graph compiles the kernels.
        step()
        with capturing(beside=next(iter(self._graphs.values()), None)) as graph:
            step()
        return graph
