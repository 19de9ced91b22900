"""What other programs do with an export: the arithmetic that they run, and the files that they get wrong."""

from typing import NamedTuple

from fp4rl.models import Decoder
from fp4rl.models.layers import ExpertMLP
from fp4rl.models.nvfp4_files import DIALECTS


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
    experts = {
        (mlp.gate_up_proj.recipe.weight.format, mlp.down_proj.recipe.weight.format)
        for mlp in model.modules()
        if isinstance(mlp, ExpertMLP)
    } - {("bf16", "bf16")}
    if form not in DIALECTS or not experts:
        return []
    if model.config.family.stacked_experts:
        return [
            "vLLM 0.35 refuses Granite's experts in NVFP4, and no other reader of this format is known to load them. "
            "Use --format bf16 for them, or gguf for llama.cpp."
        ]
    found = []
    if form == "compressed-tensors":
        found.append(
            "transformers 5.27 ignores the outer scales of NVFP4 experts, and so computes with wrong weights "
            "without an error. Use --format bf16 for it."
        )
    if experts != {("nvfp4", "nvfp4")}:
        found.append("vLLM 0.35 refuses experts whose projections are partly NVFP4 and partly BF16.")
    return found
