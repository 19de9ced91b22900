"""An adapter's folder: its tensors, in PEFT's layout or in a checkpoint's, and the record of its base."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4rl.errors import UsageError, require
from fp4rl.json_files import write_json
from fp4rl.models.adapters.lora import LoRA, empty_adapters
from fp4rl.models.adapters.peft_files import read_peft, write_peft
from fp4rl.models.files.hub import ADAPTER_FILE, PEFT_CONFIG
from fp4rl.models.files.lineage import ancestors
from fp4rl.models.files.source import ADAPTER_VERSION, adapter_record
from fp4rl.models.files.tensors import TensorReader, write_tensors
from fp4rl.models.network.decoder import Decoder
from fp4rl.nn.adapter import ADAPTER_MODULE, Adapter
from fp4rl.publishing import published_place

_COMPACT = "lora"


def read_like(reader: TensorReader, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The stored tensors of the same names and shapes."""
    for name, like in tensors.items():
        stored = reader.read(name, like.shape)
        if stored.dtype != torch.float32 or not stored.isfinite().all():
            raise UsageError(f"{name} in {reader.folder} is damaged. Use another checkpoint.")
        yield name, stored


def _read_compact(folder: Path, model: Decoder) -> tuple[LoRA, dict[str, Adapter]]:
    try:
        stated = adapter_record(folder)["lora"]
        lora = LoRA(**stated | {"targets": tuple(stated["targets"])})
    except (KeyError, TypeError):
        raise UsageError(f"{folder / ADAPTER_FILE} is damaged: it does not describe its adapters.") from None
    adapters = empty_adapters(model.config, model.projections(), lora, model.device)
    reader = TensorReader(folder, _COMPACT)
    for name, adapter in adapters.items():
        own = dict(adapter.named_parameters(f"{name}.{ADAPTER_MODULE}"))
        adapter.load_state_dict({key.rpartition(".")[2]: stored for key, stored in read_like(reader, own)})
    return lora, adapters


def _require_agreement(wanted: LoRA, stored: LoRA, model: Decoder, folder: Path) -> None:
    def rule(value: object) -> str:
        return f"be {value} or left out, because the adapter in {folder} is continued"

    require(wanted.rank == stored.rank, "lora_rank", wanted.rank, rule(stored.rank))
    alpha = stored.scale * stored.rank
    require(not wanted.alpha or wanted.scale == stored.scale, "lora_alpha", wanted.alpha, rule(f"{alpha:g}"))
    is_same = not wanted.targets or wanted.chosen(model.config) == stored.chosen(model.config)
    require(is_same, "lora_targets", wanted.targets, rule("the adapter's own"))
    is_same = wanted.experts in ("shared", stored.experts) or model.config.experts is None
    require(is_same, "lora_experts", wanted.experts, rule(stored.experts))


def read_adapter(folder: Path, model: Decoder, wanted: LoRA | None = None) -> None:
    """Gives the model the folder's adapters. What `wanted` states must hold for them."""
    if (folder / PEFT_CONFIG).exists():
        lora, adapters = read_peft(folder, model)
    else:
        lora, adapters = _read_compact(folder, model)
    if wanted is not None:
        _require_agreement(wanted, lora, model, folder)
    model.set_adapters(lora, adapters)


def _place_of_base(base: str, adapter: Path) -> dict[str, str]:
    """For the adapter's record. With a relative path, the two can be moved together."""
    if not Path(base).is_absolute():
        return {"name": base}
    relative = os.path.relpath(base, adapter)
    run = adapter.parent
    if Path(base).is_relative_to(run) and (run / "metrics.jsonl").exists():
        # A run's result gets published, and must not tell where the run lay.
        return {"name": relative}
    return {"name": base, "relative": relative}


def write_adapter(folder: Path, model: Decoder, compact: bool = False) -> None:
    """`compact` holds the factors that experts share only once, and PEFT cannot read it."""
    if model.lora is None or model.base is None:
        raise UsageError("the adapter cannot be saved, because its base was not loaded from a folder.")
    base = model.base
    named: dict[str, Any] = {**_place_of_base(base.name, published_place(folder)), "files": base.files}
    if base.original:
        named["original"] = next(iter(ancestors(folder / base.name)), None)
    record = {"format_version": ADAPTER_VERSION, "base": named}
    if compact:
        write_tensors(folder, model.adapter_parameters().items(), _COMPACT)
        record["lora"] = dataclasses.asdict(model.lora)
    else:
        place = str(base.folder) if base.name.startswith(".") else base.name
        write_peft(folder, model, base.original or place)
    write_json(folder / ADAPTER_FILE, record)
