"""Storing the compensated weights of a model whose masters are never all in memory."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.chat import Tokenizer
from fp4rl.json_files import read_json, write_json
from fp4rl.models import Decoder, Source
from fp4rl.models.files.calibration import write_calibration
from fp4rl.models.files.checkpoint import write_recipe
from fp4rl.models.files.identity import ORIGINAL_KEY
from fp4rl.models.files.layouts import write_layout
from fp4rl.models.files.lineage import write_lineage
from fp4rl.models.files.nvfp4 import open_weights
from fp4rl.models.files.parameters import read_parameter
from fp4rl.models.files.tensors import TensorReader, write_tensors
from fp4rl.nn import QuantizedLayer
from fp4rl.publishing import publishing

BASE = "base"


def fits_a_base(model: Decoder) -> bool:
    """An NVFP4 checkpoint has one outer scale for each matrix."""
    weights = [layer.recipe.weight for layer in model.projections().values()]
    return all(weight.outer == "tensor" for weight in weights if weight.format == "nvfp4")


def write_base(place: Path, model: Decoder, tokenizer: Tokenizer, original: Source) -> None:
    """The frozen model's own codes, in ModelOpt's dialect, which stores outer scales without inverting them."""
    reader = open_weights(original.base)
    name_of_original = model.base.name if model.base else original.name

    def weight_of(name: str, layer: QuantizedLayer) -> Quantized:
        if layer.recipe.weight.format == "nvfp4":
            return layer.quantized_weight()
        # An FP8 layer is quantized again when it is loaded, and must start from the same numbers.
        return Quantized(read_parameter(reader, model, name, dtype=torch.bfloat16))

    with publishing(place, replace=True) as folder:
        write_layout(folder, model, "modelopt", {}, weight_of)
        write_json(
            folder / "config.json", read_json(folder / "config.json") | {ORIGINAL_KEY: name_of_original}
        )
        write_recipe(folder, model.recipe)
        write_calibration(folder, model)
        tokenizer.save(folder)
        write_lineage(folder, original.base)


class MasterFiles:
    """Master weights in FP32 that wait on disk, a file for each."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names: set[str] = set()

    def write(self, name: str, master: Tensor) -> None:
        self.folder.mkdir(exist_ok=True)
        write_tensors(self.folder, [(name, master)], stem=name, durable=False)
        self._names.add(name)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._names.clear()

    def over(self, original: Path, model: Decoder) -> Iterator[tuple[str, Tensor]]:
        """All of the model's parameters: from here, or else from `original`. Each file goes once it is read."""
        reader = open_weights(original)
        for name in model.base_parameters():
            if name in self._names:
                yield name, TensorReader(self.folder, name).read(name)
                (self.folder / f"{name}.safetensors").unlink()
            else:
                yield name, read_parameter(reader, model, name)
