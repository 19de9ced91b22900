"""The one owner of a layer's quantized weight."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fp4rl.backends import Backend, BackendName, Quantized, layer_backend
from fp4rl.backends.reference.quantizers import overwrite
from fp4rl.formats.elements import E4M3
from fp4rl.formats.outer_scale import outer_amax
from fp4rl.nn.static_scales import make_invertible
from fp4rl.recipes import Operand, Recipe


@dataclass
class Replacements:
    """Counts how often masters were loaded or converted. Stores that depend on the same masters share one."""

    count: int = 0


@dataclass(eq=False)
class WeightStore:
    """The master is the layer's parameter, which torch may swap at any time, so each call is given it."""

    recipe: Recipe
    backend_choice: BackendName | Backend
    forms: Literal["both", "packed", "expanded"] = "both"
    """How a 4-bit weight is kept. A packed one is expanded for each large product."""
    buffers: Quantized | None = None
    """What refresh() writes. Until it has run, the master is quantized at each read."""
    revision: object = field(default_factory=object)
    """Replaced by each refresh, so that a reader can tell that the weight may have changed."""
    gather: Callable[["WeightStore"], Quantized] | None = None
    """For a master that is spread over ranks: quantizes the parts where they lie, and joins them."""
    siblings: "Siblings | None" = None
    input_amax: Tensor | None = None
    """A calibrated maximum that replaces each token's own, as in serving engines."""
    accumulates_in_place: bool = False
    """Add the weight gradient straight into .grad, unseen by autograd's hooks."""
    replacements: Replacements = field(default_factory=Replacements)
    replacements_seen: int = 0
    input_moments: Tensor | None = None
    """Each input channel's mean square, [K] or [experts, K]. NVFP4 block scales are then chosen by them."""

    def backend_on(self, device: torch.device) -> Backend:
        choice = self.backend_choice
        return layer_backend(choice, device) if isinstance(choice, str) else choice

    @property
    def device(self) -> torch.device | None:
        """Where the buffers lie, if there are any."""
        for part in self.buffers or ():
            if part is not None and not part.is_meta:
                return part.device
        return None

    @property
    def is_outdated(self) -> bool:
        """After load_state_dict() or .to(). An optimizer's step does not count: its caller syncs."""
        return self.replacements_seen != self.replacements.count and self.buffers is not None

    def has_master(self, parameter: Tensor) -> bool:
        """A weight without one keeps a parameter on the meta device, for its name and shape."""
        return not parameter.is_meta or self.gather is not None or self.device is None

    def shared_amax(self) -> Tensor | None:
        return None if self.siblings is None else self.siblings.amax(self.recipe.weight)

    def quantize(self, master: Tensor, **options: Any) -> Quantized:
        """`options` are the backend's. They may replace the moments, for a part of the master."""
        operand = self.recipe.weight
        moments = options.pop("moments", self.input_moments)
        if operand.format != "nvfp4":
            moments = None
        return self.backend_on(master.device).quantize(master, operand, moments=moments, **options)

    def read(self, master: Tensor) -> Quantized:
        if self.buffers is not None:
            return self.buffers
        pack = torch.is_grad_enabled() and not self.recipe.weight.fits_e4m3
        return self.quantize(master.detach(), pack=pack, amax=self.shared_amax())

    @torch.inference_mode(False)
    @torch.no_grad()
    def refresh(self, master: Tensor, changed: Tensor | None = None) -> None:
        """Writes in place, so that CUDA graphs stay valid, and adds the FP4 codes that change to `changed`."""
        # Also for a frozen weight, since a sync follows changes to any of the model's parameters.
        self.revision = object()
        if self.is_outdated:
            self._convert_values(master)
        elif not self.has_master(master):
            return
        operand = self.recipe.weight
        held = self.buffers
        if held is not None and self.gather is not None:
            overwrite(held, self.gather(self), operand, changed)
        elif held is None and operand.format == "bf16":
            self.buffers = Quantized(master.to(torch.bfloat16, copy=True))
        elif self.has_master(master):
            pack = operand.format == "nvfp4" and self.forms != "expanded"
            counted = None if held is None else changed
            self.hold(self.quantize(master, pack=pack, amax=self.shared_amax(), out=held, changed=counted))
        if self.input_amax is not None and self.buffers is not None and self.has_master(master):
            make_invertible(self.buffers, operand.peak)
        self.replacements_seen = self.replacements.count

    def _convert_values(self, master: Tensor) -> None:
        """The buffers may have moved to a backend that holds values in another type."""
        assert self.buffers is not None
        backend = self.backend_on(self.device or master.device)
        in_e4m3 = self.recipe.weight.fits_e4m3 and backend.expands_to_e4m3
        values = self.buffers.expanded.to(E4M3 if in_e4m3 else torch.bfloat16)
        self.buffers = self.buffers._replace(values=values)

    @torch.inference_mode(False)
    @torch.no_grad()
    def fix_input_amax(self, amax: Tensor) -> None:
        """Writes in place, so that CUDA graphs stay valid. From then on an export repeats the layer exactly."""
        if self.input_amax is not None:
            self.input_amax.copy_(amax)
        else:
            self.input_amax = amax.clone()
            if self.buffers is not None:
                make_invertible(self.buffers, self.recipe.weight.peak)
        self.revision = object()

    def hold(self, quantized: Quantized | None) -> None:
        """Takes buffers that were made elsewhere, such as a checkpoint's own codes."""
        if quantized is not None and quantized.codes is not None and self.forms == "packed":
            quantized = quantized.packed_only()
        self.buffers = quantized
        self.replacements_seen = self.replacements.count

    def mark_replaced(self) -> None:
        """Shards are no parameters of the model, so loading or converting it leaves them as they are."""
        if self.gather is None:
            self.replacements.count += 1

    def follow(self, convert: Callable[[Tensor], Tensor], master: Tensor) -> None:
        """Goes where Module.to() is about to send the master."""
        if self.input_moments is not None:
            target = convert(self.input_moments.new_empty(0))
            self.input_moments = None if target.is_meta else self.input_moments.to(target.device)
        if self.buffers is None:
            return
        before = torch.empty(0, dtype=master.dtype, device=self.device or "meta")
        after = convert(before)
        if (after.device, after.dtype) != (before.device, before.dtype):
            self.mark_replaced()
        if before.is_meta or after.is_meta:
            self.buffers = None
        else:
            self.buffers = Quantized(*[_moved(part, after.device) for part in self.buffers])
        if self.input_amax is not None:
            self.input_amax = self.input_amax.to(after.device)


