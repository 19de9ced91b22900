"""A card's text."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fp4rl.diagnostics.cards.names import code, data_names, hub_data_sets
from fp4rl.diagnostics.cards.origin import HISTORY_HEADING, Origin
from fp4rl.models.adapters.peft_files import adapts_wrapped_model
from fp4rl.models.files.hub import holds_adapter
from fp4rl.models.files.nvfp4 import is_nvfp4_checkpoint
from fp4rl.models.files.source import adapter_record
from fp4rl.publishing import write_own_card
from fp4rl.recipes import Recipe
from fp4rl.tasks.data.sources import DataSources
from fp4rl.version import __version__

_MODEL = """`MODEL` stands for this folder, or for its id on the hub. To run it in the recipe that it was made for:

```bash
fp4rl generate --model MODEL
```

Other programs read its weights without rounding them to that recipe:

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("MODEL")
```"""
_ADAPTER = """`ADAPTER` stands for a local copy of this folder. To run it in the recipe that it was made for:

```bash
fp4rl generate {base_flag}--adapter ADAPTER
```

PEFT puts it over a base that is not rounded to that recipe:

```python
from peft import PeftModel
from transformers import {auto_class}

model = PeftModel.from_pretrained({auto_class}.from_pretrained("BASE"), "ADAPTER")
```

`BASE` is the model that it was made for: {base}."""
_OVER_A_PREPARED_BASE = """ It was trained on a copy of that which was prepared in four bits, so its outputs
over `BASE` are near to those of training, but not equal."""
_NVFP4 = """`MODEL` stands for this folder, or for its id on the hub. Its weights are stored quantized.

```bash
vllm serve MODEL
fp4rl generate --model MODEL
```"""
_BF16 = """`MODEL` stands for this folder, or for its id on the hub.

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("MODEL")
```"""
_APART = """`MODEL` stands for a local copy of this folder, which holds an adapter beside its base.

```bash
vllm serve MODEL/base --enable-lora --lora-modules trained=MODEL/adapter
fp4rl generate --model MODEL/adapter
```"""
_GGUF = """`MODEL` stands for a local copy of this folder.

```bash
llama-server --model MODEL/model.gguf
```"""


@dataclass(frozen=True)
class Stage:
    """One command's work on a model."""

    title: str
    origin: Origin
    recipe: Recipe
    data: DataSources | None
    facts: Mapping[str, str]
    """In Markdown, with users' text in code(). Empty ones are left out."""
    is_export: bool = False
    only_rounds: bool = False
    """Whether the result is its base in fewer bits."""


def _loading(folder: Path, stage: Stage) -> tuple[str | None, str]:
    """The library that the hub should offer for the folder's files, and how to load them."""
    if holds_adapter(folder):
        base_flag = "" if (folder / "base").is_dir() else "--model BASE "
        auto_class = "AutoModelForImageTextToText" if adapts_wrapped_model(folder) else "AutoModelForCausalLM"
        text = _ADAPTER.format(base_flag=base_flag, base=stage.origin.name, auto_class=auto_class)
        if "original" in adapter_record(folder)["base"]:
            text += _OVER_A_PREPARED_BASE
        return "peft", text
    if holds_adapter(folder / "adapter"):
        return None, _APART
    if any(folder.glob("*.gguf")):
        return "gguf", _GGUF
    if is_nvfp4_checkpoint(folder):
        return None, _NVFP4
    return "transformers", _BF16 if stage.is_export else _MODEL


def _relation(stage: Stage, library: str | None) -> str:
    """To the published model, which other stages may lie between."""
    origin = stage.origin
    if origin.is_on_hub and library == "peft":
        return "adapter"
    if origin.is_on_hub and stage.only_rounds:
        return "quantized"
    return "finetune"


def _front_matter(stage: Stage, library: str | None) -> str:
    origin = stage.origin
    has_nvfp4 = any(part.weight.format == "nvfp4" for part in stage.recipe.parts)
    stated: dict[str, Any] = {
        "library_name": library,
        "pipeline_tag": "text-generation",
        "base_model": origin.hub_id,
        "base_model_relation": origin.hub_id and _relation(stage, library),
        **origin.licence,
        "datasets": list(dict.fromkeys(hub_data_sets(stage.data))),
        "tags": ["fp4rl", "nvfp4"] if has_nvfp4 else ["fp4rl"],
    }
    return yaml.safe_dump({key: value for key, value in stated.items() if value}, sort_keys=False)


def _section(stage: Stage) -> str:
    facts = {
        "Base": stage.origin.name,
        "Recipe": f"{code(stage.recipe.name)}, with its KV cache in {stage.recipe.kv_cache}",
        "Data": data_names(stage.data),
        **stage.facts,
        "Made with": f"fp4rl {__version__}",
    }
    lines = [f"- {name}: {fact}" for name, fact in facts.items() if fact]
    return "\n".join([f"### {stage.title}", "", *lines])


def write_card(folder: Path, stage: Stage) -> None:
    """Call it once the model's files are in `folder`."""
    origin = stage.origin
    library, loading = _loading(folder, stage)
    kind = "An adapter" if library == "peft" else "A language model"
    root = code(origin.hub_id) if origin.hub_id else None
    title = f"# {kind} from {root}, made with fp4rl" if root else f"# {kind} made with fp4rl"
    history = "\n\n".join(filter(None, [origin.history, _section(stage)]))
    parts = [f"---\n{_front_matter(stage, library)}---", title, "## How to load it", loading]
    write_own_card(folder, "\n\n".join([*parts, HISTORY_HEADING + history]) + "\n")
