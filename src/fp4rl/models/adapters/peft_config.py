"""What a PEFT adapter's adapter_config.json asks for. An option that we cannot honour is refused by name."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError, require
from fp4rl.json_files import read_json
from fp4rl.models.files.hub import PEFT_CONFIG

# These are honoured, or the stored tensors show their effect, or they had one only while PEFT trained.
_ACCEPTED = {
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "ensure_weight_tying",
    # Each of these serves one value of init_lora_weights, and stays when PEFT converts an adapter to plain LoRA.
    "eva_config",
    "corda_config",
    "loftq_config",
    "lora_ga_config",
}
# Other ways to start, such as PiSSA's, change the base whenever PEFT loads the adapter.
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "lora_ga"),
}


class PeftConfig:
    def __init__(self, folder: Path) -> None:
        self.path = folder / PEFT_CONFIG
        self.stated = read_json(self.path)
        kind = self.stated.get("peft_type")
        require(str(kind).upper() == "LORA", f"peft_type in {self.path}", kind, "be LORA")
        for option, value in self.stated.items():
            if value and option not in _ACCEPTED and value not in _ALLOWED_VALUES.get(option, ()):
                raise UsageError(
                    f"{option} in {self.path} is {value!r}, but fp4rl cannot honour that. Merge the adapter with "
                    "PEFT, and use the result as --model."
                )
        if self.stated.get("init_lora_weights") == "lora_ga":
            warnings.warn(
                f"init_lora_weights in {self.path} is 'lora_ga', which changed the base before training. As in "
                "PEFT and vLLM, the adapter is right only over a base that was saved after that change",
                stacklevel=1,
            )

    def _number(self, option: str, patterns: str, module: str) -> float:
        value = self.stated.get(option)
        special = self.stated.get(patterns) or {}
        try:
            value = next((special[key] for key in special if re.fullmatch(rf"(.*\.)?({key})", module)), value)
        except (re.error, TypeError):
            raise UsageError(f"{patterns} in {self.path} must map regular expressions to numbers.") from None
        is_number = type(value) in (int, float) and 0 < value < math.inf  # type: ignore[operator]
        require(is_number, f"{option} in {self.path}", value, "be a number above 0")
        return float(value)  # type: ignore[arg-type]

    def rank(self, module: str) -> int:
        return int(self._number("r", "rank_pattern", module))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self.stated.get("use_rslora") else rank
        return self._number("lora_alpha", "alpha_pattern", module) / divisor
