"""Where a model's files lie: its weights, and the adapter over them if it has one."""

import contextlib
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError, require, required
from fp4rl.json_files import read_json
from fp4rl.models.adapters.tokenizer import tokenizer_of_adapter
from fp4rl.models.files.hub import ADAPTER_FILE, PEFT_CONFIG, find_model, has_weights, holds_adapter
from fp4rl.models.files.identity import Base, difference, identify

ADAPTER_VERSION = 1
_NAME_THE_BASE = "Give its place as --model, with --resume or with the adapter as --adapter."


class Source(NamedTuple):
    name: str
    """The base's hub id or absolute path."""
    base: Path
    adapter: Path | None = None
    needs_own_base: bool = True
    """Whether a base other than the one that the adapter was trained on is an error, or only worth a warning."""

    @property
    def files(self) -> Path:
        """The folder of the recipe and the scales. Our adapters bring their own."""
        return self.adapter if self.adapter and (self.adapter / ADAPTER_FILE).exists() else self.base

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.files)
        if self.adapter is None or self.adapter == self.files:
            return tokenizer
        return tokenizer_of_adapter(self.adapter, tokenizer)

    def identified(self) -> Base:
        """Reads all of the base's files."""
        base = identify(self.name, self.base)
        if self.files == self.base:
            return base
        trained_on = adapter_record(self.files)["base"]
        if base.original == trained_on["name"] and not self.needs_own_base:
            return base
        if changed := difference(base.files, trained_on["files"]):
            message = (
                f"{self.base} is not the base that the adapter in {self.adapter} was trained on: {changed}."
            )
            if self.needs_own_base:
                raise UsageError(f"{message} Restore it, or find a copy. {_NAME_THE_BASE}")
            warnings.warn(message, stacklevel=2)
        return base


def adapter_record(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_FILE
    record = read_json(path)
    version = record.get("format_version")
    require(version == ADAPTER_VERSION, f"the format_version of {path}", version, "be 1. Upgrade fp4rl")
    base = record.get("base")
    is_named = isinstance(base, dict) and isinstance(base.get("name"), str)
    if not is_named or not isinstance(record["base"].get("files"), dict):
        raise UsageError(f"{path} is damaged: it does not name its base.")
    return record


def _named_base(adapter: Path) -> str:
    if (adapter / ADAPTER_FILE).exists():
        base = adapter_record(adapter)["base"]
        name: str = base["name"]
        if name.startswith("."):
            return str((adapter / name).resolve())
        moved = (adapter / str(base.get("relative"))).resolve()
        return str(moved) if "relative" in base and moved.is_dir() and not Path(name).exists() else name
    config = read_json(adapter / PEFT_CONFIG)
    stated = config.get("base_model_name_or_path")
    if not stated or not isinstance(stated, str):
        raise UsageError(f"the adapter in {adapter} does not name its base. {_NAME_THE_BASE}")
    is_path = Path(stated).is_absolute() or Path(stated).expanduser().is_dir()
    return f"{stated}@{config['revision']}" if config.get("revision") and not is_path else stated


def _is_adapter_alone(folder: Path) -> bool:
    """Some trainers save the base's config.json beside an adapter."""
    has_factors = any(folder.glob("adapter_model*"))
    return not (folder / "config.json").exists() or (has_factors and not has_weights(folder))


def _adapter_within(name: str, folder: Path) -> Path | None:
    """For a whole model's folder. The weights there may or may not include the adapter beside them."""
    if not holds_adapter(folder):
        return None
    if not Path(name).expanduser().is_dir():
        warnings.warn(
            f"{name} holds a model and an adapter, and the model alone is used. For the adapter, fetch it with "
            "`hf download --local-dir`, and give that folder as --adapter",
            stacklevel=1,
        )
        return None
    warnings.warn(
        f"{name} holds a model and an adapter, and is read as the adapter over that model. If the model's weights "
        "include the adapter already, move the adapter's files out",
        stacklevel=1,
    )
    return folder


def names_adapter(model: str | None) -> bool:
    """Whether `model` is an adapter or a LoRA run. A fault is left for locate() to name."""
    with contextlib.suppress(UsageError):
        return bool(model and Path(model).expanduser().is_dir() and holds_adapter(find_model(model)))
    return False


def _over(name: str | Path, folder: Path, adapter: Path | None, needs_own_base: bool) -> Source:
    is_local = Path(name).expanduser().is_dir()
    return Source(str(folder.resolve() if is_local else name), folder, adapter, needs_own_base)


def _with_its_base(adapter: Path, weights: bool) -> Source:
    name = _named_base(adapter)
    try:
        folder = find_model(name, weights)
    except UsageError as error:
        reason = str(error).partition(", but ")[2].removesuffix(" Give a folder or a hub id.")
        raise UsageError(
            f"the adapter in {adapter} needs its base {name!r}, but {reason.rstrip('.')}. {_NAME_THE_BASE}"
        ) from None
    require(not _is_adapter_alone(folder), f"the base of {adapter}", name, "be a whole model, not an adapter")
    return _over(name, folder, adapter, True)


def _find_adapter(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if holds_adapter(path):
        return path
    is_run = (path / "metrics.jsonl").exists() or holds_adapter(path / "adapter")
    if is_run and holds_adapter(folder := find_model(path)):
        return folder
    raise UsageError(
        f"adapter is {str(name)!r}, but that is no folder with an {PEFT_CONFIG}, and no LoRA run."
    )


def locate(model: str | Path | None, adapter: str | Path | None = None, weights: bool = True) -> Source:
    """`model` may itself be an adapter or a LoRA run. Without `weights`, a hub model's are not downloaded."""
    given = _find_adapter(adapter) if adapter else None
    if given and not model:
        return _with_its_base(given, weights)
    name = required("model", str(model or ""))
    folder = find_model(name, weights)
    if not _is_adapter_alone(folder):
        return _over(name, folder, given or _adapter_within(name, folder), False)
    own = _with_its_base(folder, weights)
    return own._replace(adapter=given, needs_own_base=False) if given else own
