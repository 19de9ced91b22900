"""One linear layer for each expert, run as a single product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Backend, BackendName, Dispatch
from fp4rl.errors import UsageError, require
from fp4rl.nn.weight import QuantizedLayer
from fp4rl.recipes import RecipeLike


class GroupedLinear(QuantizedLayer):
    """`weight` is [experts, out_features, in_features]; each expert's matrix has its own outer scale."""

    def __init__(
        self,
        experts: int,
        in_features: int,
        out_features: int,
        recipe: RecipeLike = "nvfp4",
        device: Any = None,
        dtype: Any = None,
        *,
        backend: BackendName | Backend = "auto",
    ) -> None:
        super().__init__()
        require(experts > 0, "experts", experts, "be at least 1")
        self.experts = experts
        self.in_features = in_features
        self.out_features = out_features
        self.weight = torch.nn.Parameter(
            torch.empty(experts, out_features, in_features, device=device, dtype=dtype)
        )
        self.configure(recipe, backend, f"GroupedLinear({experts}, {in_features}, {out_features})")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As torch.nn.Linear does."""
        torch.nn.init.uniform_(self.weight, -(self.in_features**-0.5), self.in_features**-0.5)

    def forward(self, x: Tensor, counts: Tensor | Sequence[int] | Dispatch, **options: Any) -> Tensor:  # type: ignore[override]
        """`x` [tokens, in_features] is sorted by expert. With `counts` on the GPU, the host never waits."""
        if isinstance(counts, Dispatch):
            return super().forward(x, counts, **options)
        rows = self.as_rows(x, self.in_features)
        counts = self._checked(torch.as_tensor(counts), len(rows)).to(x.device, torch.int32)
        return self.multiply(rows, counts, **options)

    def _checked(self, counts: Tensor, tokens: int) -> Tensor:
        if counts.shape != (self.experts,) or counts.is_floating_point():
            raise UsageError(
                f"counts is {counts.dtype} of shape {tuple(counts.shape)}, but must hold {self.experts} integers."
            )
        sound = (counts.sum() == tokens) & (counts.min() >= 0)
        if counts.is_cuda or torch.compiler.is_compiling():
            torch._assert_async(sound, "counts must not be negative and must add up to the rows of x")
        else:
            rule = f"not be negative and add up to the {tokens} rows of x"
            require(bool(sound), "counts", counts.tolist(), rule)
        return counts.contiguous()

    def extra_repr(self) -> str:
        return f"{self.experts}, {self.in_features}, {self.out_features}, recipe={self.recipe.name}"
