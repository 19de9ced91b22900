"""What --tools and --environment name, loaded and checked."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from fp4rl.arguments import Given
from fp4rl.errors import UsageError
from fp4rl.tasks.rewards.functions import load_functions
from fp4rl.tasks.tools.signatures import Signature
from fp4rl.tasks.user_code import Importer, awaited

ENVIRONMENT_COLUMN = "environment"
SOLE = ""
"""The name of an environment that is not one of several."""
NOT_TOOLS = ("reset", "get_reward", "respond")
# A function with one of these parameters is a reward.
_REWARD_PARAMETERS = {"completions", "solution_str", "environments"}


class Sources(NamedTuple):
    tools: tuple[str, ...]
    environment: str | None
    rewards: tuple[str, ...]
    """All reward functions, which are no tools even if they lie in the tools' file."""
    environment_rewards: tuple[str, ...]
    """Those that read `environments`, and so must run beside one."""


def _public_functions(module: ModuleType) -> dict[str, Callable[..., Any]]:
    """Those in its __all__, or else those that it defines itself."""
    listed = getattr(module, "__all__", None)
    functions = {}
    for name, value in vars(module).items():
        if listed:
            is_public = name in listed
        else:
            is_public = getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
        if is_public and callable(value) and inspect.isfunction(inspect.unwrap(value)):
            functions[name] = value
    return functions


def _factories(source: str, importer: Importer) -> dict[str, Callable[[], Any]]:
    found = importer.callable("environment", source, "class", may_be_mapping=True)
    if not isinstance(found, Mapping):
        return {SOLE: found}
    if not found or not all(isinstance(name, str) and name and callable(found[name]) for name in found):
        raise UsageError(f"environment is {source!r}, but a mapping must give a class for each of its names.")
    return dict(found)


class Toolbox:
    def __init__(self, sources: Sources, importer: Importer | None = None) -> None:
        self._importer = importer or Importer()
        self._rewards = sources.rewards
        self.left_out: list[str] = []
        """Public functions of a tools' file that have no types."""
        self.functions: dict[str, Callable[..., Any]] = {}
        for source in sources.tools:
            for name, function in self._tools_of(source).items():
                if name in self.functions and self.functions[name] is not function:
                    raise UsageError(f"two tools are called {name}. Rename one.")
                self.functions[name] = function
        self.signatures = {name: Signature(function, name) for name, function in self.functions.items()}
        self.factories = _factories(sources.environment, self._importer) if sources.environment else {}
        self.rewards = load_functions(sources.environment_rewards, awaited, self._importer)
        self.signatures_of: Callable[[type], dict[str, Signature]] = functools.cache(self._signatures_of)
        for factory in self.factories.values():
            if isinstance(factory, type):
                # Now, so that no response's process has to.
                self.signatures_of(factory)

    def _tools_of(self, source: str) -> dict[str, Callable[..., Any]]:
        names_one_function = isinstance(source, Given) or (":" in source and not source.endswith(".py"))
        if names_one_function:
            return {source.rpartition(":")[2]: self._importer.callable("tools", source)}
        module = self._importer.module("tools", source, source)
        tools = {}
        for name, function in _public_functions(module).items():
            if f"{source}:{name}" in self._rewards:
                continue
            if not function.__annotations__:
                self.left_out.append(name)
            elif _REWARD_PARAMETERS.isdisjoint(function.__annotations__):
                tools[name] = function
        if not tools:
            raise UsageError(
                f"tools is {source!r}, but that defines no public function with types. Add type hints."
            )
        return tools

    def _signatures_of(self, kind: type) -> dict[str, Signature]:
        """Of all tools, with an environment of this class."""
        if not callable(getattr(kind, "reset", None)):
            raise UsageError(f"the environment {kind.__name__} has no method reset(**row). Add one.")
        methods = {}
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name not in NOT_TOOLS and not name.startswith("_"):
                is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
                methods[name] = Signature(method, name, is_method=not is_static)
        if twice := methods.keys() & self.signatures.keys():
            raise UsageError(
                f"a tool and a method of {kind.__name__} are both called {min(twice)}. Rename one."
            )
        return self.signatures | methods
