"""Reading and writing Hugging Face model folders."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fp4rl.backends import Backend, default_device
from fp4rl.errors import UsageError
from fp4rl.models.config import ModelConfig
from fp4rl.models.decoder import Decoder
from fp4rl.models.naming import pieces
from fp4rl.models.storage import WeightStorage, choose_storage
from fp4rl.models.tensor_files import TensorReader, read_json, write_json, write_tensors
from fp4rl.models.tokenizer import Tokenizer
from fp4rl.recipes import RecipeLike

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def find_model(model: str | Path, weights: bool = True) -> Path:
    """The folder of a local model, of a run's final model, or of a hub model, downloaded if need be."""
    path = Path(model).expanduser()
    if path.is_dir():
        folder = path / "model" if (path / "model" / "config.json").exists() else path
        if not (folder / "config.json").exists():
            raise UsageError(f"model is {str(model)!r}, but that folder holds no config.json.")
        return folder
    if path.is_absolute() or path.exists() or str(model).startswith(".") or len(path.parts) > 2:
        raise UsageError(f"model is {str(model)!r}, but there is no such folder. Give a folder or a hub id.")
    folder = _download(str(model), _SMALL_FILES)
    # An unsupported model is refused before its weights are fetched.
    read_config(folder)
    return _download(str(model), [*_SMALL_FILES, "model*.safetensors"]) if weights else folder


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    from huggingface_hub import utils

    were_off = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if not were_off:
            utils.enable_progress_bars()


def _download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # A bar only for the weights, and only for a person.
        with (
            contextlib.nullcontext() if patterns != _SMALL_FILES and sys.stderr.isatty() else _without_bars()
        ):
            return Path(snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises many unrelated types.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UsageError(
            f"model is {repository!r}, but that is no folder here and the hub did not serve it: {reason}"
        ) from None


def read_config(folder: Path) -> ModelConfig:
    return ModelConfig.from_dict(read_json(folder / "config.json"))


def read_parameters(reader: TensorReader, model: Decoder, suffix: str = "") -> Iterator[tuple[str, Tensor]]:
    """One FP32 tensor on the model's device for each of its parameters, fused as the decoder holds them."""
    for name, parameter in list(model.named_parameters()):
        fused = torch.empty_like(parameter, device=model.device)
        for piece in pieces(model.config, name, parameter.shape, reader.files):
            stored = reader.read(piece.name + suffix, fused[piece.place].shape)
            fused[piece.place] = stored.to(model.device)
        if not fused.isfinite().all():
            raise UsageError(
                f"{name}{suffix} in {reader.folder} holds NaN or infinity. Use another checkpoint."
            )
        yield name, fused


def split_parameters(
    config: ModelConfig, tensors: Iterable[tuple[str, Tensor]], suffix: str = ""
) -> Iterator[tuple[str, Tensor]]:
    """The inverse of read_parameters."""
    for name, tensor in tensors:
        for piece in pieces(config, name, tensor.shape):
            yield piece.name + suffix, tensor[piece.place]


def _refuse_unused_tensors(reader: TensorReader, model: Decoder) -> None:
    used = {
        piece.name
        for name, parameter in model.named_parameters()
        for piece in pieces(model.config, name, parameter.shape, reader.files)
    }
    # Some checkpoints repeat a tied head, and old ones store the rotary frequencies.
    unused = [
        name
        for name in reader.files
        if name not in used and not name.endswith(("lm_head.weight", "inv_freq"))
    ]
    if unused:
        raise UsageError(
            f"{reader.folder} holds {len(unused)} tensors that a {model.config.model_type} model with its "
            f"config.json does not have, such as {unused[0]}."
        )


def load_model(
    model: str | Path,
    recipe: RecipeLike = "nvfp4",
    device: torch.device | None = None,
    backend: Backend | None = None,
    trainable: bool = True,
    storage: WeightStorage = "auto",
) -> Decoder:
    """Unless `trainable`, each tensor is quantized as it is read and no master weights are kept."""
    folder = find_model(model)
    decoder = Decoder(read_config(folder), recipe, device or default_device(), backend)
    choose_storage(decoder, storage, trainable)
    reader = TensorReader(folder)
    _refuse_unused_tensors(reader, decoder)
    for name, master in read_parameters(reader, decoder):
        decoder.set_parameter(name, master, trainable)
    return decoder


def save_model(model: Decoder, tokenizer: Tokenizer, folder: Path) -> None:
    """Writes the master weights in FP32: BF16 would lose small updates and change their FP4 codes."""
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder, split_parameters(model.config, model.named_parameters()))
    config = {
        key: value for key, value in model.config.source.items() if key not in ("torch_dtype", "auto_map")
    }
    write_json(folder / "config.json", config | {"dtype": "float32"})
    tokenizer.save(folder)
