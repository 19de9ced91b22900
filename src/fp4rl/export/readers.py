"""What other programs do with an export: the arithmetic that they run, and the files that they get wrong."""

from typing import NamedTuple

from fp4rl.diagnostics.served import EXPERTS_IN_W4A16, WITH_W8A8, WITH_W8A16
from fp4rl.models import Decoder
from fp4rl.models.files.layouts import unstacks_experts
from fp4rl.models.files.nvfp4 import DIALECTS
from fp4rl.models.network.mlp import ExpertMLP
from fp4rl.nn import GroupedLinear, QuantizedLayer
from fp4rl.recipes import Operand

# What vLLM's --max-lora-rank takes, from its default on.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)


class Served(NamedTuple):
    cards: str
    computes: str


def served_as(form: str, model: Decoder, decodes: bool, is_w4a4: bool) -> list[Served]:
    """The first is the nearest to the file as it describes itself. `model` has the adapters that stay apart."""
    if decodes or not model.has_nvfp4_weights:
        return [Served("any", "BF16")]
    if form == "gguf":
        return [Served("any, in llama.cpp", "W4A16")]
    w4a4 = EXPERTS_IN_W4A16 if model.lora and _nvfp4_experts(model) else "W4A4"
    if not any(layer.recipe.weight.format == "fp8" for layer in model.projections().values()):
        if is_w4a4:
            return [Served("Blackwell", w4a4), Served("Hopper, Ada, Ampere", "W4A16")]
        return [Served("any", "W4A16")]
    ampere = Served("Ampere", "W4A16" + WITH_W8A16)
    if is_w4a4:
        return [Served("Blackwell", w4a4 + WITH_W8A8), Served("Hopper, Ada", "W4A16" + WITH_W8A8), ampere]
    return [Served("Blackwell, Hopper, Ada", "W4A16" + WITH_W8A8), ampere]


def _weight_formats(mlp: ExpertMLP) -> set[str]:
    return {mlp.gate_up_proj.recipe.weight.format, mlp.down_proj.recipe.weight.format}


def _experts(model: Decoder) -> list[ExpertMLP]:
    return [module for module in model.modules() if isinstance(module, ExpertMLP)]


def _fp8_by_row(model: Decoder) -> list[QuantizedLayer]:
    return [q for q in model.projections().values() if q.recipe.weight == Operand("fp8", outer="row")]


def _has_fp8_experts_by_row(model: Decoder) -> bool:
    return any(isinstance(layer, GroupedLinear) for layer in _fp8_by_row(model))


def _is_uniform(mlp: ExpertMLP) -> bool:
    first, second = mlp.gate_up_proj.recipe, mlp.down_proj.recipe
    has_same_inputs = (first.activation.format == "nvfp4") == (second.activation.format == "nvfp4")
    return (first.weight.format, first.weight.outer) == (
        second.weight.format,
        second.weight.outer,
    ) and has_same_inputs


def _nvfp4_experts(model: Decoder) -> list[ExpertMLP]:
    return [mlp for mlp in _experts(model) if "nvfp4" in _weight_formats(mlp)]


def refused_by_vllm(model: Decoder) -> str | None:
    """The part of the model that vLLM reads in neither NVFP4 dialect, if there is one."""
    if not model.has_nvfp4_weights:
        return None
    experts = [mlp for mlp in _experts(model) if _weight_formats(mlp) != {"bf16"}]
    if not all(map(_is_uniform, experts)):
        return "experts whose projections differ in precision"
    if any(mlp.spec.stacked for mlp in experts) and not unstacks_experts(model):
        return "Granite's experts in NVFP4 where no other layer is"
    return None


def safe_format(model: Decoder) -> str:
    """One that vLLM reads, and that transformers either reads rightly or refuses."""
    if refused_by_vllm(model):
        return "bf16"
    if _has_fp8_experts_by_row(model):
        return "compressed-tensors"
    # In compressed-tensors' dialect, transformers loads experts without their outer scales.
    return "modelopt" if _nvfp4_experts(model) else "compressed-tensors"


def reader_warnings(form: str, model: Decoder) -> list[str]:
    """Empty for the model's safe_format(), unless it has FP8 weights with a scale for each row."""
    found = []
    experts = _nvfp4_experts(model)
    if form == "compressed-tensors" and experts:
        fault = "takes random weights for" if experts[0].spec.stacked else "ignores the outer scales of"
        found.append(
            f"transformers 5.27 {fault} these NVFP4 experts, without an error. For it, use --format bf16."
        )
    if form in DIALECTS and (part := refused_by_vllm(model)):
        found.append(f"vLLM 0.35 refuses {part}. For it, use --format bf16.")
    if form == "modelopt" and _fp8_by_row(model):
        readers = "SGLang 1.0.1 and vLLM 0.35 do" if _has_fp8_experts_by_row(model) else "SGLang 1.0.1 does"
        found.append(
            f"{readers} not read these FP8 layers, which have a scale for each row, in ModelOpt's dialect. "
            "Use --format compressed-tensors there."
        )
    return found


def adapter_warnings(model: Decoder) -> list[str]:
    """What vLLM needs, beyond its defaults, to serve the model's adapters beside their base."""
    if model.lora is None:
        return []
    rank = model.lora.rank
    if rank > _VLLM_RANKS[-1]:
        return [
            f"vLLM refuses this adapter: its rank is {rank}, above {_VLLM_RANKS[-1]}. For it, add --merge."
        ]
    found = []
    if rank > _VLLM_RANKS[0]:
        enough = min(allowed for allowed in _VLLM_RANKS if allowed >= rank)
        found.append(f"vLLM needs --max-lora-rank {enough} for this adapter, whose rank is {rank}.")
    if any(model.config.projections[name].stored_as for name in model.adapters()):
        found.append(
            "vLLM refuses an adapter on Granite's stacked experts, unless it has --enable-mixed-moe-lora-format "
            "and the adapter is declared with is_3d_lora_weight. Give it both, or add --merge here."
        )
    return found
