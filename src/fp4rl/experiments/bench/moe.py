"""An expert block's forward pass, and what each of its optimizations is worth."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.backends import Dispatch, Quantized, get_backend
from fp4rl.experiments.bench.session import Session
from fp4rl.experiments.bench.timing import check_close, speedup, time_alternately
from fp4rl.models.architecture.specs import ExpertMLPSpec
from fp4rl.nn import GroupedLinear
from fp4rl.nn.routing import run_experts
from fp4rl.recipes import BF16


class _Block:
    """The same block written several ways. All of them start from the router's choices."""

    def __init__(self, session: Session) -> None:
        spec = session.moe.layers[0].mlp
        assert isinstance(spec, ExpertMLPSpec)
        device = session.device
        tokens = session.sizes.layer_tokens
        recipe = session.recipe("nvfp4-hopper")
        self.backend = session.backend
        self.experts = spec.count

        def grouped(inputs: int, outputs: int) -> GroupedLinear:
            return GroupedLinear(
                spec.count, inputs, outputs, recipe, device, torch.bfloat16, backend=self.backend
            )

        self.gate_up = grouped(spec.width, 2 * spec.hidden)
        self.down = grouped(spec.hidden, spec.width)
        self.gate_up.sync()
        self.down.sync()
        self.operand = self.down.recipe.activation
        generator = torch.Generator().manual_seed(0)
        popularity = torch.rand(self.experts, generator=generator) ** 2 + 0.05
        choices = torch.multinomial(popularity.expand(tokens, -1), spec.top_k, generator=generator)
        self.choices = choices.int().to(device)
        self.gates = torch.rand(choices.shape, generator=generator).softmax(-1).to(device)
        self.x = torch.randn(tokens, spec.width, generator=generator).to(device, torch.bfloat16)

    def ours(self) -> Tensor:
        return run_experts(
            self.gate_up.quantize_input(self.x), self.choices, self.gates, self.gate_up, self.down
        )

    def torch_bf16(self) -> Tensor:
        """PyTorch's grouped GEMM, with our own kernels for sorting, SwiGLU and combining."""
        backend = get_backend("auto", self.x.device)
        counts, sources, places = backend.dispatch(self.choices, self.experts)
        assert sources is not None and places is not None
        ends = counts.cumsum(0, dtype=torch.int32)
        gate_up = F.grouped_mm(self.x.index_select(0, sources), self.gate_up.weight.mT, offs=ends)
        hidden = backend.swiglu(gate_up, BF16, False, False)[0].expanded
        return backend.combine(F.grouped_mm(hidden, self.down.weight.mT, offs=ends), places, self.gates)

    def _quantize_alone(self, x: Tensor) -> Quantized:
        """With a pass of its own for the maximum, as when the producer does not hand one over."""
        return self.backend.quantize(
            x, self.operand, amax=torch.linalg.vector_norm(x, torch.inf, dim=1).float()
        )

    def loop(self) -> Tensor:
        out = torch.zeros_like(self.x, dtype=torch.float32)
        for expert in range(self.experts):
            tokens, ranks = torch.where(self.choices == expert)
            hidden = self.x[tokens]
            for layer in (self.gate_up, self.down):
                weight = Quantized(
                    *(None if part is None else part[expert] for part in layer.quantized_weight())
                )
                hidden = self.backend.matmul(self._quantize_alone(hidden), weight, torch.bfloat16, None, None)
                if layer is self.gate_up:
                    hidden = self.backend.swiglu(hidden, BF16, False, False)[0].expanded
            out.index_add_(0, tokens, hidden * self.gates[tokens, ranks, None])
        return out.bfloat16()

    def _dispatch_through_host(self) -> Dispatch:
        order = self.choices.flatten().argsort(stable=True)
        counts = torch.bincount(self.choices.flatten(), minlength=self.experts).tolist()
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        uploaded = torch.tensor(counts, dtype=torch.int32, device=order.device)
        return Dispatch(uploaded, (order // self.choices.shape[1]).int(), places.view_as(self.choices).int())

    def grouped(self, on_device: bool, reuse_maximum: bool) -> Tensor:
        backend = self.backend
        dispatch = (
            backend.dispatch(self.choices, self.experts) if on_device else self._dispatch_through_host()
        )
        assert dispatch.sources is not None and dispatch.places is not None
        in_one_pass = functools.partial(backend.quantize, operand=self.operand)
        quantize = in_one_pass if reuse_maximum else self._quantize_alone
        in_order = Dispatch(dispatch.counts)
        copied = quantize(self.x.index_select(0, dispatch.sources))
        gate_up = backend.matmul(copied, self.gate_up.quantized_weight(), torch.bfloat16, None, in_order)
        hidden = quantize(backend.swiglu(gate_up, BF16, False, False)[0].expanded)
        rows = backend.matmul(hidden, self.down.quantized_weight(), torch.bfloat16, None, in_order)
        return backend.combine(rows, dispatch.places, self.gates)


@torch.no_grad()
def moe_block(session: Session) -> dict[str, Any]:
    block = _Block(session)
    ladder: dict[str, Callable[[], Any]] = {
        "loop over experts": block.loop,
        "+ grouping": functools.partial(block.grouped, on_device=False, reuse_maximum=False),
        "+ metadata on the device": functools.partial(block.grouped, on_device=True, reuse_maximum=False),
        "+ no pass for the maximum": functools.partial(block.grouped, on_device=True, reuse_maximum=True),
        "+ fusion, quantizing before the copy": block.ours,
    }
    expected = block.ours()
    for name, variant in ladder.items():
        # Only the order of the final sum differs.
        check_close(variant(), expected, 1e-3, f"the block's variant {name!r}")
    # Two products in a row with 4-bit operands on both sides.
    check_close(expected, block.torch_bf16(), 0.35, "the block, against BF16,")
    *rungs, baseline = time_alternately(
        ladder | {"torch BF16 grouped GEMM": block.torch_bf16}, session.device
    )
    counts = torch.bincount(block.choices.flatten(), minlength=block.experts)
    return speedup(rungs[-1], baseline) | {
        "ladder": [rung.report() | {"against_loop": rungs[0].seconds / rung.seconds} for rung in rungs],
        "tokens_per_expert": {"least": int(counts.min()), "most": int(counts.max())},
    }
