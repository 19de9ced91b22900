"""Recording what each operation of a forward pass puts out, token by token."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.formats.elements import unpack_e2m1
from fp4rl.models import Decoder
from fp4rl.models.network.layers import HookPoint, RMSNorm
from fp4rl.models.network.mlp import ExpertMLP
from fp4rl.nn import QuantizedLayer
from fp4rl.recipes import Operand

_PRODUCERS = {
    "self_attn.o_proj": ("self_attn.attention", "self_attn.quantize"),
    "linear_attn.out_proj": ("linear_attn.gated_norm", "linear_attn.gated_norm"),
    "mlp.down_proj": ("mlp.swiglu", "mlp.swiglu"),
    "mlp.shared_expert.down_proj": ("mlp.shared_expert.swiglu", "mlp.shared_expert.swiglu"),
}
"""For a projection whose input no module returns: the operations that make that input, and that quantize it."""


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
    """Whether the kernel never wrote this, so that it had to be made again to show it."""


class Recorder:
    """Passes that follow each other add rows to the same records."""

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self._parts: dict[Place, list[Record]] = {}
        self._layer = ""
        self._choices: Tensor | None = None
        self._places: Tensor | None = None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """A CUDA graph's replay calls no hooks, so sample with graphs=False to see decoding."""
        with contextlib.ExitStack() as hooks:
            # The head sees only some tokens. The log-probs stand for it.
            modules = [*self.model.layers.named_modules(prefix="layers"), ("norm", self.model.norm)]
            for name, module in modules:
                hook = functools.partial(self._observe, name)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def records(self, order: Tensor) -> dict[Place, Record]:
        """In the order of the operations, with the rows that `order` names."""

        def joined(parts: list[Record]) -> Record:
            experts = [part.experts for part in parts if part.experts is not None]
            values = torch.cat([part.values for part in parts])
            replayed = any(part.replayed for part in parts)
            return Record(values[order], torch.cat(experts)[order] if experts else None, replayed)

        return {place: joined(parts) for place, parts in self._parts.items()}

    def _observe(self, name: str, module: torch.nn.Module, inputs: Any, options: Any, output: Any) -> None:
        self._layer = ".".join(name.split(".")[:2]) if name.startswith("layers.") else "end"
        operation = name.removeprefix(f"{self._layer}.")
        if isinstance(module, RMSNorm):
            x, stream = output
            self._note("embedding" if inputs[1] is None else f"residual before {operation}", "output", stream)
            self._note(operation, "output", x.handle)
            self._note_quantized(operation, inputs[2].operand, x.handle, x.quantized)
        elif isinstance(module, QuantizedLayer):
            if operation in _PRODUCERS:
                producer, quantizer = _PRODUCERS[operation]
                operand = module.input_form(output.device).operand
                self._note(producer, "output", inputs[0])
                self._note_quantized(quantizer, operand, inputs[0], options["quantized"])
            elif len(inputs) > 1:
                self._places = inputs[1].places
            self._note(operation, "output", output)
            if operation == "mlp.down_proj":
                self._places = None
        elif operation == "mlp.routing":
            self._choices = inputs[0]
            ordered = inputs[0].sort()
            self._note(operation, "experts", ordered.values)
            self._note(operation, "gates", inputs[1].gather(1, ordered.indices))
        elif isinstance(module, HookPoint):
            self._note(operation, "output", inputs[0])
        elif isinstance(module, ExpertMLP):
            self._note("mlp.combine", "output", output)

    def _note(self, operation: str, part: str, values: Tensor, replayed: bool = False) -> None:
        values = values.detach()
        if values.element_size() == 1:
            values = values.bfloat16()
        experts = None
        if self._places is not None and self._choices is not None:
            values = values[self._places]
            experts = self._choices.cpu()
        record = Record(values.to("cpu", copy=True), experts, replayed)
        self._parts.setdefault(Place(self._layer, operation, part), []).append(record)

    def _note_quantized(self, operation: str, operand: Operand, original: Tensor, real: Quantized) -> None:
        if operand.format == "bf16":
            return
        if real.scale is not None:
            self._note(operation, "outer scale", real.scale.expand(len(real.expanded)))
        packed = self.model.backend.quantize(original, operand, pack=True) if real.codes is None else real
        if packed.codes is not None and packed.block_scales is not None:
            codes = unpack_e2m1(packed.codes).bfloat16() if operand.format == "nvfp4" else packed.codes
            self._note(operation, "block scales", packed.block_scales, packed is not real)
            self._note(operation, "codes", codes, packed is not real)
        self._note(operation, "values", real.expanded)
