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


def pieces(config: ModelConfig, parameter: str, present: Container[str] = ()) -> list[Piece]:
    """A parameter's tensors. `present`, a checkpoint's names, decides between layouts of experts."""
    if parameter == "lm_head.weight":
        return [Piece(parameter)]
    module, _, kind = parameter.rpartition(".")
    linear = config.linears.get(module)
    if linear is None:
        return [Piece(f"model.{parameter}")]
    if linear.stored_as:
        return [Piece(f"{_layer_of(module)}.{linear.stored_as}.{kind}")]
    rows = {part: slice(span.start, span.stop) for part, span in linear.spans().items()}
    if not linear.experts:
        return [Piece(f"{_parent_of(module)}.{part}.{kind}", (rows[part],)) for part in rows]
    experts = experts_module(config, module)
    whole = f"{experts}.{module.rpartition('.')[2]}"
    if whole in present:
        return [Piece(whole)]
    return [
        Piece(f"{experts}.{expert}.{part}.{kind}", (expert, rows[part]))
        for expert in range(linear.experts)
        for part in rows
    ]
