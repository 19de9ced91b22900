"""What every quantized layer has: a master weight, the store of its quantized form, and a product."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils.checkpoint import checkpoint

from fp4rl.backends import Backend, BackendName, Dispatch, Quantized
from fp4rl.errors import UsageError
from fp4rl.nn.activation import Activation, InputForm, input_form, quantize_input
from fp4rl.nn.adapter import ADAPTER_MODULE, Adapter
from fp4rl.nn.compiled import compiled_product, outside_graphs, recipe_key
from fp4rl.nn.product import ProductSetup, product
from fp4rl.nn.store import WeightStore
from fp4rl.recipes import BF16, Recipe, RecipeLike, get_recipe

Result = TypeVar("Result")
_INPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Revision = tuple[object, int, object]
"""The marks of a layer's store, of its master's replacements, and of its adapter."""


class QuantizedLayer(torch.nn.Module):
    """A layer quantizes its weight at each call, so it sees every update, until sync() takes that over."""

    weight: Tensor
    store: WeightStore

    def configure(self, recipe: RecipeLike, backend: BackendName | Backend, name: str) -> None:
        recipe = get_recipe(recipe)
        recipe.check_shape(name, self.weight.shape[-1], self.weight.shape[-2])
        earlier = self.store if hasattr(self, "store") else WeightStore(recipe, backend)
        self.store = replace(earlier, recipe=recipe, backend_choice=backend, buffers=None, revision=object())
        self._recipe_key = recipe_key(recipe)

    @property
    def recipe(self) -> Recipe:
        return self.store.recipe

    @property
    def parameter(self) -> Tensor:
        """The model's own tensor behind `weight`."""
        return self.weight

    @property
    def has_master(self) -> bool:
        return self.store.has_master(self.weight)

    @property
    def low_rank(self) -> Adapter | None:
        return cast(Adapter | None, self._modules.get(ADAPTER_MODULE))

    def set_adapter(self, adapter: Adapter | None) -> None:
        self.register_module(ADAPTER_MODULE, adapter)

    @property
    def has_forward_hooks(self) -> bool:
        own = self._forward_hooks or self._forward_pre_hooks
        return bool(own or _global_forward_hooks or _global_forward_pre_hooks)

    def backend_on(self, device: torch.device) -> Backend:
        return self.store.backend_on(device)

    def sync(self, changed: Tensor | None = None, master: Tensor | None = None) -> None:
        """Quantize the weight (or `master`) in place. The number of FP4 codes that change is added to `changed`."""
        self.store.refresh(self.weight if master is None else master, changed)
        if self.low_rank is not None:
            self.low_rank.sync()

    def revision(self) -> Revision:
        """Equal to an earlier result only if the layer was not synced, loaded or given another adapter since."""
        self._refresh_if_outdated()
        adapter = self.low_rank
        adapter_revision = None if adapter is None else adapter.revision
        # A store without buffers reads its master at each call, so a load changes it with no refresh.
        return self.store.revision, self.store.replacements.count, adapter_revision

    def _refresh_if_outdated(self) -> None:
        # Not the adapter, which syncs itself when it is loaded or moved, and which other decoders may be reading.
        if self.store.is_outdated:
            self.store.refresh(self.weight)

    def drop_master(self) -> None:
        """Keep only the quantized weight, as of its last sync. It then has no gradient, and a sync skips it."""
        if self.store.buffers is None:
            self.sync()
        self._refresh_if_outdated()
        self.weight = torch.nn.Parameter(self.weight.detach().to("meta"), requires_grad=False)

    def quantized_weight(self) -> Quantized:
        self._refresh_if_outdated()
        return self.store.read(self.weight)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *others: Any) -> None:
        key = f"{prefix}weight"
        given = state.get(key)
        fits = isinstance(given, Tensor) and given.shape == self.weight.shape and not given.is_meta
        if fits and not self.has_master and not metadata.get("assign_to_params_buffers"):
            # There is nothing to copy it into, so it is quantized at once.
            device = self.store.device
            self.store.buffers = None
            self.sync(master=state[key].to(device))
            state[key] = self.weight
        super()._load_from_state_dict(state, prefix, metadata, *others)
        self.store.mark_replaced()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        placeholder = None if self.has_master else self.weight
        self.store.follow(fn, self.weight)
        return super()._apply(lambda tensor: tensor if tensor is placeholder else fn(tensor), recurse)

    def input_form(self, device: torch.device) -> InputForm:
        """Fused kernels write the unquantized input only if asked. A subclass that reads it must ask here."""
        if self.store.input_amax is not None:
            return InputForm(BF16, pack=False, keep_original=True)
        form = input_form(self.store.recipe, self.store.backend_on(device), self._learns)
        if self.has_forward_hooks or self.low_rank is not None:
            return form._replace(keep_original=True)
        return form

    @property
    def _learns(self) -> bool:
        return torch.is_grad_enabled() and self.weight.requires_grad

    def quantize_input(self, x: Tensor) -> Activation:
        """Quantize [tokens, features] once, for this layer and any other with the same recipe."""
        return quantize_input(x, self.input_form(x.device), self.backend_on(x.device))

    def forward(
        self,
        input: Tensor,
        dispatch: Dispatch | None = None,
        *,
        quantized: Quantized | None = None,
        dtype: torch.dtype | None = None,
        adapted: bool = True,
    ) -> Tensor:
        """`input` is [tokens, features]. `quantized` is its quantized form, if the caller already has that."""
        # A pre-hook may have changed the input.
        if quantized is None or self._forward_pre_hooks or _global_forward_pre_hooks:
            quantized = self.quantize_input(input).quantized
        adapter = self.low_rank
        if adapter is None or not adapted:
            return self.project(Activation(input, quantized), dtype, dispatch)

        def project(x: Tensor) -> Tensor:
            return self.project(Activation(x, quantized), dtype, dispatch)

        backend = self.backend_on(input.device)
        if adapter.is_dense and not torch.is_grad_enabled():
            base = self.quantized_weight()
            output = project(input)
            backend.add_adapter(output, input, adapter.lora_a, adapter.lora_b, base)
            return output
        output, narrow = adapter.shrink(input, project, backend, dispatch)
        return adapter.expand(output, narrow, backend, dispatch)

    def feed(self, consumer: Callable[[Tensor], Result], x: Activation, recompute: bool) -> Result:
        """consumer(self(x)). With `recompute`, the one tensor that `consumer` saves, its input, is made again."""
        rows, quantized = x
        if not recompute:
            return consumer(self(rows, quantized=quantized))
        if self.has_forward_hooks:
            # This repeats the consumer too, but gives a hook the same random numbers.
            return checkpoint(self.feed, consumer, x, False, use_reentrant=False)
        output = self(rows, quantized=quantized)
        with saved_tensors_hooks(lambda _: None, lambda _: self(rows, quantized=quantized)):
            return consumer(output)

    def project(
        self, x: Activation, dtype: torch.dtype | None = None, dispatch: Dispatch | None = None
    ) -> Tensor:
        """The arithmetic of a call, without its hooks and its adapter. `dtype` defaults to the input's."""
        store = self.store
        weight = self.weight
        quantized = self.quantized_weight()
        backend = store.backend_on(x.handle.device)
        accumulator = weight if store.accumulates_in_place else None
        setup = ProductSetup(store.recipe, backend, dispatch, accumulator)
        if store.input_amax is not None:
            x = self._with_static_scale(x.handle, store.input_amax, backend)
        if weight.is_meta and store.recipe.dgrad_weight.source == "original" and x.handle.requires_grad:
            weight = backend.dequantize(quantized)
        bias = getattr(self, "bias", None)
        return product(x, weight, quantized, bias, setup, dtype or x.handle.dtype)

    def _with_static_scale(self, x: Tensor, amax: Tensor, backend: Backend) -> Activation:
        form = input_form(self.recipe, backend, self._learns)
        if form.operand.outer == "row":
            # The kernels for packed weights take a scale for each row.
            amax = amax.expand(len(x))
        return Activation(x, backend.quantize(x.detach(), form.operand, pack=form.pack, amax=amax))

    def multiply(self, rows: Tensor, counts: Tensor | None = None, source: Tensor | None = None) -> Tensor:
        """Quantize and project. Siblings that are given the same `source` tensor share one quantization."""
        store = self.store
        if self.low_rank is not None:
            dispatch = None if counts is None else Dispatch(counts)
            return QuantizedLayer.forward(self, rows, dispatch)
        is_stateless = store.buffers is None and store.input_moments is None and store.input_amax is None
        if torch.compiler.is_compiling() and is_stateless and isinstance(store.backend_choice, str):
            bias = getattr(self, "bias", None)
            amax = store.shared_amax()
            return compiled_product(
                rows, self.weight, bias, amax, counts, self._recipe_key, store.backend_choice
            )
        return self._multiply_eagerly(rows, counts, source)

    @outside_graphs
    def _multiply_eagerly(self, rows: Tensor, counts: Tensor | None, source: Tensor | None) -> Tensor:
        if self.store.siblings is None or source is None:
            x = self.quantize_input(rows)
        else:
            key = (self.input_form(rows.device), rows.dtype)
            shared = self.store.siblings.quantized(source, key, lambda: self.quantize_input(rows).quantized)
            x = Activation(rows, shared)
        dispatch = None if counts is None else Dispatch(counts)
        return self.project(x, dispatch=dispatch)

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
