"""Adapters as PEFT stores them. Experts are read one by one or stacked, and written one by one where PEFT can."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.json_files import write_json
from fp4rl.models.adapters.lora import LoRA, adapted_spans, empty_adapters
from fp4rl.models.adapters.peft_config import PeftConfig
from fp4rl.models.files.hub import PEFT_CONFIG
from fp4rl.models.files.tensors import TensorReader, write_tensors
from fp4rl.models.network.decoder import Decoder
from fp4rl.nn import GroupedLinear
from fp4rl.nn.adapter import Adapter

_STEM, _PREFIX = "adapter_model", "base_model.model."


class _Factors(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float


def _keys(module: str) -> tuple[str, str]:
    return f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight"


def _of_expert(part: str, expert: int) -> str:
    return part.replace(".experts.", f".experts.{expert}.")


def _stack_name(model: Decoder, layer: str) -> str:
    """transformers' name for the module that holds all of a layer's experts."""
    block = "block_sparse_moe" if model.config.family.stacked_experts else "mlp"
    return f"model.{layer.partition('.mlp.')[0]}.{block}.experts"


def _compacted(stack: Tensor) -> Tensor:
    """One matrix, if all experts' are equal."""
    return stack[0].clone() if (stack == stack[0]).all() else stack


class _Reader:
    def __init__(self, folder: Path, model: Decoder) -> None:
        self.config, self.tensors, self.model = PeftConfig(folder), TensorReader(folder, _STEM), model
        self.unread = set(self.tensors.files)

    def _has(self, module: str) -> bool:
        return any(key in self.tensors.files for key in _keys(module))

    def _pair(self, module: str, rank: int, outputs: int, inputs: int) -> list[Tensor]:
        pair = []
        for key, shape in zip(_keys(module), ((rank, inputs), (outputs, rank)), strict=True):
            tensor = self.tensors.read(key) if key in self.tensors.files else None
            if tensor is None or tensor.shape != shape:
                found = "is missing" if tensor is None else f"has shape {tuple(tensor.shape)}"
                raise UsageError(
                    f"{key} in {self.tensors.folder} {found}, but this model and the adapter's rank call for "
                    f"{shape}. Is it another model's adapter?"
                )
            if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
                raise UsageError(f"{key} in {self.tensors.folder} must hold finite floating-point numbers.")
            self.unread.discard(key)
            pair.append(tensor.float())
        return pair

    def _single(self, module: str, outputs: int, inputs: int) -> _Factors:
        a, b = self._pair(module, self.config.rank(module), outputs, inputs)
        return _Factors(a, b, self.config.scale(module))

    def _stacked_module(self, name: str) -> str | None:
        """The keys do not name the parameter. With both, gate_up's wrapper is the inner one."""
        stack, is_down = _stack_name(self.model, name), name.endswith("down_proj")
        if self._has(f"{stack}.base_layer"):
            return stack if is_down else f"{stack}.base_layer"
        stated = str([self.config.stated.get(key) for key in ("target_parameters", "target_modules")])
        return stack if self._has(stack) and is_down != ("up_proj" in stated) else None

    def _stacked(self, name: str, module: str, span: range, shape: torch.Size) -> _Factors:
        parameter = f"{_stack_name(self.model, name)}.{name.rpartition('.')[2]}"
        rank, (experts, outputs, inputs) = self.config.rank(parameter), shape
        a, b = self._pair(module, experts * rank, outputs, inputs)
        by_expert = b.view(outputs, rank, experts).permute(2, 0, 1)[:, span.start : span.stop]
        return _Factors(a.view(experts, rank, inputs), by_expert, self.config.scale(parameter))

    def factors(self, name: str, part: str, span: range) -> _Factors | None:
        layer = self.model.get_submodule(name)
        if not isinstance(layer, GroupedLinear):
            return self._single(part, len(span), layer.in_features) if self._has(part) else None  # type: ignore[arg-type]
        if module := self._stacked_module(name):
            a, b, scale = self._stacked(name, module, span, layer.weight.shape)
        elif self._has(_of_expert(part, 0)):
            each = [
                self._single(_of_expert(part, e), len(span), layer.in_features) for e in range(layer.experts)
            ]
            if len({(len(one.a), one.scale) for one in each}) > 1:
                raise UsageError(f"rank_pattern or alpha_pattern in {self.config.path} sets experts apart.")
            a, b, scale = (
                torch.stack([one.a for one in each]),
                torch.stack([one.b for one in each]),
                each[0].scale,
            )
        else:
            return None
        return _Factors(_compacted(a), _compacted(b), scale)


