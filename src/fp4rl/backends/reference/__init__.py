"""The backend in plain PyTorch. It runs anywhere, and every kernel is tested against it.

Exact mode sums in FP64 and then rounds. The order of a sum can still change the last bit of the FP64 result,
but that almost never survives the rounding.
"""

import torch
from torch import Tensor

from fp4rl.backends import ngrams
from fp4rl.backends.cache import DecodeBatch, KVCache
from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.records import DeltaHeads, DeltaInputs, Dispatch, Heads, Quantized
from fp4rl.backends.reference import (
    attention,
    delta_rule,
    experts,
    logprobs,
    producers,
    products,
    quantizers,
    rotary,
)
from fp4rl.backends.states import StateCache, StatePlan, family_cache, family_plan
from fp4rl.errors import require
from fp4rl.formats.scale_rules import BLOCK
from fp4rl.recipes import Recipe


class ReferenceBackend:
    name = "reference"
    supports_graphs = False
    expands_to_e4m3 = False
    row_multiple = 1

    quantize = staticmethod(quantizers.quantize)
    quantize_columns = staticmethod(quantizers.quantize_columns)
    transpose = staticmethod(quantizers.transpose)
    expand = staticmethod(quantizers.expand)
    dequantize = staticmethod(quantizers.dequantize)
    norm = staticmethod(producers.norm)
    norm_backward = staticmethod(producers.norm_backward)
    swiglu = staticmethod(producers.swiglu)
    swiglu_backward = staticmethod(producers.swiglu_backward)
    input_gradient = staticmethod(products.input_gradient)
    weight_gradient = staticmethod(products.weight_gradient)
    rotate = staticmethod(rotary.rotate)
    rotate_backward = staticmethod(rotary.rotate_backward)
    attend_backward = staticmethod(attention.attend_backward)
    delta_rule_backward = staticmethod(delta_rule.delta_rule_backward)
    score = staticmethod(logprobs.score)
    sample = staticmethod(logprobs.sample)
    copy_drafts = staticmethod(ngrams.copy_drafts)
    logits_gradient = staticmethod(logprobs.logits_gradient)
    route = staticmethod(experts.route)
    dispatch = staticmethod(experts.dispatch)
    combine = staticmethod(experts.combine)
    combine_backward = staticmethod(experts.combine_backward)

    def __init__(self, exact: bool = True) -> None:
        self.exact = exact
        self._product_dtype = torch.float64 if exact else products.FASTEST_PRECISION
        self._attention_dtype = torch.float64 if exact else torch.bfloat16

    def arithmetic(self, recipe: Recipe) -> str:
        formats = {recipe.activation.format.upper(), recipe.weight.format.upper()}
        sums = "FP64 sums" if self.exact else "FP32 sums and BF16 library attention"
        return f"{' and '.join(sorted(formats))} emulated in PyTorch, with {sums}"

    def check_attention(self, heads: Heads, fp8_cache: bool, device: torch.device) -> None:
        """Any heads will do."""

    def check_nvfp4_cache(self, heads: Heads, device: torch.device) -> None:
        rule = f"be a multiple of {BLOCK} for an NVFP4 cache. Use --kv-cache fp8"
        require(heads.dim % BLOCK == 0, "head_dim", heads.dim, rule)

    def check_delta_rule(self, heads: DeltaHeads, device: torch.device) -> None:
        """Any heads will do."""

    def matmul(
        self,
        x: Quantized,
        weight: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None,
        dispatch: Dispatch | None,
    ) -> Tensor:
        return products.matmul(x, weight, dtype, bias, dispatch, self._product_dtype)

    def add_product(self, out: Tensor, x: Quantized, weight: Quantized, dispatch: Dispatch | None) -> None:
        out += self.matmul(x, weight, out.dtype, None, dispatch)

    def side_product(self, x: Tensor, weight: Tensor, dispatch: Dispatch | None, beside: Tensor) -> Tensor:
        return self.matmul(Quantized(x), Quantized(weight), torch.bfloat16, None, dispatch)

    def shrink(self, x: Tensor, lora_a: Tensor) -> Tensor:
        return self.matmul(Quantized(x), Quantized(lora_a), torch.bfloat16, None, None)

    def add_adapter(self, out: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor, base: Quantized) -> None:
        self.add_product(out, Quantized(self.shrink(x, lora_a)), Quantized(lora_b), None)

    def attend(
        self, rotated: Tensor, heads: Heads, layout: PackedLayout
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        attended = attention.attend(rotated.to(self._attention_dtype), heads, layout)
        return producers.narrowed(attended, torch.bfloat16), ()

    def attend_cached(self, rotated: Tensor, cache: KVCache, batch: DecodeBatch) -> Tensor:
        return attention.attend_cached(rotated, cache, batch, self._attention_dtype)

    def delta_rule(self, inputs: DeltaInputs, heads: DeltaHeads, layout: PackedLayout) -> Tensor:
        return self.delta_rule_cached(
            inputs, layout.derived(family_cache, heads), layout.derived(family_plan)
        )

    def delta_rule_cached(self, inputs: DeltaInputs, cache: StateCache, plan: StatePlan) -> Tensor:
        return delta_rule.delta_rule_cached(
            inputs, cache, plan, torch.float64 if self.exact else torch.float32
        )
