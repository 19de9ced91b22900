"""How the decoder's fused parameters map to the tensors of a Hugging Face checkpoint.

A `module` is a name in the decoder, such as `layers.0.self_attn.qkv_proj`.
"""

from collections.abc import Container
from typing import NamedTuple

from fp4rl.models.architecture.config import ModelConfig


class Piece(NamedTuple):
    name: str
    """The tensor's name in the checkpoint."""
    place: tuple[int | slice, ...] = ()
    """Where it lies in the parameter."""


def _layer_of(module: str) -> str:
    return f"model.layers.{module.split('.')[1]}"


def _parent_of(module: str) -> str:
    return f"model.{module.rpartition('.')[0]}"


def experts_module(config: ModelConfig, module: str) -> str:
    """transformers' name for what holds all the experts of which `module` is a projection."""
    if stored_as := config.linears[module].stored_as:
        return f"{_layer_of(module)}.{stored_as.rpartition('.')[0]}.experts"
    return f"{_parent_of(module)}.experts"


def projection_spans(config: ModelConfig, module: str) -> dict[str, range]:
    """The rows of each of a projection's parts, by the name under which recipes and adapters address it."""
    linear = config.projections[module]
    parent = _parent_of(module)
    if linear.experts:
        parent += ".experts"
    return {f"{parent}.{part}": span for part, span in linear.spans().items()}


def projection_names(config: ModelConfig, module: str) -> list[str]:
    return list(projection_spans(config, module))


def _rows(config: ModelConfig, module: str) -> dict[str, slice]:
    return {part: slice(span.start, span.stop) for part, span in config.linears[module].spans().items()}


def pieces_by_expert(config: ModelConfig, parameter: str) -> list[Piece]:
    """A tensor for each part of each expert, even in a family that stacks them. Empty for other parameters."""
    module, _, kind = parameter.rpartition(".")
    linear = config.linears.get(module)
    if linear is None or not linear.experts:
        return []
    experts = experts_module(config, module)
    rows = _rows(config, module)
    return [
        Piece(f"{experts}.{expert}.{part}.{kind}", (expert, rows[part]))
        for expert in range(linear.experts)
        for part in rows
    ]


def pieces(config: ModelConfig, parameter: str, present: Container[str] = ()) -> list[Piece]:
    """A parameter's tensors. `present`, a checkpoint's names, decides between layouts of experts."""
    if parameter == "lm_head.weight":
        return [Piece(parameter)]
    module, _, kind = parameter.rpartition(".")
    linear = config.linears.get(module)
    if linear is None:
        return [Piece(f"model.{parameter}")]
    by_expert = pieces_by_expert(config, parameter)
    if linear.stored_as:
        if by_expert and by_expert[0].name in present:
            return by_expert
        return [Piece(f"{_layer_of(module)}.{linear.stored_as}.{kind}")]
    if not linear.experts:
        parts = _rows(config, module).items()
        return [Piece(f"{_parent_of(module)}.{part}.{kind}", (rows,)) for part, rows in parts]
    whole = f"{experts_module(config, module)}.{module.rpartition('.')[2]}"
    return [Piece(whole)] if whole in present else by_expert
