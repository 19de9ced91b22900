"""A model's shape, read from a Hugging Face config.json. What the decoder cannot do is refused by name."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fp4rl.errors import UsageError, require, require_choice
from fp4rl.models.architecture.architectures import ARCHITECTURES
from fp4rl.models.architecture.base import Architecture
from fp4rl.models.architecture.config_values import size
from fp4rl.models.architecture.refusals import unsupported_family
from fp4rl.models.architecture.specs import AttentionSpec, ExpertMLPSpec, LayerSpec, LinearSpec, NormSpec

_WRAPPERS = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text", "gemma3": "gemma3_text"}
"""The types that hold a text model beside a vision tower, with that model's type."""
_QUANTIZATION_METHODS = ("compressed-tensors", "modelopt", "modelopt_fp4")


@dataclass(frozen=True)
class Experts:
    """What all of a model's expert layers have in common, so that their routes fit in one tensor."""

    count: int
    top_k: int
    layers: tuple[int, ...]


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    vocabulary: int
    width: int
    layers: tuple[LayerSpec, ...] = field(repr=False)
    max_positions: int
    """Those that can be used, which is not always max_position_embeddings."""
    position_bound: str
    """A sentence on why max_positions is less than the file states, if it is."""
    final_norm: NormSpec
    tied: bool
    embedding_multiplier: float
    logits_divisor: float
    source: Mapping[str, Any] = field(compare=False, repr=False)
    """The file's own contents, written back on saving."""

    @property
    def is_wrapped(self) -> bool:
        """Whether its checkpoint holds the text model as one part of several."""
        return self.model_type in _WRAPPERS

    @functools.cached_property
    def linears(self) -> dict[str, LinearSpec]:
        """Every layer's, by their modules' names in the decoder."""
        return {
            f"layers.{index}.{name}": linear
            for index, layer in enumerate(self.layers)
            for name, linear in layer.linears().items()
        }

    @functools.cached_property
    def projections(self) -> dict[str, LinearSpec]:
        """The linears that a recipe can quantize and an adapter can update."""
        return {name: linear for name, linear in self.linears.items() if not linear.gives_gates}

    @property
    def matrix_weights(self) -> int:
        """All of its weights but the norms' and biases."""
        in_layers = sum(
            linear.inputs * linear.outputs * (linear.experts or 1) for linear in self.linears.values()
        )
        return in_layers + self.vocabulary * self.width * (1 if self.tied else 2)

    @functools.cached_property
    def experts(self) -> Experts | None:
        mlps = {i: layer.mlp for i, layer in enumerate(self.layers) if isinstance(layer.mlp, ExpertMLPSpec)}
        if not mlps:
            return None
        sizes = sorted({(mlp.count, mlp.top_k) for mlp in mlps.values()})
        require(len(sizes) == 1, "the model's count of experts and top k", sizes, "be the same in all layers")
        count, top_k = sizes[0]
        return Experts(count, top_k, tuple(mlps))

    @property
    def key_means_shape(self) -> tuple[int, int, int]:
        """[attention layers, kv heads, dim], with room for the largest layer's."""
        heads = [layer.mixer.heads for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]
        kv_heads = max((own.kv for own in heads), default=0)
        return len(heads), kv_heads, max((own.dim for own in heads), default=0)

    def older_spellings(self) -> dict[str, Any]:
        spellings = _architecture(self.source).older_spellings()
        if not self.is_wrapped:
            return spellings
        # The whole file's dtype is then the text model's too.
        text = {key: value for key, value in self.source["text_config"].items() if not key.endswith("dtype")}
        return {"text_config": text | spellings}

    @classmethod
    def from_dict(cls, source: Mapping[str, Any]) -> "ModelConfig":
        _refuse_unsupported(source)
        architecture = _architecture(source)
        positions = architecture.positions()
        return cls(
            model_type=source["model_type"],
            vocabulary=size(architecture.source, "vocab_size"),
            width=architecture.width,
            layers=tuple(architecture.layer(index) for index in range(architecture.depth)),
            max_positions=positions.usable,
            position_bound=positions.bound,
            final_norm=architecture.norm("norm"),
            tied=bool(architecture.source.get("tie_word_embeddings")),
            embedding_multiplier=architecture.multiplier("embedding_multiplier"),
            logits_divisor=architecture.multiplier("logits_scaling"),
            source=dict(source),
        )


def _architecture(source: Mapping[str, Any]) -> Architecture:
    kind = source["model_type"]
    if kind not in _WRAPPERS:
        return ARCHITECTURES[kind](source)
    text = source.get("text_config")
    require(isinstance(text, Mapping), "the model's text_config", text, "be a mapping")
    # The head belongs to the wrapper.
    outer = {key: source[key] for key in ("tie_word_embeddings",) if key in source}
    return ARCHITECTURES[_WRAPPERS[kind]]({**source["text_config"], **outer, "model_type": _WRAPPERS[kind]})


def _refuse_unsupported(source: Mapping[str, Any]) -> None:
    kind = source.get("model_type")
    supported = [*ARCHITECTURES, *_WRAPPERS]
    if kind not in supported:
        raise UsageError(unsupported_family(source, supported))
    if stated := source.get("quantization_config"):
        method = stated.get("quant_method") if isinstance(stated, Mapping) else stated
        require_choice("the quant_method of the model's quantization_config", method, _QUANTIZATION_METHODS)
