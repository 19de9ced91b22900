"""Flags and config files to settings. Flags win over the file, and the file over the defaults."""

import argparse
import contextlib
import dataclasses
import io
import json
import sys
import typing
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from fp4rl.cli.terminal import plain
from fp4rl.errors import UsageError

Settings = TypeVar("Settings")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigFlag:
    config: str | None = None
    """A YAML file of settings. Flags override it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class JsonFlag:
    json: str | None = None
    """Also write the results to this file."""


def peek(arguments: Sequence[str], flag: str) -> tuple[str | None, list[str]]:
    """A flag's value, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(flag, dest="value")
    try:
        found, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError(f"{error}.") from None
    return found.value, rest


def typed_names(arguments: Sequence[str]) -> list[str]:
    """The settings that the flags among `arguments` name, in order."""
    return [word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--")]


def _repeated_flags(kind: type, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """All values of each flag that takes a list and is given more than once, and the other arguments."""
    hints = typing.get_type_hints(kind)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    names = Counter(typed_names(arguments))
    for name in (name for name, count in names.items() if count > 1 and name in hints):
        flag = f"--{name.replace('_', '-')}"
        options = (hints[name], *typing.get_args(hints[name]))
        if listed := next((hint for hint in options if typing.get_origin(hint) is tuple), None):
            entry = kind_of_entry if (kind_of_entry := typing.get_args(listed)[0]) in (int, float) else str
            parser.add_argument(*{flag, f"--{name}"}, dest=name, action="extend", nargs="*", type=entry)
        else:
            warnings.warn(f"{flag} takes one value, so only the last counts", stacklevel=1)
    found, rest = parser.parse_known_args(arguments)
    return {name: tuple(values) for name, values in vars(found).items()}, rest


def _open_switches(hints: Mapping[str, Any]) -> dict[str, Any]:
    """A switch that may be left open is still typed as --name or --no-name."""
    return {name: tyro.conf.DisallowNone[hint] for name, hint in hints.items() if hint == bool | None}  # type: ignore[misc, valid-type]


def parse(
    kind: type[Settings], command: str, arguments: Sequence[str], defaults: Mapping[str, Any] | None = None
) -> Settings:
    # The checks run last, outside tyro: a flag may fix the file's mistake, and the message stays one line.
    switches = _open_switches(typing.get_type_hints(kind))
    members = {"__post_init__": lambda _: None, "__doc__": kind.__doc__, "__annotations__": switches}
    unchecked = type(kind.__name__, (kind,), members)
    gathered, arguments = _repeated_flags(kind, arguments)
    complaints = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaints):
            default = unchecked(**{**(defaults or {}), **gathered})
            return fields_for(
                kind, tyro.cli(unchecked, prog=f"fp4rl {command}", args=arguments, default=default)
            )
    finally:
        # tyro echoes what was typed.
        sys.stderr.write(plain(complaints.getvalue()))


def show_grouped_help(kind: type, command: str, groups: Mapping[str, Sequence[str]]) -> None:
    """Prints and exits. A flag stands in the first group that names it, and under `other` if none does."""
    hints = typing.get_type_hints(kind)
    left = dict(hints)
    parts: list[Any] = []
    for title, names in {**groups, "other": list(hints)}.items():
        shown = [name for name in names if left.pop(name, None)]
        # tyro draws a box for each nested dataclass, so each group is the whole with the other flags hidden.
        hidden = {name: tyro.conf.Suppress[hint] for name, hint in hints.items() if name not in shown}  # type: ignore[misc, valid-type]
        part: type = type(title, (kind,), {"__annotations__": _open_switches(hints) | hidden, "__doc__": " "})
        parts.append((title, dataclasses.dataclass(frozen=True, kw_only=True)(part), part()))
    whole = dataclasses.make_dataclass(command, parts, namespace={"__doc__": kind.__doc__})
    tyro.cli(whole, prog=f"fp4rl {command}", args=["--help"], config=(tyro.conf.OmitArgPrefixes,))


def file_settings(kind: type, arguments: Sequence[str]) -> dict[str, Any]:
    """The settings in the file that --config names, if it names one."""
    from fp4rl.train.settings_file import read_yaml, typed_settings

    path, _ = peek(arguments, "--config")
    return {} if path is None else typed_settings(kind, read_yaml(path), path)


def parse_with_file(kind: type[Settings], stored: type, command: str, arguments: Sequence[str]) -> Settings:
    """`stored` has the settings that the --config file may hold."""
    return parse(kind, command, arguments, file_settings(stored, arguments))


def fields_for(kind: type[Settings], options: object) -> Settings:
    """The library's settings out of a command's, which add flags of their own."""
    return kind(**{field.name: getattr(options, field.name) for field in dataclasses.fields(kind)})  # type: ignore[arg-type]


def write_json(path: str | None, contents: Mapping[str, Any]) -> None:
    from fp4rl.runs.atomic import write_atomically
    from fp4rl.runs.folder import json_line

    if path is not None:
        write_atomically(Path(path), json.dumps(json.loads(json_line(contents)), indent=2) + "\n")
