"""A program's own code, called as a run goes on."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError


class Callback:
    """Override the methods that you need. Under torchrun, every rank calls them."""

    def on_start(self, trainer: Any) -> None:
        pass

    def on_step(self, trainer: Any, metrics: dict[str, Any]) -> None:
        """After the step's row has been written. `trainer.stop()` makes it the last."""

    def on_save(self, trainer: Any, checkpoint: Path) -> None:
        pass

    def on_end(self, trainer: Any) -> None:
        """After the last files have been written, also when a signal has stopped the run."""


class _EachStep(Callback):
    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        self._function = function

    def on_step(self, trainer: Any, metrics: dict[str, Any]) -> None:
        self._function(metrics)


CallbackLike = Callback | Callable[[dict[str, Any]], object]


def as_callbacks(given: CallbackLike | Iterable[CallbackLike]) -> list[Callback]:
    """A plain function gets each step's metrics."""
    listed = list(given) if isinstance(given, Iterable) else [given]
    for each in listed:
        if isinstance(each, type) or not (isinstance(each, Callback) or callable(each)):
            raise UsageError(
                f"a callback is {each!r:.80}, but must be an fp4rl.train.Callback object, or a function that takes a "
                "step's metrics."
            )
    return [each if isinstance(each, Callback) else _EachStep(each) for each in listed]
