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
from fp4rl.models.files.identity import Base, contents_of, difference, digest_of, identify
from fp4rl.models.files.kept_bases import kept_place
from fp4rl.models.files.lineage import ancestors

ADAPTER_VERSION = 1
_NAME_THE_BASE = "Give its place as --model, with --resume or with the adapter as --adapter."


class Source(NamedTuple):
    name: str
    """The base's hub id or absolute path."""
    base: Path
    adapter: Path | None = None
    needs_own_base: bool = True
    """Whether the base must be the very one that the adapter was trained on, and not just made from it."""
    allows_other_base: bool = False

    @property
    def files(self) -> Path:
        """The folder of the recipe and the scales. Our adapters bring their own."""
        return self.adapter if self.adapter and (self.adapter / ADAPTER_FILE).exists() else self.base

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.files)
        if self.adapter is None or self.adapter == self.files:
            return tokenizer
        return tokenizer_of_adapter(self.adapter, tokenizer)

    def fingerprint(self) -> str:
        """Of its weights, its adapter and its tokenizer, wherever they lie."""
        return digest_of([contents_of(folder) for folder in (self.base, self.adapter) if folder])

    def other_base(self) -> str | None:
        """How the base differs from the adapter's own, if it does. Only our adapters say what they were trained on."""
        if self.adapter is None or not (self.adapter / ADAPTER_FILE).exists():
            return None
        files = identify(self.name, self.base).files
        trained_on = adapter_record(self.adapter)["base"]
        changed = difference(files, trained_on["files"])
        if changed is None:
            return None
        if not self.needs_own_base:
            suitable = (digest_of(trained_on["files"]), trained_on.get("original"))
            if any(digest in suitable for digest in (digest_of(files), *ancestors(self.base))):
                return None
        return f"{self.base} is not the base that the adapter in {self.adapter} was trained on: {changed}."

    def identified(self) -> Base:
        """Reads all of the base's files, and refuses them if they do not suit the adapter."""
        if fault := self.other_base():
            if self.needs_own_base:
                raise UsageError(f"{fault} Restore it, or find a copy. {_NAME_THE_BASE}")
            if not self.allows_other_base:
                raise UsageError(
                    f"{fault} Leave out --model to use the base that it names, or add --allow-other-base."
                )
            warnings.warn(fault, stacklevel=2)
        return identify(self.name, self.base)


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


def named_base(adapter: Path) -> str:
    if (adapter / ADAPTER_FILE).exists():
        base = adapter_record(adapter)["base"]
        name: str = base["name"]
        if name.startswith("."):
            return str((adapter / name).resolve())
        moved = (adapter / str(base.get("relative"))).resolve()
        if "relative" in base and moved.is_dir() and not Path(name).exists():
            return str(moved)
        # An adapter from version 0.1 names the run's own model, which a resume has since replaced.
        place = kept_place(Path(name), base["files"])
        return str(place) if place and place.is_dir() else name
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
    name = named_base(adapter)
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
