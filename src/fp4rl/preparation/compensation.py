"""Compensating a whole model, as many layers at a time as fit into memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends import Backend, Dispatch
from fp4rl.backends.memory import free_bytes
from fp4rl.models import Decoder
from fp4rl.models.files.nvfp4 import open_weights
from fp4rl.models.files.parameters import read_parameter
from fp4rl.models.network.decoder import MASTER_BYTES
from fp4rl.models.network.hooks import observing_projections
from fp4rl.nn import QuantizedLayer
from fp4rl.preparation.layerwise import Wave, waves
from fp4rl.preparation.rounding import compensated, inverse_factor
from fp4rl.preparation.smoothing import smooth
from fp4rl.recipes import Operand
from fp4rl.response import Response

COMPENSATION_PROBLEMS = 768
# More than this at once is no faster on a CPU.
_CPU_BATCH_BYTES = 16 << 20


class _InputProducts:
    """Sums of x·xᵀ over tokens. They are of the quantized inputs, whose noise no weight should amplify."""

    def __init__(self, layers: dict[str, QuantizedLayer], backend: Backend) -> None:
        self.layers = layers
        self.backend = backend
        self.sums: dict[str, Tensor] = {}
        self.tokens = defaultdict[str, Tensor](lambda: torch.zeros(1))

    def observe(self, name: str, _: QuantizedLayer, x: Tensor, dispatch: Dispatch | None, __: Tensor) -> None:
        if name not in self.layers:
            return
        x = self.backend.dequantize(self.backend.quantize(x, self.layers[name].recipe.activation))
        # Experts that read the layer's own input share its products, which then rest on all tokens.
        is_by_expert = dispatch is not None and dispatch.sources is None
        parts = x.split(dispatch.counts.tolist()) if dispatch is not None and is_by_expert else [x]
        if name not in self.sums:
            self.sums[name] = x.new_zeros(len(parts), x.shape[1], x.shape[1], dtype=torch.float32)
        self.tokens[name] = self.tokens[name] + torch.tensor([len(rows) for rows in parts])
        for total, rows in zip(self.sums[name], parts, strict=True):
            if x.is_cuda:
                total += torch.mm(rows.T, rows, out_dtype=torch.float32)
            else:
                total.addmm_(rows.T.float(), rows.float())

    def take_factors(self, name: str) -> Tensor:
        """[1 or experts, K, K], written over the sums."""
        sums = self.sums.pop(name)
        for total, tokens in zip(sums, self.tokens[name].tolist(), strict=True):
            total.copy_(inverse_factor(total, tokens))
        return sums


class _Matrix(NamedTuple):
    """A projection, or one expert's part of it. The weight and the moments are overwritten."""

    weight: Tensor
    factor: Tensor
    moments: Tensor


def _move_matrices(matrices: list[_Matrix], operand: Operand) -> None:
    """Matrices of one shape go through the columns together, since a GPU would wait for the launches of one."""
    first = matrices[0]
    device = first.weight.device
    each = first.factor.nbytes + first.weight.nbytes
    # Rounding holds about three more copies of each weight.
    budget = free_bytes(device) // 4 if device.type == "cuda" else _CPU_BATCH_BYTES
    count = max(budget // each, 1)
    for start in range(0, len(matrices), count):
        batch = matrices[start : start + count]
        weights, moments = compensated(
            torch.stack([matrix.weight for matrix in batch]),
            torch.stack([matrix.factor for matrix in batch]),
            operand,
        )
        for index, matrix in enumerate(batch):
            matrix.weight.copy_(weights[index])
            matrix.moments.copy_(moments[index])
        del weights


def _in_layers(names: Sequence[str], span: range) -> list[str]:
    return [name for name in names if name.startswith(tuple(f"layers.{index}." for index in span))]


def _compensate_span(model: Decoder, span: range, wave: Wave, backend: Backend) -> None:
    """Takes the wave through these layers in BF16, and then moves their masters."""
    projections = model.projections()
    layers = {
        name: projections[name]
        for name in _in_layers(list(projections), span)
        if projections[name].recipe.weight.format == "nvfp4"
    }
    products = _InputProducts(layers, model.backend)
    in_bf16 = model.twin("bf16", backend, sync=False)
    with observing_projections(in_bf16, products.observe):
        for index in span:
            wave.pass_through(in_bf16.layers[index])
    alike = defaultdict[tuple[torch.Size, Operand], list[_Matrix]](list)
    for name, layer in layers.items():
        assert layer.store.input_moments is not None
        # The calibrated moments may be another decoder's too.
        moments = layer.store.input_moments = layer.store.input_moments.clone()
        shape = layer.weight.shape[-2:]
        weights = layer.weight.view(-1, *shape)
        factors = products.take_factors(name).expand(len(weights), -1, -1)
        alike[shape, layer.recipe.weight] += map(_Matrix, weights, factors, moments.view(len(weights), -1))
    for (_, operand), matrices in alike.items():
        _move_matrices(matrices, operand)


def layer_bytes(model: Decoder, holds_masters: bool) -> int:
    """What compensating the largest layer takes: its inputs' products, and its masters if they must be read."""
    by_layer = defaultdict[str, int](int)
    for name, linear in model.config.projections.items():
        experts = linear.experts or 1
        products = linear.inputs**2 * (experts if linear.writes_stream else 1)
        masters = 0 if holds_masters else experts * linear.outputs * linear.inputs
        by_layer[name.split(".")[1]] += MASTER_BYTES * (products + masters)
    return max(by_layer.values())


def _spans(model: Decoder, holds_masters: bool) -> list[range]:
    layers = range(len(model.layers))
    size = max(free_bytes(model.device) // 3 // layer_bytes(model, holds_masters), 1)
    return [layers[start : start + size] for start in layers[::size]]


@torch.no_grad()
def compensate(model: Decoder, responses: Sequence[Response], backend: Backend) -> Iterator[int]:
    """Smooths and moves a calibrated model's masters, and syncs it. Yields how many layers are done.

    `backend` runs the masters in BF16, to measure their inputs. Responses beyond one wave are not read.
    """
    wave = next(waves(model, responses))
    for span in _spans(model, holds_masters=True):
        yield span.start
        smooth(model, span)
        _compensate_span(model, span, wave, backend)
    model.sync()


@torch.no_grad()
def compensate_frozen(
    model: Decoder,
    folder: Path,
    responses: Sequence[Response],
    backend: Backend,
    keep: Callable[[str, Tensor], None],
) -> Iterator[int]:
    """compensate() for a model without masters. They are read from `folder`, and go to `keep` once moved."""
    reader = open_weights(folder)
    wave = next(waves(model, responses))
    for span in _spans(model, holds_masters=False):
        yield span.start
        names = _in_layers(list(model.base_parameters()), span)
        masters = Decoder(model.config, model.recipe, model.device, model.backend)
        masters.calibrate_like(model)
        read = {name: read_parameter(reader, model, name) for name in names}
        masters.load_state_dict(read, strict=False, assign=True)
        # Smoothing rescales the projections' inputs, so an adapter would no longer suit the published model.
        if model.lora is None:
            smooth(masters, span)
        _compensate_span(masters, span, wave, backend)
        model.set_input_moments(masters.input_moments())
        for name in names:
            model.overwrite_frozen(name, read[name])
            keep(name, read.pop(name))
        del masters
