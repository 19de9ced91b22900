"""Adapters as PEFT stores them. Experts are read one by one or stacked, and written one by one where PEFT can."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.json_files import write_json
from fp4rl.models.adapters.lora import ExpertAdapters, LoRA, adapted_spans, empty_adapters
from fp4rl.models.adapters.peft_config import PeftConfig
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.carried import is_carried
from fp4rl.models.files.download import split_revision
from fp4rl.models.files.hub import PEFT_CONFIG
from fp4rl.models.files.naming import experts_module, module_root
from fp4rl.models.files.tensors import TensorReader, write_tensors
from fp4rl.models.network.decoder import Decoder
from fp4rl.nn.adapter import Adapter

_STEM = "adapter_model"
_PREFIX = "base_model.model."
# What torch.compile, FSDP and activation checkpointing put into a name, at any depth.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_KEY = re.compile(
    r"((module|base_model|model|language_model)\.)*(?P<module>layers\..+)\.(?P<factor>lora_[AB])(\.(?P<adapter>[^.]+))?\.weight"
)
_NOT_ADAPTED = re.compile(
    r"\b(embed_tokens|lm_head|gate|router|shared_expert_gate|in_proj_[ab]|visual|vision_tower)\."
)


class _Factors(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float


def _keys(module: str) -> tuple[str, str]:
    return f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight"


def _as_peft_saves(tensors: TensorReader, config: ModelConfig) -> dict[str, str]:
    """The stored keys, by their spelling without a trainer's wrappers and the adapter's name."""
    stored: dict[str, str] = {}
    names = set()
    for key in sorted(tensors.files):
        plain = key
        if match := _KEY.fullmatch(_WRAPPERS.sub("", key)):
            plain = f"{_PREFIX}{module_root(config)}.{match['module']}.{match['factor']}.weight"
            names.add(match["adapter"])
        if plain in stored or len(names) > 1:
            raise UsageError(
                f"{tensors.folder} holds several adapters in one file, and {key} belongs to the second. "
                "Save one alone, with PEFT's save_pretrained."
            )
        stored[plain] = key
    return stored


def adapts_wrapped_model(folder: Path) -> bool:
    """Whether its names are those of a text model beside a vision tower."""
    return any(".language_model." in key for key in TensorReader(folder, _STEM).files)


def _stray_key_fault(key: str, config: ModelConfig) -> str:
    if _NOT_ADAPTED.search(key):
        return f"{key}. Embeddings, heads, routers, gates and vision towers take no adapter, so merge it with PEFT"
    example, _ = _keys(LoRA(1).chosen(config)[0])
    return f"{key}, which adapts no projection of this model. Its keys look like {example}"


def _of_expert(part: str, expert: int) -> str:
    return part.replace(".experts.", f".experts.{expert}.")


def _stacked_parameter(config: ModelConfig, name: str) -> str:
    """transformers' name for the tensor that holds this projection of all of a layer's experts."""
    return f"{experts_module(config, name)}.{name.rpartition('.')[2]}"


def _compacted(stack: Tensor) -> Tensor:
    """One matrix, if all experts' are equal."""
    return stack[0].clone() if (stack == stack[0]).all() else stack


class _Reader:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.config = config
        self.peft = PeftConfig(folder)
        self.tensors = TensorReader(folder, _STEM)
        self.stored = _as_peft_saves(self.tensors, config)
        self.unread = set(self.stored.values())

    def _has(self, module: str) -> bool:
        return any(key in self.stored for key in _keys(module))

    def _pair(self, module: str, rank: int, outputs: int, inputs: int) -> list[Tensor]:
        pair = []
        for key, shape in zip(_keys(module), ((rank, inputs), (outputs, rank)), strict=True):
            stored = self.stored.get(key, key)
            tensor = self.tensors.read(stored) if key in self.stored else None
            if tensor is None or tensor.shape != shape:
                found = "is missing" if tensor is None else f"has shape {tuple(tensor.shape)}"
                raise UsageError(
                    f"{stored} in {self.tensors.folder} {found}, but this model and the adapter's rank call for "
                    f"{shape}. Is it another model's adapter?"
                )
            if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
                raise UsageError(
                    f"{stored} in {self.tensors.folder} must hold finite floating-point numbers."
                )
            self.unread.discard(stored)
            pair.append(tensor.float())
        return pair

    def _single(self, module: str, outputs: int, inputs: int) -> _Factors:
        a, b = self._pair(module, self.peft.rank(module), outputs, inputs)
        return _Factors(a, b, self.peft.scale(module))

    def _stacked_module(self, name: str) -> str | None:
        """The keys do not name the parameter. With both, gate_up's wrapper is the inner one."""
        stack = experts_module(self.config, name)
        is_down = self.config.projections[name].writes_stream
        if self._has(f"{stack}.base_layer"):
            return stack if is_down else f"{stack}.base_layer"
        targets = str([self.peft.stated.get(key) for key in ("target_parameters", "target_modules")])
        adapts_down = "up_proj" not in targets
        return stack if self._has(stack) and is_down == adapts_down else None

    def _stacked(self, name: str, module: str, span: range, experts: int) -> _Factors:
        linear = self.config.projections[name]
        parameter = _stacked_parameter(self.config, name)
        rank = self.peft.rank(parameter)
        a, b = self._pair(module, experts * rank, linear.outputs, linear.inputs)
        by_expert = b.view(linear.outputs, rank, experts).permute(2, 0, 1)[:, span.start : span.stop]
        return _Factors(a.view(experts, rank, linear.inputs), by_expert, self.peft.scale(parameter))

    def _one_by_one(self, part: str, outputs: int, inputs: int, experts: int) -> _Factors:
        each = [self._single(_of_expert(part, expert), outputs, inputs) for expert in range(experts)]
        if len({(len(one.a), one.scale) for one in each}) > 1:
            raise UsageError(f"rank_pattern or alpha_pattern in {self.peft.path} sets experts apart.")
        a = torch.stack([one.a for one in each])
        b = torch.stack([one.b for one in each])
        return _Factors(a, b, each[0].scale)

    def skip_untrained(self) -> None:
        """PEFT also gives adapters to a vision tower. Training on text leaves them at zero."""
        for key in [
            key for key in self.unread if is_carried(key.removeprefix(_PREFIX)) and ".lora_B." in key
        ]:
            if not self.tensors.read(key).any():
                self.unread -= {key, key.replace(".lora_B.", ".lora_A.")}

    def factors(self, name: str, part: str, span: range) -> _Factors | None:
        linear = self.config.projections[name]
        if not linear.experts:
            return self._single(part, len(span), linear.inputs) if self._has(part) else None
        if module := self._stacked_module(name):
            a, b, scale = self._stacked(name, module, span, linear.experts)
        elif self._has(_of_expert(part, 0)):
            a, b, scale = self._one_by_one(part, len(span), linear.inputs, linear.experts)
        else:
            return None
        return _Factors(_compacted(a), _compacted(b), scale)


