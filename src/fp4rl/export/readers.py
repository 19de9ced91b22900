"""What other programs do with an export: the arithmetic that they run, and the files that they get wrong."""

from typing import NamedTuple

from fp4rl.diagnostics.served import EXPERTS_IN_W4A16
from fp4rl.models import Decoder
from fp4rl.models.files.layouts import unstacks_experts
from fp4rl.models.files.nvfp4 import DIALECTS
from fp4rl.models.network.mlp import ExpertMLP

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
    if is_w4a4:
        computes = EXPERTS_IN_W4A16 if model.lora and _nvfp4_experts(model) else "W4A4"
        return [Served("Blackwell", computes), Served("Hopper, Ada, Ampere", "W4A16")]
    return [Served("any", "W4A16")]


def _weight_formats(mlp: ExpertMLP) -> set[str]:
    return {mlp.gate_up_proj.recipe.weight.format, mlp.down_proj.recipe.weight.format}


def _nvfp4_experts(model: Decoder) -> list[ExpertMLP]:
    mlps = (module for module in model.modules() if isinstance(module, ExpertMLP))
    return [mlp for mlp in mlps if "nvfp4" in _weight_formats(mlp)]


def refused_by_vllm(model: Decoder) -> str | None:
    """The part of the model that vLLM reads in neither NVFP4 dialect, if there is one."""
    experts = _nvfp4_experts(model)
    if any(len(_weight_formats(mlp)) > 1 for mlp in experts):
        return "experts whose projections are partly NVFP4 and partly BF16"
    if any(mlp.spec.stacked for mlp in experts) and not unstacks_experts(model):
        return "Granite's experts in NVFP4 where all other layers are BF16"
    return None


def safe_format(model: Decoder) -> str:
    """One that vLLM reads, and that transformers either reads rightly or refuses."""
    if refused_by_vllm(model):
        return "bf16"
    # In compressed-tensors' dialect, transformers loads experts without their outer scales.
    return "modelopt" if _nvfp4_experts(model) else "compressed-tensors"


def reader_warnings(form: str, model: Decoder) -> list[str]:
    """Empty for the model's safe_format()."""
    found = []
    experts = _nvfp4_experts(model)
    if form == "compressed-tensors" and experts:
        fault = "takes random weights for" if experts[0].spec.stacked else "ignores the outer scales of"
        found.append(
            f"transformers 5.27 {fault} these NVFP4 experts, without an error. For it, use --format bf16."
        )
    if form in DIALECTS and (part := refused_by_vllm(model)):
        found.append(f"vLLM 0.35 refuses {part}. For it, use --format bf16.")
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
