"""One decoder for learner and sampler, and its Hugging Face files."""

from fp4rl.models.adapters.lora import LoRA
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.checkpoint import load_model, save_model
from fp4rl.models.files.hub import find_model, prompt_room, read_config
from fp4rl.models.files.source import Source, locate
from fp4rl.models.network.decoder import Decoder
from fp4rl.models.network.passes import Pass, Recompute, Routes

__all__ = [
    "Decoder",
    "LoRA",
    "ModelConfig",
    "Pass",
    "Recompute",
    "Routes",
    "Source",
    "find_model",
    "load_model",
    "locate",
    "prompt_room",
    "read_config",
    "save_model",
]