def _read_factors(
    folder: Path, config: ModelConfig
) -> tuple[dict[tuple[str, ...], _Factors], ExpertAdapters]:
    """By the parts that each pair stands for, and whether all experts share those that touch the residual stream."""
    reader = _Reader(folder, config)
    every = LoRA(1).chosen(config)
    found = {}
    experts: ExpertAdapters = "shared"
    for name, linear in config.projections.items():
        for parts, span in adapted_spans(config, name, every).items():
            if factors := reader.factors(name, parts[0], span):
                found[parts] = factors
                at_stream = factors.b if linear.writes_stream else factors.a
                if at_stream.dim() == 3:
                    experts = "separate"
    reader.skip_untrained()
    if reader.unread or not found:
        stray = _stray_key_fault(min(reader.unread), config) if reader.unread else "no tensors"
        raise UsageError(f"the adapter in {folder} holds {stray}.")
    return found, experts


def read_peft(folder: Path, model: Decoder) -> tuple[LoRA, dict[str, Adapter]]:
    """Smaller ranks are padded with zeros to the largest, and other scales are folded into B."""
    config = model.config
    found, experts = _read_factors(folder, config)
    widest = max(found.values(), key=lambda factors: factors.b.shape[-1])
    rank = widest.b.shape[-1]
    targets = [part for parts in found for part in parts]
    adapts_all = targets == LoRA(1).chosen(config)
    lora = LoRA(rank, widest.scale * rank, () if adapts_all else tuple(targets), experts)
    adapters = empty_adapters(config, model.projections(), lora, model.device)
    for name, adapter in adapters.items():
        for parts, (a, b) in zip(adapted_spans(config, name, targets), adapter.factors(), strict=True):
            stored = found[parts]
            a[..., : stored.a.shape[-2], :] = stored.a
            b[..., : stored.b.shape[-1]] = stored.b * (stored.scale / widest.scale)
        adapter.sync()
    return lora, adapters


def _pairs(model: Decoder, chosen: list[str]) -> Iterator[tuple[str, Tensor, Tensor]]:
    adapters = model.adapters()
    for name, adapter in adapters.items():
        linear = model.config.projections[name]
        for parts, (a, b) in zip(adapted_spans(model.config, name, chosen), adapter.factors(), strict=True):
            if not linear.experts:
                yield parts[0], a, b
                continue
            a = a.cpu().expand(linear.experts, -1, -1)
            b = b.cpu().expand(linear.experts, -1, -1)
            if linear.has_stacked_adapter:
                module = experts_module(model.config, name)
                if not linear.writes_stream and name.replace("gate_up", "down") in adapters:
                    module += ".base_layer"
                yield module, a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            else:
                for expert in range(linear.experts):
                    yield _of_expert(parts[0], expert), a[expert], b[expert]


def _tensors(model: Decoder, chosen: list[str]) -> Iterator[tuple[str, Tensor]]:
    for module, a, b in _pairs(model, chosen):
        key_of_a, key_of_b = _keys(module)
        yield key_of_a, a
        yield key_of_b, b


def _targets(model: Decoder, chosen: list[str]) -> dict[str, list[str]]:
    """Short names where they say the same, since vLLM reads only those."""
    config = model.config
    stacked = [
        _stacked_parameter(config, name)
        for name in model.adapters()
        if config.projections[name].has_stacked_adapter
    ]

    def unstacked(names: list[str]) -> list[str]:
        return [name for name in names if not (stacked and ".experts." in name)]

    modules = unstacked(chosen)
    leaves = tuple(dict.fromkeys(name.rpartition(".")[2] for name in modules))
    if leaves and unstacked(LoRA(1, targets=leaves).chosen(config)) == modules:
        modules = list(leaves)
    targets = {"target_modules": modules}
    if stacked:
        targets["target_parameters"] = stacked
    return targets


def write_peft(folder: Path, model: Decoder, base: str) -> None:
    """In FP32, so that training can go on from it. A factor that experts share is written for each."""
    lora = model.lora
    assert lora is not None
    chosen = lora.chosen(model.config)
    write_tensors(folder, _tensors(model, chosen), _STEM, shard_bytes=1 << 62)
    alpha = lora.alpha or lora.scale * lora.rank
    repository, revision = split_revision(base)
    stated = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
    }
    if revision:
        stated["revision"] = revision
    write_json(folder / PEFT_CONFIG, stated | _targets(model, chosen))
