"""How the decoder's fused parameters map to the tensors of a Hugging Face checkpoint.

A `module` is a name in the decoder, such as `layers.0.self_attn.qkv_proj`.
"""

from collections.abc import Container
from typing import NamedTuple

from torch import Tensor

from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.architecture.specs import DeltaNetSpec

_PLAIN_ROOT = "model"
_WRAPPED_ROOT = "model.language_model"
_GEMMA_ROOT = "language_model.model"


class Piece(NamedTuple):
    name: str
    """The tensor's name in the checkpoint."""
    place: tuple[int | slice, ...] = ()
    """Where it lies in the parameter."""
    shape: tuple[int, ...] | None = None
    """The checkpoint's, if that is not the parameter's."""

    def of(self, parameter: Tensor) -> Tensor:
        """A view."""
        return parameter[self.place] if self.shape is None else parameter.view(self.shape)


def module_root(config: ModelConfig) -> str:
    """The text model's name among transformers' modules, by which recipes and adapters address it."""
    return _WRAPPED_ROOT if config.is_wrapped else _PLAIN_ROOT


def stored_root(config: ModelConfig, present: Container[str] = ()) -> str:
    """Its name in a checkpoint: the one that is `present`, or else the one that its family is published with."""
    published = _GEMMA_ROOT if config.model_type == "gemma3" else module_root(config)
    roots = (published, _PLAIN_ROOT, _WRAPPED_ROOT, _GEMMA_ROOT)
    return next((root for root in roots if f"{root}.norm.weight" in present), published)


def _layer_of(root: str, module: str) -> str:
    return f"{root}.layers.{module.split('.')[1]}"


def _parent_of(root: str, module: str) -> str:
    return f"{root}.{module.rpartition('.')[0]}"


def experts_module(config: ModelConfig, module: str, root: str | None = None) -> str:
    """transformers' name for what holds all the experts of which `module` is a projection."""
    root = root or module_root(config)
    if stored_as := config.linears[module].stored_as:
        return f"{_layer_of(root, module)}.{stored_as.rpartition('.')[0]}.experts"
    return f"{_parent_of(root, module)}.experts"


def projection_spans(config: ModelConfig, module: str) -> dict[str, range]:
    """The rows of each of a projection's parts, by the name under which recipes and adapters address it."""
    linear = config.projections[module]
    parent = _parent_of(module_root(config), module)
    if linear.experts:
        parent += ".experts"
    return {f"{parent}.{part}": span for part, span in linear.spans().items()}


def projection_names(config: ModelConfig, module: str) -> list[str]:
    return list(projection_spans(config, module))


def _rows(config: ModelConfig, module: str) -> dict[str, slice]:
    return {part: slice(span.start, span.stop) for part, span in config.linears[module].spans().items()}


def pieces_by_expert(config: ModelConfig, parameter: str, present: Container[str] = ()) -> list[Piece]:
    """A tensor for each part of each expert, even in a family that stacks them. Empty for other parameters."""
    module, _, kind = parameter.rpartition(".")
    linear = config.linears.get(module)
    if linear is None or not linear.experts:
        return []
    experts = experts_module(config, module, stored_root(config, present))
    rows = _rows(config, module)
    return [
        Piece(f"{experts}.{expert}.{part}.{kind}", (expert, rows[part]))
        for expert in range(linear.experts)
        for part in rows
    ]


def _stored_shape(config: ModelConfig, parameter: str) -> tuple[int, ...] | None:
    if not parameter.endswith(".conv1d.weight"):
        return None
    mixer = config.layers[int(parameter.split(".")[1])].mixer
    assert isinstance(mixer, DeltaNetSpec)
    return mixer.heads.channels, 1, mixer.heads.taps


def pieces(config: ModelConfig, parameter: str, present: Container[str] = ()) -> list[Piece]:
    """A parameter's tensors. `present`, a checkpoint's names, decides between its possible layouts."""
    root = stored_root(config, present)
    if parameter == "lm_head.weight":
        return [Piece(f"language_model.{parameter}" if root == _GEMMA_ROOT else parameter)]
    module, _, kind = parameter.rpartition(".")
    linear = config.linears.get(module)
    if linear is None:
        return [Piece(f"{root}.{parameter}", shape=_stored_shape(config, parameter))]
    by_expert = pieces_by_expert(config, parameter, present)
    if linear.stored_as:
        if by_expert and by_expert[0].name in present:
            return by_expert
        return [Piece(f"{_layer_of(root, module)}.{linear.stored_as}.{kind}")]
    if not linear.experts:
        parts = _rows(config, module).items()
        return [Piece(f"{_parent_of(root, module)}.{part}.{kind}", (rows,)) for part, rows in parts]
    whole = f"{experts_module(config, module, root)}.{module.rpartition('.')[2]}"
    return [Piece(whole)] if whole in present else by_expert
