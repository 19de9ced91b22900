"""Recording what each operation of a forward pass puts out, token by token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4rl.backends import CacheWrite, Dispatch, Heads, Norm, Quantized, Rotation
from fp4rl.formats.elements import unpack_e2m1
from fp4rl.models import Decoder
from fp4rl.models.watching import Watcher
from fp4rl.recipes import Operand


class Place(NamedTuple):
    layer: str
    operation: str
    part: str
    """`output`, `codes`, `block scales`, `outer scale`, `values`, `experts` or `gates`."""


class Record(NamedTuple):
    values: Tensor
    """[tokens, ...], or [tokens, top_k, ...] inside an expert layer."""
    experts: Tensor | None
    """[tokens, top_k]: whose each of those is."""
    replayed: bool
    """Whether the kernel never wrote this, so that it had to be run again to show it."""


class Recorder(Watcher):
    """Passes that follow each other add rows to the same records."""

    def __init__(self, model: Decoder) -> None:
        super().__init__(model)
        self._gains = {id(p): name.removesuffix(".weight") for name, p in model.named_parameters()}
        self._parts: dict[Place, list[Record]] = {}
        self._layer = ""
        self._choices: Tensor | None = None
        self._places: Tensor | None = None

    def records(self, order: Tensor) -> dict[Place, Record]:
        """In the order of the operations, with the rows that `order` names."""
        return {
            place: Record(
                torch.cat([part.values for part in parts])[order],
                None
                if parts[0].experts is None
                else torch.cat([p.experts for p in parts if p.experts is not None])[order],
                any(part.replayed for part in parts),
            )
            for place, parts in self._parts.items()
        }

    def _note(self, operation: str, part: str, values: Tensor, replayed: bool = False) -> None:
        values, experts = values.detach(), None
        values = values.bfloat16() if values.element_size() == 1 else values
        if self._places is not None and self._choices is not None:
            values, experts = values[self._places], self._choices.cpu()
        record = Record(values.to("cpu", copy=True), experts, replayed)
        self._parts.setdefault(Place(self._layer, operation, part), []).append(record)

    def _note_quantized(self, operation: str, operand: Operand, real: Quantized, packed: Quantized) -> None:
        """`packed` is the same operand with its codes, which the real call may not have been asked for."""
        if operand.format == "bf16":
            return
        if real.scale is not None:
            self._note(operation, "outer scale", real.scale.expand(len(real.expanded)))
        if packed.codes is not None and packed.block_scales is not None:
            codes = unpack_e2m1(packed.codes).bfloat16() if operand.format == "nvfp4" else packed.codes
            self._note(operation, "block scales", packed.block_scales, packed is not real)
            self._note(operation, "codes", codes, packed is not real)
        self._note(operation, "values", real.expanded)

    def _note_producer(
        self, operation: str, operand: Operand, real: Quantized, original: Tensor | None, replay: Any
    ) -> None:
        packed, shown = (real, real.expanded) if operand.format == "bf16" else replay()
        is_real = original is not None or operand.format == "bf16"
        self._note(operation, "output", shown if original is None else original, not is_real)
        self._note_quantized(operation, operand, real, packed if real.codes is None else real)

    def norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, operand: Operand, pack: bool, keep: bool
    ) -> tuple[Quantized, Tensor, Tensor | None]:
        quantized, stream, original = self.inner.norm(x, residual, norm, operand, pack, keep)
        layer, _, operation = self._gains[id(norm.gain)].rpartition(".")
        self._layer = layer or "end"
        self._note("embedding" if residual is None else f"residual before {operation}", "output", stream)
        self._note_producer(
            operation,
            operand,
            quantized,
            original,
            lambda: self.inner.norm(x, residual, norm, operand, True, True)[::2],
        )
        return quantized, stream, original

    def swiglu(
        self, gate_up: Tensor, operand: Operand, pack: bool, keep: bool
    ) -> tuple[Quantized, Tensor | None]:
        quantized, original = self.inner.swiglu(gate_up, operand, pack, keep)
        self._note_producer(
            "mlp.swiglu",
            operand,
            quantized,
            original,
            lambda: self.inner.swiglu(gate_up, operand, True, True),
        )
        return quantized, original

    def quantize(self, x: Tensor, operand: Operand, **options: Any) -> Quantized:
        real = self.inner.quantize(x, operand, **options)
        packed = (
            self.inner.quantize(x, operand, pack=True, amax=options.get("amax"))
            if real.codes is None
            else real
        )
        self._note_quantized("self_attn.quantize", operand, real, packed)
        return real

    def matmul(
        self,
        x: Quantized,
        weight: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None,
        dispatch: Dispatch | None,
    ) -> Tensor:
        output = self.inner.matmul(x, weight, dtype, bias, dispatch)
        name = self.layer_of(weight)[0]
        # The head sees only some tokens. The log-probs stand for it.
        if name.startswith("layers."):
            self._note(name.removeprefix(f"{self._layer}."), "output", output)
        return output

    def rotate(self, qkv: Tensor, heads: Heads, rotation: Rotation, write: CacheWrite | None) -> Tensor:
        rotated = self.inner.rotate(qkv, heads, rotation, write)
        self._note("self_attn.rotary", "output", rotated)
        return rotated

    def attend(self, *arguments: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        attended, saved = self.inner.attend(*arguments)
        self._note("self_attn.attention", "output", attended)
        return attended, saved

    def attend_cached(self, *arguments: Any) -> Tensor:
        attended = self.inner.attend_cached(*arguments)
        self._note("self_attn.attention", "output", attended)
        return attended

    def route(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        choices, gates = self.inner.route(*arguments)
        self._choices = choices
        ordered = choices.sort()
        self._note("mlp.routing", "experts", ordered.values)
        self._note("mlp.routing", "gates", gates.gather(1, ordered.indices))
        return choices, gates

    def dispatch(self, choices: Tensor, experts: int) -> Dispatch:
        dispatch = self.inner.dispatch(choices, experts)
        self._places = dispatch.places
        return dispatch

    def combine(self, *arguments: Any) -> Tensor:
        combined, self._places = self.inner.combine(*arguments), None
        self._note("mlp.combine", "output", combined)
        return combined
