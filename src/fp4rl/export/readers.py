"""What other programs do with an export: the arithmetic that they run, and the files that they get wrong."""

from typing import NamedTuple

from fp4rl.models import Decoder
from fp4rl.models.files.nvfp4 import DIALECTS
from fp4rl.models.network.mlp import ExpertMLP


class Served(NamedTuple):
    cards: str
    computes: str


def served_as(form: str, model: Decoder, is_w4a4: bool) -> list[Served]:
    """The first is the file as it describes itself."""
    if form == "bf16" or not model.has_nvfp4_weights:
        return [Served("any", "BF16")]
    if form == "gguf":
        return [Served("any, in llama.cpp", "W4A16")]
    if is_w4a4:
        return [Served("Blackwell", "W4A4"), Served("Hopper, Ada, Ampere", "W4A16")]
    return [Served("any", "W4A16")]


def reader_warnings(form: str, model: Decoder) -> list[str]:
    if form not in DIALECTS:
        return []
    mlps = [module for module in model.modules() if isinstance(module, ExpertMLP)]
    formats = {(mlp.gate_up_proj.recipe.weight.format, mlp.down_proj.recipe.weight.format) for mlp in mlps}
    experts = formats - {("bf16", "bf16")}
    are_stacked = any(mlp.spec.stacked for mlp in mlps)
    found = []
    if form == "modelopt":
        found.append("transformers 5.27 refuses ModelOpt's format.")
    elif experts:
        fault = "takes random weights for" if are_stacked else "ignores the outer scales of"
        found.append(
            f"transformers 5.27 {fault} these NVFP4 experts, without an error. For it, use --format bf16."
        )
    if experts and are_stacked:
        found.append("vLLM 0.35 refuses Granite's experts in NVFP4. For it, use --format bf16.")
    elif experts - {("nvfp4", "nvfp4")}:
        found.append("vLLM 0.35 refuses experts whose projections are partly NVFP4 and partly BF16.")
    return found
