"""Settings from a YAML file, checked against a dataclass's types."""

import contextlib
import dataclasses
import itertools
import json
import re
import typing
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from fp4rl.arguments import NUMBER_NAMES
from fp4rl.errors import UsageError, require, require_choice, suggestion
from fp4rl.recipes import register_recipe
from fp4rl.tasks.data.files import MOST_NESTING

_MOST_BYTES, _MOST_VALUES = 1 << 20, 100_000
_RECIPE_FIELDS = ("recipe", "sampler_recipe")
_TEXTS = str | tuple[str, ...]
_TYPE_NAMES = {kind.__name__: name for kind, name in NUMBER_NAMES.items()} | {"string": "text"}
# The most used of TRL's settings. The nearest spelling would mislead, as beta2 does for beta.
_TRL_NAMES = {
    "beta": "kl_weight",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "learning_rate": "lr",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "num_generations": "group_size",
    "num_train_epochs": "epochs",
    "output_dir": "out",
}


def _check_structure(path: str | Path, node: yaml.Node, depth: int, counter: Iterator[int]) -> None:
    """Aliases count each time that they are used, since a short file can repeat them without end."""
    where = f"{path}, line {node.start_mark.line + 1},"
    if depth > MOST_NESTING or next(counter) > _MOST_VALUES:
        raise UsageError(f"{where} is over the limit of {MOST_NESTING} levels or {_MOST_VALUES:,} values.")
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise UsageError(f"{where} starts a section that sets {repeated[0]!r} twice. Remove one.")
        children = [part for pair in node.value for part in pair]
    for child in children:
        _check_structure(path, child, depth + 1, counter)


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
        require(len(text) <= _MOST_BYTES, "config", str(path), f"be at most {_MOST_BYTES >> 20} MiB")
        if root := yaml.compose(text, yaml.SafeLoader):
            _check_structure(path, root, 0, itertools.count())
        contents = yaml.safe_load(text)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"config is {str(path)!r}, but that cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(contents, dict | None):
        raise UsageError(f"{path} must hold settings as `name: value` lines.")
    return contents or {}


def _converted(field: str, value: Any, kind: Any) -> Any:
    """Strictly, so that `true` is no number. What YAML has no way to say is read as it was meant."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    wanted = fault["type"].partition("_")[0]
    if wanted == "tuple":
        if isinstance(value, Mapping):
            value = [f"{name}={json.dumps(entry, default=str)}" for name, entry in value.items()]
        return _converted(field, tuple(value) if isinstance(value, list) else (value,), kind)
    if wanted == "literal":
        require_choice(field, fault["input"], re.findall("'(.*?)'", fault["ctx"]["expected"]))
    if wanted == "bool" and value in (0, 1):
        return bool(value)
    if wanted in ("int", "float") and isinstance(value, str | float):
        # YAML 1.1 reads 1e-6 and 1e3 as text.
        with contextlib.suppress(ValueError, OverflowError):
            if wanted == "float" or float(value) == int(float(value)):
                return float(value) if wanted == "float" else int(float(value))
    raise UsageError(f"{field} is {fault['input']!r:.80}, but must be {_TYPE_NAMES[wanted]}.")


def typed_settings(kind: type, values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """`values` as arguments for the dataclass `kind`. A recipe written out in full is registered."""
    hints = typing.get_type_hints(kind)
    names = [field.name for field in dataclasses.fields(kind)]
    settings = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in names:
            ours = _TRL_NAMES.get(name)
            nearest = suggestion(ours if ours in names else name, names)
            raise UsageError(f"{source} sets {key!r}, but there is no such setting.{nearest}")
        if name in settings:
            raise UsageError(f"{source} sets {name} twice. Remove one.")
        try:
            if name in _RECIPE_FIELDS and isinstance(value, Mapping):
                value = register_recipe(value).name
            hint = hints[name]
            if hint in (_TEXTS, _TEXTS | None) and value is not None:
                hint = tuple[str, ...] if isinstance(value, list | tuple) else str
            settings[name] = _converted(name, value, hint)
        except UsageError as error:
            raise UsageError(f"in {source}, {error}") from None
    return settings
