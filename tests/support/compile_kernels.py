"""Compiles every kernel for a card that need not be present: python -m tests.support.compile_kernels [90] [MODEL]"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from fp4rl.backends import (
    CacheWrite,
    DecodeBatch,
    Dispatch,
    Heads,
    Norm,
    PackedLayout,
    PagedCache,
    Quantized,
    RotaryInputs,
)
from fp4rl.backends.blackwell import BlackwellBackend
from fp4rl.backends.hopper import HopperBackend
from fp4rl.models import ModelConfig
from fp4rl.recipes import get_recipe
from tests.support.published import PUBLISHED

CPU = torch.device("cpu")
QWEN3_HEADS = Heads(32, 8, 128, 0.088)


def compile_only(capability):
    """Turns every launch into a compilation, and returns the growing collection of compiled kernels."""

    class AbsentCard:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    compiled, run = {}, triton.JITFunction.run

    def compile_instead(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentCard())
    triton.JITFunction.run = compile_instead
    return compiled


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def launch_linear_kernels(backend, recipe, width=2560, mlp_width=9728):
    x = backend.norm(
        bf16(512, width),
        bf16(512, width),
        Norm(torch.ones(width), None, 1e-6),
        recipe.activation,
        False,
        False,
    )[0]
    backend.swiglu(bf16(2, 2 * mlp_width), recipe.activation, True, False)
    weight = backend.quantize(torch.zeros(256, width), recipe.weight, pack=True)
    changed = torch.zeros((), dtype=torch.int64)
    backend.quantize(
        torch.zeros(256, width), recipe.weight, out=weight, changed=changed, moments=torch.ones(width)
    )
    backend.dequantize(weight.compact())
    experts = backend.quantize(torch.zeros(2, 256, width), recipe.weight)
    for rows in (16, 512):
        some = backend.quantize(bf16(rows, width), recipe.activation)
        backend.matmul(some, weight, torch.bfloat16, None, None)
        backend.matmul(
            x, experts, torch.bfloat16, None, Dispatch(torch.zeros(2).int(), torch.zeros(rows).int())
        )
    gradient = backend.quantize_columns(bf16(512, 512), recipe.wgrad_gradient, None)
    saved = Quantized(
        backend.transpose(x) if recipe.wgrad_activation.source == "reused" else bf16(512, width).T
    )
    backend.weight_gradient(gradient, saved, None, torch.zeros(512, width))
    backend.weight_gradient(gradient, saved, torch.zeros(2).int(), torch.zeros(2, 512, width))


def launch_attention_kernels(backend, cache_format, heads=QWEN3_HEADS, head_norms=True):
    layout, gain = PackedLayout([(3, [5])], CPU), torch.ones(heads.dim) if head_norms else None
    cache = PagedCache(1, heads, cache_format, CPU)
    qkv, table = bf16(8, heads.total * heads.dim), torch.zeros(8, heads.dim // 2)
    rotation = RotaryInputs(layout.positions, table, table, gain, gain, 1e-6, cache.is_fp8)
    rotated = backend.rotate(qkv, heads, rotation, CacheWrite(cache, 0, layout.positions))
    backend.attend_cached(
        rotated, cache, 0, DecodeBatch(torch.zeros(8, 4).int(), layout.positions, layout.positions)
    )
    out, saved = HopperBackend().attend(rotated, heads, layout)
    backend.rotate_backward(backend.attend_backward(out, rotated, saved, heads, layout), qkv, heads, rotation)


def launch_adapter_kernels(backend):
    by_expert = Dispatch(torch.zeros(2).int())
    for rows, weight, dispatch in (
        (16, bf16(512, 48), None),
        (512, bf16(48, 512).T, None),
        (16, bf16(2, 512, 16), by_expert),
        (512, bf16(2, 512, 16), by_expert),
    ):
        backend.add_product(
            bf16(rows, 512), Quantized(bf16(rows, weight.shape[-1])), Quantized(weight), dispatch
        )


def launch_other_kernels(backend, vocabulary=151936, width=2560):
    logits = bf16(2, vocabulary)
    tokens, _ = backend.sample(logits, torch.zeros(2).double(), 1.0)
    backend.logits_gradient(
        logits, tokens, backend.score(logits, tokens, 1.0).log_normalizer, torch.zeros(2), 1.0
    )
    backend.norm_backward(bf16(2, width), bf16(2, width), bf16(2, width), Norm(torch.ones(width), None, 1e-6))
    backend.swiglu_backward(bf16(2, 768), bf16(2, 1536))
    choices, gates = backend.route(torch.zeros(2, 128), 8, True, None)
    places = backend.dispatch(choices, 128).places
    backend.combine_backward(backend.combine(bf16(16, 2048), places, gates), bf16(16, 2048), places, gates)


def launch_for_model(backend, config):
    for recipe in map(get_recipe, ("nvfp4", "nvfp4-hopper-fast")):
        launch_linear_kernels(backend, recipe, config.width, config.mlp_width)
        launch_attention_kernels(backend, recipe.kv_cache, config.heads, config.head_norms)
    launch_other_kernels(backend, config.vocabulary, config.width)


def main(capability, model=None):
    compiled, backend = compile_only(capability), HopperBackend() if capability == 90 else BlackwellBackend()
    if model:
        launch_for_model(backend, ModelConfig.from_dict(PUBLISHED[model]))
        return list(compiled.values())
    # The dense native product is PyTorch's own kernel.
    torch._scaled_mm = lambda a, b, *scales, out_dtype: torch.zeros(len(a), b.shape[1])
    for name in ("nvfp4", "nvfp4-hopper-fast"):
        launch_linear_kernels(backend, get_recipe(name))
        launch_attention_kernels(backend, get_recipe(name).kv_cache)
    backend.quantize(bf16(16, 608), get_recipe("nvfp4-w4a8").activation, pack=True)
    launch_adapter_kernels(backend)
    launch_other_kernels(backend)
    return list(compiled.values())


def machine_code(cubin):
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.run(
            [tools / "nvdisasm", "-c", "--no-dataflow", file.name], capture_output=True, text=True, check=True
        ).stdout


def reads_a_lost_value(cubin):
    """When ptxas drops a value that is still needed, it reads R1, the stack pointer, in its place."""
    return bool(re.search(r"(UNPACK_B|LOP3|SHF|FMUL|HADD2|SEL)\S* [^;]*, R1\b", machine_code(cubin)))


if __name__ == "__main__":
    for kernel in main(int(sys.argv[1]) if sys.argv[1:] else 90, *sys.argv[2:]):
        ptx = kernel.asm["ptx"]
        instructions = {
            "fp4": "mxf4nvf4",
            "tcgen05": "tcgen05.mma",
            "wgmma": "wgmma.mma_async",
            "mma.sync": "mma.sync",
        }
        cores = next((name for name, instruction in instructions.items() if instruction in ptx), "none")
        verdict = "miscompiled" if reads_a_lost_value(kernel.asm["cubin"]) else "sound"
        print(kernel.name, cores, kernel.metadata.shared, verdict)
