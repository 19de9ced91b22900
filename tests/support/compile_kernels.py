"""Compiles a backend's kernels for cards that need not be present, and prints a line of JSON about each.

python -m tests.support.compile_kernels BACKEND CAPABILITY[,CAPABILITY...] [quick | hybrid | start-check | MODEL]
"""

import itertools
import json
import re
import struct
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
    DeltaHeads,
    Dispatch,
    Heads,
    Norm,
    NVFP4Caching,
    PackedLayout,
    Quantized,
    RotaryInputs,
    RowRuns,
)
from fp4rl.backends.blackwell import BlackwellBackend
from fp4rl.backends.cache import single_kv_cache
from fp4rl.backends.hopper import HopperBackend
from fp4rl.backends.portable import PortableBackend
from fp4rl.backends.self_check import random_delta_inputs
from fp4rl.backends.start_check import CHECKS, Noise
from fp4rl.backends.states import decoding_plan, family_cache
from fp4rl.models import ModelConfig
from fp4rl.recipes import get_recipe
from tests.support.published import PUBLISHED

CPU = torch.device("cpu")
QWEN3_HEADS = Heads(32, 8, 128, 0.088)
EXECUTABLE = 4
INSTRUCTION_BYTES = 16


def compile_only(capability, run=triton.JITFunction.run):
    """Turns every launch into a compilation, and returns the growing collection of compiled kernels."""

    class AbsentCard:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            # Triton remembers each device's target.
            return capability

        def get_current_stream(self, device):
            return 0

    compiled = {}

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
    # A few wide rows have a kernel of their own.
    for rows in (2, 64):
        backend.swiglu(bf16(rows, 2 * mlp_width), recipe.activation, True, False)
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
    # A window matters only to long sequences, which have a kernel of their own.
    length = 1100 if heads.window else 5
    layout, gain = PackedLayout([(3, [length])], CPU), torch.ones(heads.dim) if head_norms else None
    cache = single_kv_cache(heads, cache_format, 1, CPU)
    qkv, table = bf16(layout.rows, heads.total * heads.dim), torch.zeros(8, heads.dim // 2)
    nvfp4 = NVFP4Caching(layout.positions, torch.zeros(heads.kv, heads.dim), True) if cache.is_nvfp4 else None
    rotation = RotaryInputs(layout.positions, table, table, gain, gain, 1e-6, cache.is_fp8, nvfp4)
    rotated = backend.rotate(qkv, heads, rotation, CacheWrite(cache, layout.positions))
    batch = DecodeBatch(torch.zeros(8, 4).int(), layout.positions[:8], layout.positions[:8])
    backend.attend_cached(rotated[:8], cache, batch._replace(runs=RowRuns(torch.arange(9), 8)))
    backend.attend_cached(rotated[:8], cache, batch)
    out, saved = (backend if backend.exact else HopperBackend()).attend(rotated, heads, layout)
    backend.rotate_backward(backend.attend_backward(out, rotated, saved, heads, layout), qkv, heads, rotation)


def launch_delta_kernels(backend, heads):
    layout = PackedLayout([(3, [5])], CPU)
    inputs, cache = random_delta_inputs(heads, 8, CPU), family_cache(layout, heads)
    out = backend.delta_rule(inputs, heads, layout)
    batch = DecodeBatch(None, None, layout.positions)
    backend.delta_rule_cached(inputs, cache, decoding_plan(batch, layout.positions, layout.positions))
    backend.delta_rule_backward(out, inputs, heads, layout)


def launch_hybrid_kernels(backend):
    """Those of Qwen3.5, Gemma 3 and OLMo 3."""
    launch_delta_kernels(backend, DeltaHeads(16, 32, 128, 128, 4))
    launch_attention_kernels(backend, "fp8", Heads(16, 4, 256, 0.0625))
    launch_attention_kernels(backend, "bf16", Heads(8, 4, 256, 0.0625, window=1024))
    launch_attention_kernels(backend, "nvfp4", Heads(32, 32, 128, 0.088, window=4096))
    operand = get_recipe("nvfp4-hopper-w4a8").activation
    for gating in ("gelu", "sigmoid"):
        backend.swiglu(bf16(64, 8192), operand, False, False, gating)
        backend.swiglu_backward(bf16(2, 4096), bf16(2, 8192), gating)
    backend.norm(
        bf16(64, 2560), None, Norm(torch.ones(2560), None, 1e-6, gain_offset=1.0), operand, False, True
    )


def launch_adapter_kernels(backend):
    for rows in (16, 1024):
        backend.shrink(bf16(rows, 2560), bf16(48, 2560))
        backend.add_adapter(
            bf16(rows, 512), bf16(rows, 2560), bf16(48, 2560), bf16(512, 48), Quantized(bf16(512, 2560))
        )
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
    backend.copy_drafts(torch.zeros(64).long(), torch.zeros(2, 17).long(), 4)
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


def launch_packed_experts(backend, recipe, rows=4):
    x = Quantized(bf16(rows, 768).to(backend.target.values_dtype(recipe.activation)), torch.ones(rows))
    values = torch.empty(2, 256, 768, dtype=backend.target.values_dtype(recipe.weight), device="meta")
    packed = torch.zeros(2, 256, 384, dtype=torch.uint8), torch.zeros(2, 256, 48, dtype=torch.float8_e4m3fn)
    dispatch = Dispatch(torch.zeros(2).int(), torch.zeros(rows).int())
    backend.matmul(x, Quantized(values, torch.ones(2, 1), *packed), torch.bfloat16, None, dispatch)


def launch_fp32_experts(backend, recipe):
    """FP32 results take the most shared memory."""
    experts = backend.quantize(torch.zeros(2, 256, 2560), recipe.weight)
    x = backend.quantize(bf16(512, 2560), recipe.activation)
    backend.matmul(x, experts, torch.float32, None, Dispatch(torch.zeros(2).int()))


def launch_portable_tiles(backend, recipe):
    """The largest of each kind, which launch_linear_kernels() leaves out."""
    for rows in (4, 64, 512):
        launch_packed_experts(backend, recipe, rows)
    weight = backend.quantize(torch.zeros(1024, 2560), recipe.weight, pack=True)
    for rows, form in ((64, weight), (64, weight.packed_only())):
        backend.matmul(backend.quantize(bf16(rows, 2560), recipe.activation), form, torch.float32, None, None)


def launch_for_model(backend, config):
    layer = config.layers[0]
    head_norms = layer.mixer.head_norm_eps is not None
    for recipe in map(get_recipe, ("nvfp4", "nvfp4-hopper-fast")):
        launch_linear_kernels(backend, recipe, config.width, layer.mlp.hidden)
        launch_attention_kernels(backend, recipe.kv_cache, layer.mixer.heads, head_norms)
    launch_other_kernels(backend, config.vocabulary, config.width)


def launch(backend, scope):
    if scope == "quick":
        return launch_packed_experts(backend, get_recipe("nvfp4-hopper"))
    if scope == "hybrid":
        return launch_hybrid_kernels(backend)
    if scope == "start-check":
        # Nothing is computed, so a comparison would stop at its first result.
        for check in CHECKS:
            list(check[1].args[0](backend, Noise(CPU)))
        return None
    if scope:
        return launch_for_model(backend, ModelConfig.from_dict(PUBLISHED[scope]))
    # The dense native product is PyTorch's own kernel.
    torch._scaled_mm = lambda a, b, *scales, out_dtype: torch.zeros(len(a), b.shape[1])
    for name in ("nvfp4", "nvfp4-hopper-fast"):
        launch_linear_kernels(backend, get_recipe(name))
        launch_attention_kernels(backend, get_recipe(name).kv_cache)
        if backend.name == "portable":
            launch_portable_tiles(backend, get_recipe(name))
    launch_attention_kernels(backend, "nvfp4")
    if backend.name == "portable":
        launch_attention_kernels(backend, "fp8", Heads(9, 3, 64, 0.125), head_norms=False)
        for name in ("nvfp4-4over6", "nvfp4-w4a8", "fp8"):
            backend.dequantize(
                backend.quantize(bf16(16, 608), get_recipe(name).activation, pack=True).compact()
            )
    backend.quantize(bf16(16, 608), get_recipe("nvfp4-w4a8").activation, pack=True)
    launch_adapter_kernels(backend)
    if backend.name == "hopper":
        launch_fp32_experts(backend, get_recipe("nvfp4-hopper-fast"))
    return launch_other_kernels(backend)


def executable_sections(cubin):
    """A cubin is a 64-bit ELF file."""
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", cubin)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + entry_size * i) for i in range(count))
    return b"".join(cubin[start : start + size] for flags, start, size in sections if flags & EXECUTABLE)


def machine_code(kernels):
    """Each kernel's instructions as text. nvdisasm is slow to start, so it reads them all at once."""
    (target,) = {re.search(r"\.target sm_(\w+)", kernel.asm["ptx"])[1] for kernel in kernels}
    codes = [executable_sections(kernel.asm["cubin"]) for kernel in kernels]
    nvdisasm = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "nvdisasm"
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"".join(codes))
        command = [nvdisasm, "--binary", f"SM{target}", "--no-dataflow", file.name]
        listing = subprocess.check_output(command, text=True)
    instructions = re.findall(r"/\*[0-9a-f]+\*/ +(.*;)", listing)
    counts = [len(code) // INSTRUCTION_BYTES for code in codes]
    assert all(counts) and sum(counts) == len(instructions)
    remaining = iter(instructions)
    return ["\n".join(itertools.islice(remaining, count)) for count in counts]


def reads_a_lost_value(instructions):
    """When ptxas drops a value that is still needed, it reads R1, the stack pointer, in its place."""
    return bool(re.search(r"(UNPACK_B|LOP3|SHF|FMUL|HADD2|SEL)\S* [^;]*, R1\b", instructions))


def regroups_terms(ttgir):
    """Unless a thread holds four neighbouring bytes of each operand, mma.sync adds K's terms in another grouping."""
    operands = re.findall(r"x(bf16|f8E4M3FN), #ttg.dot_op<\{[^}]*kWidth = (\d+)", ttgir)
    return not set(operands) <= {("bf16", "2"), ("f8E4M3FN", "4")}


def described(kernel, instructions):
    ptx = kernel.asm["ptx"]
    cores = {"fp4": "mxf4nvf4", "tcgen05": "tcgen05.mma", "wgmma": "wgmma.mma_async", "mma.sync": "mma.sync"}
    return {
        "name": kernel.name,
        "target": re.search(r"\.target sm_(\d+)", ptx)[1],
        "cores": next((name for name, instruction in cores.items() if instruction in ptx), None),
        "fp8_cores": bool(re.search(r"mma\S*e4m3", ptx)),
        "needs_hopper": bool(
            re.search(r"wgmma|tcgen05|cp\.async\.bulk|griddepcontrol|mbarrier|stmatrix", ptx)
        ),
        "shared": kernel.metadata.shared,
        "spills": len(re.findall(r"\bSTL\b", instructions)),
        "regroups": regroups_terms(kernel.asm["ttgir"]),
        "miscompiled": reads_a_lost_value(instructions),
    }


def main(name, capabilities, scope=None):
    for capability in map(int, capabilities.split(",")):
        compiled = compile_only(capability)
        others = {"hopper": HopperBackend, "blackwell": BlackwellBackend}
        launch(PortableBackend(divmod(capability, 10)) if name == "portable" else others[name](), scope)
        kernels = list(compiled.values())
        for kernel, instructions in zip(kernels, machine_code(kernels), strict=True):
            print(json.dumps(described(kernel, instructions)))


if __name__ == "__main__":
    main(*sys.argv[1:])
