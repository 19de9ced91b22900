"""Kernels tuned for H100 and H200. These cards have no FP4 cores: FP4 values run exactly on FP8 or BF16 ones."""

import torch
from torch import Tensor

from fp4rl.backends.cache import DecodeBatch, KVCache
from fp4rl.backends.hopper import cached_attention, nvrtc, products
from fp4rl.backends.kernels.backend import KernelBackend
from fp4rl.backends.kernels.target import HOPPER
from fp4rl.backends.records import Dispatch, Quantized
from fp4rl.recipes import Recipe


class HopperBackend(KernelBackend):
    name = "hopper"
    target = HOPPER
    expands_to_e4m3 = True

    def arithmetic(self, recipe: Recipe) -> str:
        line = super().arithmetic(recipe)
        if recipe.weight.format == "nvfp4" and not nvrtc.is_available():
            line += "; without cuda-bindings, packed weights are expanded before every product"
        return line

    def matmul(
        self,
        x: Quantized,
        weight: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None,
        dispatch: Dispatch | None,
    ) -> Tensor:
        return products.matmul(x, weight, dtype, bias, dispatch, self.exact)

    def attend_cached(self, rotated: Tensor, cache: KVCache, batch: DecodeBatch) -> Tensor:
        if plan := cached_attention.choose_plan(
            len(batch.page_table), batch.longest_run, cache.heads, cache.format, rotated.device
        ):
            return cached_attention.attend_cached(rotated, cache, batch, plan)
        return super().attend_cached(rotated, cache, batch)
