"""From a name to a model's folder."""

import warnings
from pathlib import Path

from fp4rl.errors import UsageError, require
from fp4rl.json_files import read_json
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.download import download, split_revision
from fp4rl.models.files.kept_bases import WARM_START_RUN

ADAPTER_FILE = "fp4rl_adapter.json"
EXPORT_FILE = "fp4rl_export.json"
PEFT_CONFIG = "adapter_config.json"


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
            if (folder / WARM_START_RUN / "config.json").exists():
                raise UsageError(
                    f"model is {str(model)!r}, but that warm start has not ended. Finish it with --resume."
                )
            raise UsageError(f"model is {str(model)!r}, but that folder holds no config.json.")
        return folder
    repository, _ = split_revision(str(model))
    if path.is_absolute() or path.exists() or repository.startswith(".") or len(Path(repository).parts) > 2:
        raise UsageError(f"model is {str(model)!r}, but there is no such folder. Give a folder or a hub id.")
    folder = download(str(model), weights=False)
    # An unsupported model is refused before its weights are fetched.
    read_config(folder)
    return download(str(model), weights=True) if weights else folder


def _last_checkpoint(run: Path) -> Path:
    found = [path for path in run.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    if not found:
        raise UsageError(f"model is {str(run)!r}, but that run has no checkpoint yet.")
    return max(found, key=lambda path: int(path.name[5:]))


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
