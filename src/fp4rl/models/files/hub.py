"""From a name to a model's folder."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from fp4rl.errors import UsageError, require
from fp4rl.json_files import read_json
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.calibration import CALIBRATION_FILE

_TOKENIZER_FILES = [
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "*template.json",
    "*.jinja",
]
ADAPTER_FILE = "fp4rl_adapter.json"
EXPORT_FILE = "fp4rl_export.json"
PEFT_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*config.json", "*.index.json", "fp4rl_*.json", *_TOKENIZER_FILES]


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_FILE).exists() or (folder / PEFT_CONFIG).exists()


def has_weights(folder: Path) -> bool:
    """A hub model's folder lacks them until they are asked for."""
    return any(folder.glob("model*.safetensors"))


def find_model(model: str | Path, weights: bool = True) -> Path:
    """The folder of a local model, of a run's final model or last checkpoint, or of a hub model, downloaded.

    The folder of a model that was trained with LoRA is its adapter's.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        folder = path / "model" if (path / "model" / "config.json").exists() else path
        is_run = folder == path and (path / "metrics.jsonl").exists()
        if (is_run or not (folder / "config.json").exists()) and holds_adapter(path / "adapter"):
            return path / "adapter"
        if is_run:
            return _last_checkpoint(path)
        if not (folder / "config.json").exists() and not holds_adapter(folder):
            raise UsageError(f"model is {str(model)!r}, but that folder holds no config.json.")
        return folder
    if path.is_absolute() or path.exists() or str(model).startswith(".") or len(path.parts) > 2:
        raise UsageError(f"model is {str(model)!r}, but there is no such folder. Give a folder or a hub id.")
    folder = _download(str(model), _SMALL_FILES)
    # An unsupported model is refused before its weights are fetched.
    read_config(folder)
    if not weights:
        return folder
    return _download(str(model), [*_SMALL_FILES, "model*.safetensors", CALIBRATION_FILE])


def _last_checkpoint(run: Path) -> Path:
    found = [path for path in run.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    if not found:
        raise UsageError(f"model is {str(run)!r}, but that run has no checkpoint yet.")
    return max(found, key=lambda path: int(path.name[5:]))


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


def _fetch(repository: str, patterns: list[str]) -> Path:
    """File by file, since some mirrors of the hub lack the listing by commit that `snapshot_download` asks for."""
    from huggingface_hub import hf_hub_download, model_info, snapshot_download

    try:
        names = [file.rfilename for file in model_info(repository).siblings or ()]
    except Exception:  # Offline or refused: the client answers from its cache, or says why it cannot.
        return Path(snapshot_download(repository, allow_patterns=patterns))
    folder = Path(hf_hub_download(repository, "config.json")).parent
    wanted = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
    with ThreadPoolExecutor(8) as pool:
        # The folder is named for its commit, which keeps all files to one version.
        list(pool.map(lambda name: hf_hub_download(repository, name, revision=folder.name), wanted))
    return folder


def _download(repository: str, patterns: list[str]) -> Path:
    # A bar only for the weights, and only for a person.
    shows_bars = patterns != _SMALL_FILES and sys.stderr.isatty()
    try:
        with contextlib.nullcontext() if shows_bars else _without_bars():
            return _fetch(repository, patterns)
    except Exception as error:  # The hub's client raises many unrelated types.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UsageError(
            f"model is {repository!r}, but that is no folder here and the hub did not serve it: {reason}"
        ) from None


def read_config(folder: Path) -> ModelConfig:
    return ModelConfig.from_dict(read_json(folder / "config.json"))


def warn_of_bound(config: ModelConfig) -> None:
    if config.position_bound:
        warnings.warn(config.position_bound, stacklevel=1)


def prompt_room(folder: Path, max_new_tokens: int) -> int:
    """The most tokens that a prompt may have."""
    config = read_config(folder)
    warn_of_bound(config)
    positions = config.max_positions
    rule = f"be below the model's {positions} positions"
    require(max_new_tokens < positions, "max_new_tokens", max_new_tokens, rule)
    return positions - max_new_tokens