def _moved(part: Tensor | None, device: torch.device) -> Tensor | None:
    """A part on the meta device only stands for its shape, and stays there."""
    return part if part is None or part.is_meta else part.to(device)


class _SharedInput(NamedTuple):
    source: weakref.ref[Tensor]
    key: object
    quantized: Quantized


class Siblings:
    """Projections that a serving engine fuses, such as q, k and v: one outer scale, and one quantized input."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = list(layers)
        self._last: _SharedInput | None = None
        self._reads = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": None}

    def amax(self, operand: Operand) -> Tensor | None:
        if not operand.has_outer_scale or operand.outer != "tensor":
            return None
        maxima = []
        for layer in self.layers:
            if layer.has_master:
                maxima.append(outer_amax(layer.weight.detach(), "tensor"))
            else:
                maxima.append(layer.store.buffers.amax)
        return torch.cat(maxima).amax(0, keepdim=True)

    def quantized(self, source: Tensor, form: object, quantize: Callable[[], Quantized]) -> Quantized:
        """The first sibling to see `source` quantizes it. The result is dropped once all have read it."""
        # Tensors that were made in inference mode do not count their changes.
        version = None if source.is_inference() else source._version
        key = (form, version)
        if self._last is None or self._last.source() is not source or self._last.key != key:
            self._last = _SharedInput(weakref.ref(source), key, quantize())
            self._reads = 0
        result = self._last.quantized
        self._reads += 1
        if self._reads == len(self.layers):
            self._last = None
        return result
