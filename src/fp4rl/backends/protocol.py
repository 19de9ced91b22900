"""What a backend must compute."""

from typing import Literal, Protocol

import torch
from torch import Tensor

from fp4rl.backends.cache import CacheWrite, DecodeBatch, KVCache
from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.records import (
    DeltaHeads,
    DeltaInputs,
    Dispatch,
    Gating,
    Heads,
    Norm,
    Quantized,
    RotaryInputs,
    Temperature,
    TokenScores,
)
from fp4rl.backends.states import StateCache, StatePlan
from fp4rl.recipes import Operand, Recipe

BackendName = Literal["auto", "reference", "portable", "hopper", "blackwell"]


class Backend(Protocol):
    """Plain tensor functions, without autograd. Matrices are [rows, K] and products sum over K.

    If `exact`, a row's forward result has the same bits whatever else is in the call. Functions for the
    backward pass may sum in any order.
    """

    name: str
    exact: bool
    supports_graphs: bool
    expands_to_e4m3: bool
    """Whether values that fit E4M3 are held in it, and so are small enough to save as they are."""
    row_multiple: int
    """Packed batches run best when padded to a multiple of this many rows."""

    def arithmetic(self, recipe: Recipe) -> str:
        """One line for people: what runs this recipe's products, and whether FP4 is native or emulated."""

    def check_attention(self, heads: Heads, fp8_cache: bool, device: torch.device) -> None:
        """Refuse heads that the kernels cannot serve, or cannot serve exactly."""

    def check_nvfp4_cache(self, heads: Heads, device: torch.device) -> None:
        """The same, for an NVFP4 cache."""

    def check_delta_rule(self, heads: DeltaHeads, device: torch.device) -> None:
        """The same, for Gated DeltaNet."""

    def quantize(
        self,
        x: Tensor,
        operand: Operand,
        *,
        pack: bool = False,
        seed: int | None = None,
        amax: Tensor | None = None,
        out: Quantized | None = None,
        changed: Tensor | None = None,
        moments: Tensor | None = None,
    ) -> Quantized:
        """Quantize [rows, K], or [experts, rows, K] with an outer scale for each expert.

        `pack` also keeps the packed form. `amax` replaces the measured maximum. `out`
        is overwritten in place, and the number of its FP4 codes that change is added to `changed`.
        `moments`, FP32 [K] or [experts, K], are an NVFP4 weight's input moments, which choose its block scales.
        """

    def quantize_columns(
        self,
        x: Tensor,
        operand: Operand,
        rows: Tensor | None,
        *,
        factor: Tensor | None = None,
        row_amax: Tensor | None = None,
        seed: int | None = None,
    ) -> Quantized:
        """Quantize the transpose of (x * factor[:, None])[rows], where row -1 is zeros."""

    def transpose(self, quantized: Quantized, rows: Tensor | None = None) -> Tensor:
        """The transposed values of an E4M3 operand, [..., K, rows], unchanged. Row -1 is zeros."""

    def expand(self, quantized: Quantized) -> Tensor:
        """The values, made from the packed form if they are on the meta device."""

    def dequantize(self, quantized: Quantized) -> Tensor:
        """Decode to BF16, outer scale included."""

    def norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, operand: Operand, pack: bool, keep: bool
    ) -> tuple[Quantized, Tensor, Tensor | None]:
        """The quantized norm of x + residual, that sum, and if `keep` the unquantized norm."""

    def norm_backward(
        self, gradient: Tensor, stream_gradient: Tensor | None, stream: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """Gradients of the normalized sum (plus `stream_gradient`) and of the gain."""

    def swiglu(
        self, gate_up: Tensor, operand: Operand, pack: bool, keep: bool, gating: Gating = "silu"
    ) -> tuple[Quantized, Tensor | None]:
        """The quantized gating(gate) * up, and if `keep` the unquantized one."""

    def swiglu_backward(self, gradient: Tensor, gate_up: Tensor, gating: Gating = "silu") -> Tensor: ...

    def matmul(
        self,
        x: Quantized,
        weight: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None,
        dispatch: Dispatch | None,
    ) -> Tensor:
        """x·weightᵀ + bias. With `dispatch`, each sorted row meets its own expert's matrix."""

    def add_product(self, out: Tensor, x: Quantized, weight: Quantized, dispatch: Dispatch | None) -> None:
        """Adds matmul()'s result to `out` in place, for a small K. `weight` may be a transposed view."""

    def side_product(self, x: Tensor, weight: Tensor, dispatch: Dispatch | None, beside: Tensor) -> Tensor:
        """matmul() of BF16 operands. It may run alongside the last call, a product of the same x that made `beside`."""

    def shrink(self, x: Tensor, lora_a: Tensor) -> Tensor:
        """A dense adapter's BF16 x·lora_aᵀ. It may sum in another order than matmul()."""

    def add_adapter(self, out: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor, base: Quantized) -> None:
        """shrink(), then add_product() with `lora_b`. The last call made `out`, as matmul() of x and `base`."""

    def input_gradient(
        self, gradient: Quantized, weight: Quantized, dtype: torch.dtype, counts: Tensor | None
    ) -> Tensor:
        """gradient·weightᵀ, where `weight` is already transposed and may be a strided view."""

    def weight_gradient(
        self, gradient: Quantized, x: Quantized, counts: Tensor | None, into: Tensor | None
    ) -> Tensor:
        """FP32 gradient·xᵀ of two transposed operands, added to `into` if that is given.

        With `counts`, each expert's run of tokens gives a matrix of its own.
        """

    def rotate(self, qkv: Tensor, heads: Heads, rotation: RotaryInputs, write: CacheWrite | None) -> Tensor:
        """Normalize and rotate queries and keys: BF16 [tokens, heads.total, dim]. Also fills the cache."""

    def rotate_backward(
        self, gradient: Tensor, qkv: Tensor, heads: Heads, rotation: RotaryInputs
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Gradients of qkv and of the two gains. Rounding passes gradients straight through."""

    def attend(
        self, rotated: Tensor, heads: Heads, layout: PackedLayout
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Causal attention [tokens, heads.query, dim], and what attend_backward needs."""

    def attend_backward(
        self, gradient: Tensor, rotated: Tensor, saved: tuple[Tensor, ...], heads: Heads, layout: PackedLayout
    ) -> Tensor: ...

    def attend_cached(self, rotated: Tensor, cache: KVCache, batch: DecodeBatch) -> Tensor:
        """Attention of each sequence's new tokens over the cache, which already holds them."""

    def delta_rule(self, inputs: DeltaInputs, heads: DeltaHeads, layout: PackedLayout) -> Tensor:
        """Gated DeltaNet's convolution and recurrence: BF16 [tokens, heads.outputs]."""

    def delta_rule_cached(self, inputs: DeltaInputs, cache: StateCache, plan: StatePlan) -> Tensor:
        """The same for runs that go on from the cache, and advance it. Rows outside all runs get zeros."""

    def delta_rule_backward(
        self, gradient: Tensor, inputs: DeltaInputs, heads: DeltaHeads, layout: PackedLayout
    ) -> DeltaInputs:
        """The gradient of each input."""

    def copy_drafts(self, table: Tensor, contexts: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """The `depth` tokens that a table of n-grams expects after each context, and each one's kind of match.

        ngrams.py describes both arguments.
        """

    def score(self, logits: Tensor, tokens: Tensor, temperature: Temperature) -> TokenScores: ...

    def sample(self, logits: Tensor, uniforms: Tensor, temperature: Temperature) -> tuple[Tensor, Tensor]:
        """Tokens drawn by inverting the CDF at FP64 `uniforms`, and the log-probs that score() gives them."""

    def logits_gradient(
        self, logits: Tensor, tokens: Tensor, log_normalizer: Tensor, gradient: Tensor, temperature: float
    ) -> Tensor:
        """The BF16 gradient of the logits, given that of the tokens' log-probs. May overwrite `logits`."""

    def route(
        self, logits: Tensor, top_k: int, renormalize: bool, forced: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32, best first, ties to the lower index, or `forced`) and FP32 gates."""

    def dispatch(self, choices: Tensor, experts: int) -> Dispatch:
        """Sort the choices [tokens, top_k] by expert, stably."""

    def combine(self, rows: Tensor, places: Tensor, gates: Tensor | None) -> Tensor:
        """Each token's gated sum of its sorted rows, added in the order of its choices."""

    def combine_backward(
        self, gradient: Tensor, rows: Tensor, places: Tensor, gates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Gradients of the rows and of the gates."""
