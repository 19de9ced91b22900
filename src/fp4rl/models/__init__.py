"""One decoder for learner and sampler, and its Hugging Face files."""

from fp4rl.models.checkpoint import load_model, save_model
from fp4rl.models.config import ModelConfig
from fp4rl.models.decoder import Decoder
from fp4rl.models.finding import find_model, prompt_room, read_config
from fp4rl.models.layers import Pass, Recompute, Routes
from fp4rl.models.lora import LoRA
from fp4rl.models.source import Source, locate
from fp4rl.models.tokenizer import Tokenizer
from fp4rl.old_paths import keep_old_paths

__all__ = [
    "Decoder",
    "LoRA",
    "ModelConfig",
    "Pass",
    "Recompute",
    "Routes",
    "Source",
    "Tokenizer",
    "find_model",
    "load_model",
    "locate",
    "prompt_room",
    "read_config",
    "save_model",
]
keep_old_paths(__name__)
