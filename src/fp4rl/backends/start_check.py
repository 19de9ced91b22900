"""What a backend must pass before it starts on a card, or with a Triton, that it has never run on."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.protocol import Backend
from fp4rl.backends.records import Dispatch, Heads, Norm, Quantized, RotaryInputs
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.backends.self_check import TESTED_TORCH, decoded_and_whole
from fp4rl.errors import Fp4rlError
from fp4rl.recipes import BF16, Operand, get_recipe

# Twice what two results can differ by when each is rounded to BF16. FP8 cores' short sums stay below that too.
_ROUNDING = 8e-3
_HEADS = Heads(query=4, kv=2, dim=64, softmax_scale=0.125)
_FORMATS = (
    Operand("nvfp4", "row"),
    Operand("nvfp4", "row", scales="four_over_six"),
    Operand("nvfp4", "tensor", scales="fp8_exact"),
    Operand("fp8", "row"),
    Operand("mxfp8"),
)
# Sums of FP4 times FP4 are often exact in any order, so these have wider activations.
_RECIPES = ("bf16", "nvfp4-w4a16", "nvfp4-hopper-w4a8")
_ROWS, _COLUMNS, _DEPTH = 384, 256, 512
_COUNTS = (200, 0, 184)


class Noise:
    """The same numbers on every device, without touching torch's own generators."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        sizes = torch.rand(shape, generator=self.generator, dtype=torch.float32).mul(-4).exp()
        normal = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return (4 * normal * sizes).to(self.device, torch.bfloat16)

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _quantizers(backend: Backend, noise: Noise) -> Iterator[Tensor | None]:
    # Blocks over twenty binades reach the smallest scales.
    x = noise(16, _DEPTH) * torch.tensor([2.0 ** -(i // 24) for i in range(_DEPTH)]).to(
        noise.device, torch.bfloat16
    )
    for operand in _FORMATS:
        quantized = backend.quantize(x, operand, pack=True)
        yield from (quantized.values, quantized.block_scales, backend.dequantize(quantized.compact()))


def _operands(backend: Backend, noise: Noise) -> Iterator[tuple[Quantized, Quantized, Dispatch | None]]:
    for recipe in map(get_recipe, _RECIPES):
        # The dense depth fills no last tile, and tiles of each size pad it with another number of zeros.
        # Experts are narrow, because Hopper's wide tiles have no room for FP32 results.
        for experts, columns, depth in (((), _COLUMNS, _DEPTH + 64), ((len(_COUNTS),), 128, _DEPTH)):
            x = backend.quantize(noise(_ROWS, depth), recipe.activation)
            weight = backend.quantize(noise(*experts, columns, depth), recipe.weight, pack=True)
            yield x, weight, Dispatch(noise.integers(_COUNTS)) if experts else None


def _products(backend: Backend, noise: Noise) -> Iterator[Tensor | None]:
    for x, weight, dispatch in _operands(backend, noise):
        yield backend.matmul(x, weight, torch.bfloat16, None, dispatch)
    out = noise(8, _COLUMNS)
    backend.add_product(out, Quantized(noise(8, 16)), Quantized(noise(_COLUMNS, 16)), None)
    yield out


def _gradients(backend: Backend, noise: Noise) -> Iterator[Tensor | None]:
    for operand in (BF16, Operand("fp8")):
        gradient, x, weight = noise(_ROWS, _COLUMNS), noise(_ROWS, _DEPTH), noise(_DEPTH, _COLUMNS)
        left, right = (backend.quantize(tensor, operand) for tensor in (gradient, weight))
        yield backend.input_gradient(left, right, torch.bfloat16, None)
        left, right = (backend.quantize_columns(tensor, operand, None) for tensor in (gradient, x))
        for counts in (None, noise.integers((208, 0, 176))):
            yield backend.weight_gradient(left, right, counts, None)


def _norms(backend: Backend, noise: Noise) -> Iterator[Tensor | None]:
    x, gradient, gate_up = noise(8, _DEPTH), noise(8, _DEPTH), noise(8, 2 * _DEPTH)
    norm = Norm(noise(_DEPTH).float(), None, 1e-6)
    yield backend.norm(x, gradient, norm, BF16, False, False)[0].values
    yield from backend.norm_backward(gradient, None, x, norm)
    yield backend.swiglu(gate_up, BF16, False, False)[0].values
    yield backend.swiglu_backward(gradient, gate_up)


def _attention(backend: Backend, noise: Noise) -> Iterator[Tensor | None]:
    layout = PackedLayout([(70, [9, 81])], noise.device)
    qkv, angles = noise(layout.rows, _HEADS.total * _HEADS.dim), noise(layout.rows, _HEADS.dim // 2).float()
    rotation = RotaryInputs(layout.positions, angles.cos(), angles.sin(), None, None, 1e-6, False)
    rotated = qkv.view(-1, _HEADS.total, _HEADS.dim)
    out, saved = backend.attend(rotated, _HEADS, layout)
    yield from (out, backend.rotate(qkv, _HEADS, rotation, None))
    yield backend.attend_backward(noise(*out.shape), rotated, saved, _HEADS, layout)
    yield backend.rotate_backward(rotated, qkv, _HEADS, rotation)[0]
    for fp8_cache in (False, True):
        yield decoded_and_whole(backend, _HEADS, fp8_cache, noise.device, tokens=8)[0]


def _logprobs(backend: Backend, noise: Noise) -> Iterator[Tensor | None]:
    logits, tokens = noise(4, 5000), noise.integers((0, 7, 4096, 4999)).long()
    scores = backend.score(logits, tokens, 0.7)
    yield from scores
    yield backend.logits_gradient(logits, tokens, scores.log_normalizer, noise(4).float(), 0.7)


def _routing(backend: Backend, noise: Noise) -> Iterator[Tensor | None]:
    choices, gates = backend.route(noise(8, 12).float(), 2, True, None)
    dispatch = backend.dispatch(choices, 12)
    assert dispatch.places is not None
    yield from (choices, gates, *dispatch, backend.combine(noise(16, _DEPTH), dispatch.places, gates))


def _products_alone(backend: Backend, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    """FP32 results show a changed order of summation at once. BF16 ones reach the library's kernels."""
    for x, weight, dispatch in _operands(backend, noise):
        for dtype in (torch.float32, torch.bfloat16):
            whole = backend.matmul(x, weight, dtype, None, dispatch)
            for rows in (3, 40, _COUNTS[0]) if dtype == torch.float32 else (40,):
                few = Quantized(x.expanded[:rows], None if x.scale is None else x.scale[:rows])
                first_expert = dispatch and Dispatch(noise.integers((rows, 0, 0)))
                for form in [weight] if weight.codes is None else [weight, weight.packed_only()]:
                    yield backend.matmul(few, form, dtype, None, first_expert), whole[:rows]


def _norms_alone(backend: Backend, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    """Above 512 rows, each has fewer warps."""
    x, norm = noise(520, 1024), Norm(noise(1024).float(), None, 1e-6)
    operand = get_recipe("nvfp4-hopper").activation
    few, many = (backend.norm(rows, None, norm, operand, False, True) for rows in (x[:64], x))
    assert few[2] is not None and many[2] is not None
    yield from ((few[0].expanded, many[0].expanded[:64]), (few[2], many[2][:64]))


def _logprobs_alone(backend: Backend, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    logits = noise(16, 5000)
    tokens, sampled = backend.sample(logits, noise(16).double().sigmoid(), 0.7)
    yield backend.score(logits[:12], tokens[:12], 0.7).logprobs, sampled[:12]


def _against_reference(
    results: Callable[[Backend, Noise], Iterator[Tensor | None]],
    tolerance: float,
    backend: Backend,
    device: torch.device,
) -> str | None:
    references = results(ReferenceBackend(), Noise(torch.device("cpu")))
    for ours, expected in zip(results(backend, Noise(device)), references, strict=True):
        if ours is not None and expected is not None:
            error = float((ours.cpu().double() - expected.double()).norm() / expected.double().norm())
            if not error <= tolerance:
                return f"differ from the reference by {error:.2g}"
    return None


def _invariance(
    pairs: Callable[[Backend, Noise], Iterator[tuple[Tensor, Tensor]]],
    backend: Backend,
    device: torch.device,
) -> str | None:
    if backend.exact and not all(torch.equal(a.float(), b.float()) for a, b in pairs(backend, Noise(device))):
        return "depend on the rest of the batch, which only --no-exact allows"
    return None


CHECKS: tuple[tuple[str, Callable[[Backend, torch.device], str | None]], ...] = (
    ("quantizers", partial(_against_reference, _quantizers, 0.0)),
    ("products", partial(_against_reference, _products, _ROUNDING)),
    ("products", partial(_invariance, _products_alone)),
    ("backward products", partial(_against_reference, _gradients, _ROUNDING)),
    ("norms and SwiGLU", partial(_against_reference, _norms, _ROUNDING)),
    ("norms", partial(_invariance, _norms_alone)),
    # The kernels also round softmax weights and their gradients to BF16.
    ("attention kernels", partial(_against_reference, _attention, 2 * _ROUNDING)),
    ("log-probs", partial(_against_reference, _logprobs, _ROUNDING)),
    ("log-probs", partial(_invariance, _logprobs_alone)),
    ("routing kernels", partial(_against_reference, _routing, _ROUNDING)),
)


def _run_checks(backend: Backend, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for name, check in CHECKS:
        cause = None
        try:
            fault = check(backend, device)
        # Triton's errors have no base class in common with torch's.
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]
            fault, cause = f"could not run ({type(error).__name__}: {last_line})", error
        if fault:
            raise Fp4rlError(
                f"backend {backend.name!r} failed its start-up check: its {name} {fault}. "
                f"Try {TESTED_TORCH}, or use the far slower --backend reference."
            ) from cause


def check_before_start(backend: Backend, device: torch.device, untested: str) -> None:
    """`untested` says what has never run. Decoding is compared with the full pass later, for each model's heads."""
    warnings.warn(
        f"{untested}. It now checks itself, which takes a minute or two the first time", stacklevel=2
    )
    # The caller may be inside a forward pass. A new thread has none of its autocast, hooks or modes.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_run_checks, backend, device).result()