def read_peft(folder: Path, model: Decoder) -> tuple[LoRA, dict[str, Adapter]]:
    """Smaller ranks are padded with zeros to the largest, and other scales are folded into B."""
    reader, layers = _Reader(folder, model), model.projections()
    every = LoRA(1).chosen(layers)
    found = {
        parts: factors
        for name, layer in layers.items()
        for parts, span in adapted_spans(model.config, name, layer, every).items()
        if (factors := reader.factors(name, parts[0], span))
    }
    if reader.unread or not found:
        stray = (
            f"{min(reader.unread)}, which adapts no projection of this model"
            if reader.unread
            else "no tensors"
        )
        raise UsageError(
            f"the adapter in {folder} holds {stray}. Embeddings, heads and routers cannot have adapters."
        )
    widest = max(found.values(), key=lambda factors: factors.b.shape[-1])
    outer = [f.b if p[0].endswith("down_proj") else f.a for p, f in found.items() if ".experts." in p[0]]
    rank, targets = widest.b.shape[-1], tuple(part for parts in found for part in parts)
    experts: Any = "shared" if all(factor.dim() == 2 for factor in outer) else "separate"
    lora = LoRA(rank, widest.scale * rank, () if len(targets) == len(every) else targets, experts)
    adapters = empty_adapters(model.config, layers, lora, model.device)
    for name, adapter in adapters.items():
        spans = adapted_spans(model.config, name, layers[name], list(targets))
        for parts, (a, b) in zip(spans, adapter.factors(), strict=True):
            stored = found[parts]
            a[..., : stored.a.shape[-2], :] = stored.a
            b[..., : stored.b.shape[-1]] = stored.b * (stored.scale / widest.scale)
        adapter.sync()
    return lora, adapters


def _pairs(model: Decoder, chosen: list[str]) -> Iterator[tuple[str, Tensor, Tensor]]:
    layers, adapters = model.projections(), model.adapters()
    for name, adapter in adapters.items():
        layer = layers[name]
        spans = adapted_spans(model.config, name, layer, chosen)
        for (part, *_), (a, b) in zip(spans, adapter.factors(), strict=True):
            if not isinstance(layer, GroupedLinear):
                yield part, a, b
                continue
            a, b = (factor.cpu().expand(layer.experts, -1, -1) for factor in (a, b))
            if model.config.family.stacked_experts:
                is_inner = "gate_up" in name and name.replace("gate_up", "down") in adapters
                module = _stack_name(model, name) + ".base_layer" * is_inner
                yield module, a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            else:
                yield from ((_of_expert(part, e), a[e], b[e]) for e in range(layer.experts))


def _targets(model: Decoder, chosen: list[str]) -> dict[str, list[str]]:
    """Short names where they say the same, since vLLM reads only those."""
    stacked = [
        f"{_stack_name(model, name)}.{name.rpartition('.')[2]}"
        for name, layer in model.projections().items()
        if layer.low_rank and isinstance(layer, GroupedLinear) and model.config.family.stacked_experts
    ]
    modules = [name for name in chosen if not (stacked and ".experts." in name)]
    leaves = tuple(dict.fromkeys(name.rpartition(".")[2] for name in modules))
    if leaves and LoRA(1, targets=leaves).chosen(model.projections()) == modules:
        modules = list(leaves)
    return {"target_modules": modules} | ({"target_parameters": stacked} if stacked else {})


def write_peft(folder: Path, model: Decoder, base: str) -> None:
    """In FP32, so that training can go on from it. A factor that experts share is written for each."""
    assert model.lora is not None
    lora, chosen = model.lora, model.lora.chosen(model.projections())
    tensors = (
        entry for module, *pair in _pairs(model, chosen) for entry in zip(_keys(module), pair, strict=True)
    )
    write_tensors(folder, tensors, _STEM, shard_bytes=1 << 62)
    alpha = lora.alpha or lora.scale * lora.rank
    stated = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "r": lora.rank}
    stated |= {
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
    }
    write_json(folder / PEFT_CONFIG, stated | _targets(model, chosen))
