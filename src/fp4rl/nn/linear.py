"""Linear layers: plain, after a norm, and after SwiGLU."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fp4rl.backends import Backend, BackendName, Norm
from fp4rl.errors import require_choice
from fp4rl.nn.activation import normalize, swiglu
from fp4rl.nn.compiled import outside_graphs
from fp4rl.nn.weight import QuantizedLayer
from fp4rl.recipes import RecipeLike

NormKind = Literal["rmsnorm", "layernorm"]


class Linear(torch.nn.Linear, QuantizedLayer):
    """A torch.nn.Linear whose three products run in a recipe's precision."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        recipe: RecipeLike = "nvfp4",
        device: Any = None,
        dtype: Any = None,
        *,
        backend: BackendName | Backend = "auto",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.configure(recipe, backend, f"{type(self).__name__}({in_features}, {out_features})")

    def forward(self, input: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        """`options` are those of QuantizedLayer.forward."""
        if options:
            return QuantizedLayer.forward(self, input, **options)
        return self.shaped_like(input, self.multiply(self.as_rows(input, self.in_features), source=input))

    def shaped_like(self, input: Tensor, rows: Tensor) -> Tensor:
        return rows if input.dim() == 2 else rows.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"


class NormLinear(Linear):
    """RMSNorm or LayerNorm, then a Linear. The norm writes its result already quantized."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        recipe: RecipeLike = "nvfp4",
        device: Any = None,
        dtype: Any = None,
        *,
        norm: NormKind = "rmsnorm",
        eps: float = 1e-6,
        backend: BackendName | Backend = "auto",
    ) -> None:
        require_choice("norm", norm, get_args(NormKind))
        super().__init__(in_features, out_features, bias, recipe, device, dtype, backend=backend)
        self.norm = norm
        self.eps = eps
        self.norm_weight = torch.nn.Parameter(self.weight.new_ones(in_features))
        self.norm_bias = (
            torch.nn.Parameter(self.weight.new_zeros(in_features)) if norm == "layernorm" else None
        )

    @outside_graphs
    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        rows = self.as_rows(input, self.in_features)
        norm = Norm(self.norm_weight, self.norm_bias, self.eps, centered=self.norm == "layernorm")
        normed, _ = normalize(rows, None, norm, self.input_form(rows.device), self.backend_on(rows.device))
        return self.shaped_like(input, self.project(normed))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, norm={self.norm}, eps={self.eps}"


class SwiGLULinear(Linear):
    """silu(gate) * up of an input [..., 2 * in_features], gate first, quantized as it is made; then a Linear."""

    @outside_graphs
    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        rows = self.as_rows(input, 2 * self.in_features)
        gated = swiglu(rows, self.input_form(rows.device), self.backend_on(rows.device))
        return self.shaped_like(input, self.project(gated))
