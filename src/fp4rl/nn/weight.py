"""What every quantized layer has: a master weight, a recipe, and the weight's quantized form."""

from dataclasses import replace
from typing import Literal, cast

import torch
from torch import Tensor

from fp4rl.backends import Backend, BackendName, Dispatch, Quantized, layer_backend
from fp4rl.errors import UsageError
from fp4rl.nn.activation import Activation, InputForm, input_form, quantize_input
from fp4rl.nn.compiled import compiled_product, outside_graphs, recipe_key
from fp4rl.nn.product import Plan, product
from fp4rl.nn.siblings import Siblings
from fp4rl.recipes import BF16, Recipe, RecipeLike, get_recipe

_INPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class QuantizedLayer(torch.nn.Module):
    """A layer quantizes its weight at each call, so it sees every update, until sync() takes that over."""

    weight: Tensor
    recipe: Recipe
    synced: Quantized | None = None
    """The buffers that sync() writes and every later call reads."""
    holds: Literal["both", "packed", "expanded"] = "both"
    """The forms in which a synced 4-bit weight is kept. A packed one is expanded for each large product."""
    siblings: Siblings | None = None
    static_amax: Tensor | None = None
    """A calibrated maximum that replaces each token's own, as in serving engines. For inference only."""
    accumulates_in_place = False
    """Add the weight gradient straight into .grad, unseen by autograd's hooks."""

    def configure(self, recipe: RecipeLike, backend: BackendName | Backend, name: str) -> None:
        self.recipe = get_recipe(recipe)
        self.recipe.check_shape(name, self.weight.shape[-1], self.weight.shape[-2])
        self.backend_choice = backend
        self._recipe_key = recipe_key(self.recipe)
        self.synced = None

    @property
    def parameter(self) -> Tensor:
        """The model's own tensor behind `weight`."""
        return self.weight

    def backend_on(self, device: torch.device) -> Backend:
        choice = self.backend_choice
        return layer_backend(choice, device) if isinstance(choice, str) else choice

    def shared_amax(self) -> Tensor | None:
        return None if self.siblings is None else self.siblings.amax(self.recipe.weight)

    @torch.no_grad()
    def sync(self, changed: Tensor | None = None, master: Tensor | None = None) -> None:
        """Quantize the weight (or `master`) in place. The number of FP4 codes that change is added to `changed`."""
        master = self.weight if master is None else master
        operand = self.recipe.weight
        if operand.format == "bf16" and self.synced is None:
            self.synced = Quantized(master.to(torch.bfloat16, copy=True))
            return
        self.synced = self.backend_on(master.device).quantize(
            master,
            operand,
            pack=operand.format == "nvfp4" and self.holds != "expanded",
            amax=self.shared_amax(),
            out=self.synced,
            changed=None if self.synced is None else changed,
        )
        if self.holds == "packed" and operand.format == "nvfp4":
            self.synced = self.synced.packed_only()

    def quantized_weight(self) -> Quantized:
        if self.synced is not None:
            return self.synced
        backend = self.backend_on(self.weight.device)
        pack = torch.is_grad_enabled() and not self.recipe.weight.fits_e4m3
        return backend.quantize(self.weight.detach(), self.recipe.weight, pack=pack, amax=self.shared_amax())

    def input_form(self, device: torch.device) -> InputForm:
        if self.static_amax is not None:
            return InputForm(BF16, False, True)
        learns = torch.is_grad_enabled() and self.weight.requires_grad
        return input_form(self.recipe, self.backend_on(device), learns)

    def quantize_input(self, x: Tensor) -> Activation:
        """Quantize [tokens, features] once, for this layer and any other with the same recipe."""
        return quantize_input(x, self.input_form(x.device), self.backend_on(x.device))

    def project(
        self, x: Activation, dtype: torch.dtype | None = None, dispatch: Dispatch | None = None
    ) -> Tensor:
        """The product for an input that is already quantized. `dtype` defaults to the input's."""
        accumulator = self.weight if self.accumulates_in_place else None
        plan = Plan(self.recipe, self.backend_on(x.handle.device), dispatch, accumulator)
        bias = cast(Tensor | None, getattr(self, "bias", None))
        if self.static_amax is not None:
            operand = replace(self.recipe.activation, outer="tensor")
            x = Activation(x.handle, plan.backend.quantize(x.handle.detach(), operand, amax=self.static_amax))
        return product(x, self.weight, self.quantized_weight(), bias, plan, dtype or x.handle.dtype)

    def multiply(self, rows: Tensor, counts: Tensor | None = None, source: Tensor | None = None) -> Tensor:
        """Quantize and project. Siblings that are given the same `source` tensor share one quantization."""
        if torch.compiler.is_compiling() and self.synced is None and isinstance(self.backend_choice, str):
            bias = getattr(self, "bias", None)
            setting = (self.shared_amax(), counts, self._recipe_key, self.backend_choice)
            return cast(Tensor, compiled_product(rows, self.weight, bias, *setting))
        return self._multiply_eagerly(rows, counts, source)

    @outside_graphs
    def _multiply_eagerly(self, rows: Tensor, counts: Tensor | None, source: Tensor | None) -> Tensor:
        if self.siblings is None or source is None:
            x = self.quantize_input(rows)
        else:
            form = self.input_form(rows.device)
            x = Activation(
                rows,
                self.siblings.quantized(
                    source, (form, rows.dtype), lambda: self.quantize_input(rows).quantized
                ),
            )
        return self.project(x, dispatch=None if counts is None else Dispatch(counts))

    def as_rows(self, x: Tensor, width: int) -> Tensor:
        """Check an input [..., width] and flatten it. Under autocast it takes the autocast dtype."""
        if x.dim() == 0 or x.shape[-1] != width or x.dtype not in _INPUT_DTYPES:
            raise UsageError(
                f"the input is {x.dtype} of shape {tuple(x.shape)}, but {type(self).__name__} needs float32, "
                f"bfloat16 or float16 with a last dimension of {width}."
            )
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return x.reshape(-1, width)


def sync_weights(model: torch.nn.Module, changed: Tensor | None = None) -> None:
    """Quantize every layer's weight once, in place. From then on, call this again after each update."""
    for layer in model.modules():
        if isinstance(layer, QuantizedLayer):
            layer.sync(changed)
