"""How the decoder's fused parameters map to the tensors of a Hugging Face checkpoint."""

from collections.abc import Container
from typing import NamedTuple

from fp4rl.models.architecture.config import ModelConfig
from fp4rl.nn import GroupedLinear, Linear, QuantizedLayer

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class UnsplitLinear(Linear):
    """A fused projection that checkpoints hold whole. Recipes and adapters know it by its fused name."""


class Piece(NamedTuple):
    name: str
    """The tensor's name in the checkpoint."""
    place: tuple[int | slice, ...] = ()
    """Where it lies in the parameter."""


def projection_names(module: str, layer: QuantizedLayer) -> list[str]:
    """The names by which a recipe addresses a layer. Embedding, head and routers have none."""
    parent, _, leaf = module.rpartition(".")
    if not leaf.endswith("_proj"):
        return []
    if isinstance(layer, UnsplitLinear):
        return [f"model.{module}"]
    if isinstance(layer, GroupedLinear):
        parent += ".experts"
    return [f"model.{parent}.{part}" for part in _FUSED.get(leaf, [leaf])]


def row_pieces(config: ModelConfig, leaf: str, rows: int) -> list[tuple[str, slice]]:
    if config.family.fused_files:
        return [(leaf, slice(None))]
    if leaf == "qkv_proj":
        query_end, key_end = config.heads.query * config.head_dim, rows - config.heads.kv * config.head_dim
        spans = [slice(0, query_end), slice(query_end, key_end), slice(key_end, rows)]
    else:
        spans = [slice(0, rows // 2), slice(rows // 2, rows)] if leaf in _FUSED else [slice(None)]
    return list(zip(_FUSED.get(leaf, [leaf]), spans, strict=True))


def pieces(
    config: ModelConfig, parameter: str, shape: tuple[int, ...], present: Container[str] = ()
) -> list[Piece]:
    """A parameter's tensors. `present`, a checkpoint's names, decides between layouts of experts."""
    if parameter == "lm_head.weight":
        return [Piece(parameter)]
    *parents, leaf, kind = f"model.{parameter}".split(".")
    parent = ".".join(parents)
    if (stacked := config.family.stacked_experts) and parents[-1] == "mlp":
        return [Piece(f"{parent.removesuffix('mlp')}{stacked[leaf]}.weight")]
    if len(shape) < 3:
        return [
            Piece(f"{parent}.{part}.{kind}", (rows,)) for part, rows in row_pieces(config, leaf, shape[0])
        ]
    if f"{parent}.experts.{leaf}" in present:
        return [Piece(f"{parent}.experts.{leaf}")]
    return [
        Piece(f"{parent}.experts.{expert}.{part}.weight", (expert, rows))
        for expert in range(shape[0])
        for part, rows in row_pieces(config, leaf, shape[1])
    ]
