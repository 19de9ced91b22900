"""Between a checkpoint's tensors and the decoder's fused parameters."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.carried import is_carried
from fp4rl.models.files.hub import read_config
from fp4rl.models.files.naming import pieces
from fp4rl.models.files.nvfp4 import open_weights
from fp4rl.models.files.tensors import TensorReader
from fp4rl.models.network.decoder import Decoder


def config_of_weights(folder: Path) -> ModelConfig:
    """config.json, but untied if the weights hold a head of their own. transformers keeps both too."""
    config = read_config(folder)
    reader = open_weights(folder)
    (own_head,) = pieces(config, "lm_head.weight", reader.files)
    if not config.tied or own_head.name not in reader.files:
        return config
    shape = (config.vocabulary, config.width)
    head = reader.read(own_head.name, shape).bfloat16()
    embedding = reader.read(pieces(config, "embed_tokens.weight", reader.files)[0].name, shape).bfloat16()
    if torch.equal(head, embedding):
        return config
    warnings.warn(
        f"{folder} says tie_word_embeddings, but its lm_head.weight is unlike its embedding. Both are kept, and "
        "the model is saved as untied",
        stacklevel=2,
    )
    return ModelConfig.from_dict({**config.source, "tie_word_embeddings": False})


def read_parameter(
    reader: TensorReader, model: Decoder, name: str, suffix: str = "", dtype: torch.dtype = torch.float32
) -> Tensor:
    """On the model's device, fused as the decoder holds it."""
    fused = torch.empty(model.get_parameter(name).shape, dtype=dtype, device=model.device)
    for piece in pieces(model.config, name, reader.files):
        stored = reader.read(piece.name + suffix, piece.of(fused).shape)
        if stored.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise UsageError(
                f"{piece.name} in {reader.folder} is {stored.dtype}, but comes without its scales."
            )
        piece.of(fused).copy_(stored.to(model.device))
    if not fused.isfinite().all():
        raise UsageError(f"{name}{suffix} in {reader.folder} holds NaN or infinity. Use another checkpoint.")
    return fused


def read_parameters(reader: TensorReader, model: Decoder, suffix: str = "") -> Iterator[tuple[str, Tensor]]:
    """One FP32 tensor at a time, for each of the model's parameters but its adapters'."""
    return ((name, read_parameter(reader, model, name, suffix)) for name in list(model.base_parameters()))


def split_parameters(
    config: ModelConfig, tensors: Iterable[tuple[str, Tensor]], suffix: str = ""
) -> Iterator[tuple[str, Tensor]]:
    """The inverse of read_parameters."""
    for name, tensor in tensors:
        for piece in pieces(config, name):
            yield piece.name + suffix, piece.of(tensor)


def refuse_unused_tensors(reader: TensorReader, model: Decoder) -> None:
    used = {
        piece.name for name in model.base_parameters() for piece in pieces(model.config, name, reader.files)
    }
    # Some checkpoints repeat a tied head, and old ones store the rotary frequencies.
    harmless = ("lm_head.weight", "inv_freq")
    unused = [
        name for name in reader.files if not (name in used or name.endswith(harmless) or is_carried(name))
    ]
    if unused:
        raise UsageError(
            f"{reader.folder} holds {len(unused)} tensors that a {model.config.model_type} model with its "
            f"config.json does not have, such as {unused[0]}."
        )
