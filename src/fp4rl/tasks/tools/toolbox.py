"""What --tools and --environment name, loaded and checked."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fp4rl.arguments import Given
from fp4rl.errors import UsageError
from fp4rl.tasks.rewards.functions import load_functions
from fp4rl.tasks.tools.signatures import Signature
from fp4rl.tasks.tools.waiting import awaited
from fp4rl.tasks.user_code import Importer

NOT_TOOLS = ("reset", "get_reward", "respond")


class Sources(NamedTuple):
    tools: tuple[str, ...]
    environment: str | None
    rewards: tuple[str, ...]
    """All reward functions, which are no tools even if they lie in the tools' file."""
    environment_rewards: tuple[str, ...]
    """Those that read `environments`, and so must run beside one."""


class Toolbox:
    def __init__(self, sources: Sources, importer: Importer | None = None) -> None:
        self._importer = importer = importer or Importer()
        self._rewards = {name.rpartition(":")[::2] for name in sources.rewards}
        self.left_out: list[str] = []
        """Public functions of a tools' file that have no types."""
        self.functions: dict[str, Callable[..., Any]] = {}
        for name, function in (found for source in sources.tools for found in self._tools_of(source)):
            if self.functions.setdefault(name, function) is not function:
                raise UsageError(f"two tools are called {name}. Rename one.")
        self.signatures = {name: Signature(function, name) for name, function in self.functions.items()}
        self.factory = sources.environment and importer.callable("environment", sources.environment, "class")
        self.rewards = load_functions(sources.environment_rewards, awaited, importer)
        self.signatures_of: Callable[[type], dict[str, Signature]] = functools.cache(self._signatures_of)
        if isinstance(self.factory, type):
            # Now, so that no response's process has to.
            self.signatures_of(self.factory)

    def _tools_of(self, source: str) -> Iterator[tuple[str, Callable[..., Any]]]:
        if isinstance(source, Given) or (":" in source and not source.endswith(".py")):
            yield source.rpartition(":")[2], self._importer.callable("tools", source)
            return
        module, count = self._importer.module("tools", source, source), 0
        listed = getattr(module, "__all__", None)
        for name, value in vars(module).items():
            is_own = getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
            is_function = callable(value) and inspect.isfunction(inspect.unwrap(value))
            if (
                not is_function
                or not (name in listed if listed else is_own)
                or (source, name) in self._rewards
            ):
                continue
            if not value.__annotations__:
                self.left_out.append(name)
            elif not {"completions", "solution_str", "environments"} & value.__annotations__.keys():
                count += 1
                yield name, value
        if not count:
            raise UsageError(
                f"tools is {source!r}, but that defines no public function with types. Add type hints."
            )

    def _signatures_of(self, kind: type) -> dict[str, Signature]:
        """Of all tools, with an environment of this class."""
        if not callable(getattr(kind, "reset", None)):
            raise UsageError(f"the environment {kind.__name__} has no method reset(**row). Add one.")
        methods = {
            name: Signature(method, name, not isinstance(inspect.getattr_static(kind, name), staticmethod))
            for name, method in inspect.getmembers(kind, inspect.isfunction)
            if name not in NOT_TOOLS and not name.startswith("_")
        }
        if twice := methods.keys() & self.signatures.keys():
            raise UsageError(
                f"a tool and a method of {kind.__name__} are both called {min(twice)}. Rename one."
            )
        return self.signatures | methods
