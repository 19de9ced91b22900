"""What the GPU backends have in common: everything but the choice of a forward product."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fp4rl.backends.cache import DecodeBatch, KVCache
from fp4rl.backends.kernels import (
    adapters,
    attention,
    attention_backward,
    copying,
    decoding,
    delta_rule,
    delta_rule_backward,
    experts,
    library_attention,
    logprobs,
    nvfp4_cache,
    producers,
    products,
    quantizers,
    rotary,
    transposes,
)
from fp4rl.backends.kernels.encoding import has_kernel
from fp4rl.backends.kernels.target import Target
from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.records import HOPPER_HEAD_SIZES, DeltaHeads, DeltaInputs, Dispatch, Heads, Quantized
from fp4rl.backends.self_check import TESTED_TORCH, decoding_differences, delta_rule_fault
from fp4rl.backends.states import family_cache, family_plan
from fp4rl.errors import UsageError, require
from fp4rl.formats.elements import E4M3
from fp4rl.recipes import Recipe

Result = TypeVar("Result")


class _ForTarget(Generic[Result]):
    """A static method that is also given the backend's target."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function = function

    def __get__(self, backend: Any, owner: Any) -> Callable[..., Result]:
        return functools.partial(self.function, target=(backend or owner).target)


class KernelBackend:
    name: str
    target: Target
    expands_to_e4m3: bool
    supports_graphs = True
    row_multiple = products.ROW_MULTIPLE

    quantize = _ForTarget(quantizers.quantize)
    quantize_columns = _ForTarget(transposes.quantize_columns)
    transpose = _ForTarget(transposes.transpose)
    dequantize = _ForTarget(quantizers.dequantize)
    norm = _ForTarget(producers.norm)
    norm_backward = staticmethod(producers.norm_backward)
    swiglu = _ForTarget(producers.swiglu)
    swiglu_backward = staticmethod(producers.swiglu_backward)
    shrink = _ForTarget(adapters.shrink)
    add_product = _ForTarget(products.add_product)
    input_gradient = _ForTarget(products.input_gradient)
    weight_gradient = _ForTarget(products.weight_gradient)
    rotate = _ForTarget(rotary.rotate)
    rotate_backward = _ForTarget(rotary.rotate_backward)
    attend_backward = _ForTarget(attention_backward.attend_backward)
    delta_rule_cached = _ForTarget(delta_rule.delta_rule_cached)
    delta_rule_backward = _ForTarget(delta_rule_backward.delta_rule_backward)
    score = staticmethod(logprobs.score)
    sample = staticmethod(logprobs.sample)
    copy_drafts = staticmethod(copying.copy_drafts)
    logits_gradient = staticmethod(logprobs.logits_gradient)
    route = _ForTarget(experts.route)
    dispatch = _ForTarget(experts.dispatch)
    combine = _ForTarget(experts.combine)
    combine_backward = staticmethod(experts.combine_backward)

    def __init__(self, exact: bool = True) -> None:
        self.exact = exact

    def expand(self, quantized: Quantized) -> Tensor:
        return quantizers.expanded(quantized, self.target).expanded

    def uses_fp8(self, recipe: Recipe) -> bool:
        return self.target.values_dtype(recipe.activation) == self.target.values_dtype(recipe.weight) == E4M3

    def arithmetic(self, recipe: Recipe) -> str:
        formats = {recipe.activation.format, recipe.weight.format}
        line = f"{'FP8' if self.uses_fp8(recipe) else 'BF16'} tensor cores"
        if "nvfp4" in formats or ("fp8" in formats and not self.target.has_e4m3):
            line = f"{'NVFP4' if 'nvfp4' in formats else 'FP8'} emulated without rounding on {line}"
        if not all(has_kernel(operand) for operand in recipe.operands.values()):
            line += "; 16x16 blocks and stochastic rounding run as slower PyTorch operations"
        return line

    def check_attention(self, heads: Heads, fp8_cache: bool, device: torch.device) -> None:
        sizes = HOPPER_HEAD_SIZES
        if heads.dim not in sizes:
            raise UsageError(
                f"head_dim is {heads.dim}, but backend {self.name!r} needs one of {sizes}. Use --backend reference."
            )
        # The kernels' order of summation rests on how this version of Triton lays out their operands.
        if self.exact and (differences := decoding_differences(self, heads, fp8_cache, device)):
            raise UsageError(
                f"exact is true, but with this card and Triton {differences} outputs of decoding attention differ from "
                f"the full pass. Try {TESTED_TORCH}, or use {'--kv-cache bf16 or ' if fp8_cache else ''}--no-exact."
            )

    def check_nvfp4_cache(self, heads: Heads, device: torch.device) -> None:
        rule = f"be one of {nvfp4_cache.HEAD_SIZES} for an NVFP4 cache on a GPU. Use --kv-cache fp8"
        require(heads.dim in nvfp4_cache.HEAD_SIZES, "head_dim", heads.dim, rule)
        if differences := decoding_differences(self, heads, False, device, nvfp4_cache=True):
            raise UsageError(
                f"kv_cache is 'nvfp4', but with this card and Triton {differences} outputs of decoding attention "
                "differ from the full pass. Use --kv-cache fp8."
            )

    def check_delta_rule(self, heads: DeltaHeads, device: torch.device) -> None:
        dims = (heads.key_dim, heads.value_dim)
        rule = f"be equal, and one of {delta_rule.HEAD_SIZES}, for backend {self.name!r}. Use --backend reference"
        require(dims[0] == dims[1] in delta_rule.HEAD_SIZES, "the sizes of DeltaNet's heads", dims, rule)
        if fault := delta_rule_fault(self, heads, device):
            raise UsageError(
                f"with this card and Triton, {fault}. Try {TESTED_TORCH}, or use the far slower --backend reference."
            )

    def attend_cached(self, rotated: Tensor, cache: KVCache, batch: DecodeBatch) -> Tensor:
        return decoding.attend_cached(rotated, cache, batch, self.target)

    def matmul(
        self,
        x: Quantized,
        weight: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None,
        dispatch: Dispatch | None,
    ) -> Tensor:
        weight = quantizers.expanded(weight, self.target)
        return products.expanded_matmul(x, weight, dtype, bias, dispatch, self.exact, self.target)

    def side_product(self, x: Tensor, weight: Tensor, dispatch: Dispatch | None, beside: Tensor) -> Tensor:
        return products.side_product(x, weight, dispatch, beside, self.exact, self.target)

    def add_adapter(self, out: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor, base: Quantized) -> None:
        adapters.add_adapter(out, x, lora_a, lora_b, products.is_always_ours(len(x), base), self.target)

    def attend(
        self, rotated: Tensor, heads: Heads, layout: PackedLayout
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self.exact or heads.window:
            out, log_totals = attention.attend(rotated, heads, layout, self.target)
        else:
            out, log_totals = library_attention.attend(rotated, heads, layout)
        return out, (out, log_totals)

    def delta_rule(self, inputs: DeltaInputs, heads: DeltaHeads, layout: PackedLayout) -> Tensor:
        return self.delta_rule_cached(
            inputs, layout.derived(family_cache, heads), layout.derived(family_plan)
        )
