"""Short checks that a backend keeps its promises on this machine."""

import torch

from fp4rl.backends.cache import PAGE_TOKENS, SCRATCH_PAGE, CacheWrite, DecodeBatch, RowRuns, single_kv_cache
from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.protocol import Backend
from fp4rl.backends.records import (
    DeltaHeads,
    DeltaInputs,
    Dispatch,
    Heads,
    NVFP4Caching,
    Quantized,
    RotaryInputs,
)
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.backends.reference.quantizers import quantize
from fp4rl.backends.states import MANY_RUNS, decoding_plan, single_state_cache
from fp4rl.recipes import CacheFormat, Recipe

TESTED_TRITON = "3.6"
TESTED_TORCH = f"torch 2.11, which brings Triton {TESTED_TRITON}"
"""Each torch pins its own Triton, so it is torch that a user must change."""
PASSING_TRITONS = (TESTED_TRITON, "3.8")
"""The GPU tests have passed with these."""
_WITHIN_A_SPAN = 400
_RUN = 8
DELTA_RULE_ERROR = 0.02
"""The kernels round a state and its updates to BF16 on their way into each product, and the reference does not."""


def decoded_and_whole(
    backend: Backend,
    heads: Heads,
    fp8_cache: bool,
    device: torch.device,
    tokens: int,
    nvfp4_cache: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention at every position of a random sequence: decoded from the cache, and in one pass.

    The last position comes again, decoded alone: kernels spread a small batch over the card in another way.
    Then the last few come as one run of rows, as drafts do.
    """
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(tokens, heads.total * heads.dim, generator=generator).to(device, torch.bfloat16)
    angles = torch.randn(tokens, heads.dim // 2, generator=generator).to(device)
    layout = PackedLayout([(0, [tokens])], device)
    nvfp4 = NVFP4Caching(layout.positions, None, True) if nvfp4_cache else None
    rotation = RotaryInputs(layout.positions, angles.cos(), angles.sin(), None, None, 1e-6, fp8_cache, nvfp4)
    pages = -(-tokens // PAGE_TOKENS)
    cache_format: CacheFormat = "fp8" if fp8_cache else "bf16"
    if nvfp4_cache:
        cache_format = "nvfp4"
    cache = single_kv_cache(heads, cache_format, pages, device)
    rotated = backend.rotate(qkv, heads, rotation, CacheWrite(cache, layout.positions))
    page_table = torch.arange(pages, dtype=torch.int32, device=device).repeat(tokens, 1)
    batch = DecodeBatch(page_table, torch.zeros_like(layout.positions), layout.positions)
    together = backend.attend_cached(rotated, cache, batch)
    last = DecodeBatch(page_table[-1:], batch.prefix_lengths[-1:], layout.positions[-1:])
    alone = backend.attend_cached(rotated[-1:], cache, last)
    runs = RowRuns(torch.tensor([0, _RUN], device=device), _RUN)
    run = backend.attend_cached(
        rotated[-_RUN:], cache, last._replace(positions=layout.positions[-_RUN:], runs=runs)
    )
    whole = backend.attend(rotated, heads, layout)[0]
    return torch.cat([together, alone, run]), torch.cat([whole, whole[-1:], whole[-_RUN:]])


def decoding_differences(
    backend: Backend,
    heads: Heads,
    fp8_cache: bool,
    device: torch.device,
    tokens: int = 1100,
    nvfp4_cache: bool = False,
) -> int:
    """How many of those outputs differ. The full pass has a kernel of its own for sequences within one span."""
    lengths = {tokens, min(tokens, _WITHIN_A_SPAN)}
    pairs = (decoded_and_whole(backend, heads, fp8_cache, device, n, nvfp4_cache) for n in lengths)
    return sum(int(torch.ne(*pair).sum()) for pair in pairs)


def random_delta_inputs(heads: DeltaHeads, tokens: int, device: torch.device) -> DeltaInputs:
    """With heads that remember from a few tokens to hundreds."""
    generator = torch.Generator().manual_seed(0)
    shapes = [
        (tokens, heads.channels),
        (tokens, 2 * heads.value_heads),
        (heads.channels * heads.taps,),
        (heads.value_heads,),
    ]
    qkv, gates, kernel, decay_bias = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    log_rate = torch.linspace(-6, -1, heads.value_heads, device=device)
    return DeltaInputs(qkv.bfloat16(), gates.bfloat16(), kernel, log_rate, decay_bias)


def _delta_rule_results(
    backend: Backend, heads: DeltaHeads, prefix: int, length: int, device: torch.device
) -> list[torch.Tensor]:
    """The full pass's output, and the gradient of each input."""
    layout = PackedLayout([(prefix, [length])], device)
    inputs = random_delta_inputs(heads, layout.rows, device)
    out = backend.delta_rule(inputs, heads, layout)
    return [out, *backend.delta_rule_backward(inputs.qkv[:, : heads.outputs], inputs, heads, layout)]


def delta_rule_fault(
    backend: Backend, heads: DeltaHeads, device: torch.device, prefix: int = 21, length: int = 40
) -> str | None:
    """Compares both passes with the reference, and decoding with the full pass."""
    ours = _delta_rule_results(backend, heads, prefix, length, device)
    expected = _delta_rule_results(ReferenceBackend(), heads, prefix, length, torch.device("cpu"))
    for name, own, theirs in zip(("output", *DeltaInputs._fields), ours, expected, strict=True):
        error = float((own.cpu().float() - theirs.float()).norm() / theirs.float().norm())
        if not error <= DELTA_RULE_ERROR:
            what = "output" if name == "output" else f"gradient of {name}"
            return f"DeltaNet's {what} differs from the reference by {error:.2g}"
    inputs = random_delta_inputs(heads, prefix + length, device)
    cache = single_state_cache(heads, 2, device)
    for position in range(prefix + length):
        # Kernels take many sequences in another way, so every other pass has rows that only pad it.
        positions = torch.full([MANY_RUNS if position % 2 else 1], position, device=device)
        slots = torch.full_like(positions, SCRATCH_PAGE * PAGE_TOKENS)
        slots[0] = PAGE_TOKENS
        tokens = inputs._replace(qkv=inputs.qkv[positions], gates=inputs.gates[positions])
        plan = decoding_plan(DecodeBatch(positions[:, None], positions, positions), slots, None)
        if backend.exact and not torch.equal(
            backend.delta_rule_cached(tokens, cache, plan)[0], ours[0][position]
        ):
            return f"DeltaNet's decoding differs from its full pass at position {position}"
    return None


def product_error(backend: Backend, recipe: Recipe, device: torch.device, experts: int = 0) -> float:
    """A forward product's relative distance from FP64 arithmetic on operands that the CPU quantized."""
    generator = torch.Generator().manual_seed(0)
    counts = torch.tensor([150, 0, 42][:experts] if experts else [192], dtype=torch.int32)
    x = torch.randn(int(counts.sum()), 512, generator=generator).bfloat16()
    weight = torch.randn((experts, 160, 512) if experts else (160, 512), generator=generator)
    left = backend.quantize(x.to(device), recipe.activation, seed=1)
    right = backend.quantize(weight.to(device), recipe.weight, seed=1)
    ours = backend.matmul(left, right, torch.float32, None, Dispatch(counts.to(device)) if experts else None)
    by_expert = _in_fp64(quantize(x, recipe.activation, seed=1)).split(counts.tolist())
    matrices = _in_fp64(quantize(weight, recipe.weight, seed=1)).view(-1, 160, 512)
    expected = torch.cat([rows @ matrix.T for rows, matrix in zip(by_expert, matrices, strict=True)])
    return float((ours.cpu() - expected).norm() / expected.norm())


def _in_fp64(operand: Quantized) -> torch.Tensor:
    return operand.expanded.double() * (1 if operand.scale is None else operand.scale.unsqueeze(-1))
