"""Optional copies of the metrics, for TensorBoard and W&B."""

import contextlib
import importlib.util
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from fp4rl.errors import UsageError, require_choice
from fp4rl.runs.atomic import write_atomically

SinkName = Literal["tensorboard", "wandb"]
Sink = Callable[[int, dict[str, float]], None]


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        require_choice("sinks", name, get_args(SinkName))
        if importlib.util.find_spec(name) is None:
            raise UsageError(f"sinks holds {name!r}, but that is not installed: pip install 'fp4rl[{name}]'.")


@contextlib.contextmanager
def _tensorboard(folder: Path, config: Mapping[str, Any], done: int) -> Iterator[Sink]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1) as writer:

        def send(step: int, numbers: dict[str, float]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)

        yield send


@contextlib.contextmanager
def _wandb(folder: Path, config: Mapping[str, Any], done: int) -> Iterator[Sink]:
    import wandb

    # Kept, so that a resumed run continues its W&B run.
    if not (folder / "wandb_id").exists():
        write_atomically(folder / "wandb_id", uuid.uuid4().hex)
    identity = (folder / "wandb_id").read_text().strip()
    try:
        run = wandb.init(
            dir=folder, name=folder.resolve().name, id=identity, resume="allow", config=dict(config)
        )
    except wandb.Error as error:
        raise UsageError(
            f"sinks holds 'wandb', but it did not start: {error} Or set WANDB_MODE=offline."
        ) from None
    with run:
        # W&B drops rows whose own step goes back, as it does after a crash.
        run.define_metric("*", step_metric="step")
        yield lambda _, numbers: run.log(numbers)


@contextlib.contextmanager
def open_sinks(
    names: Sequence[SinkName], folder: Path, config: Mapping[str, Any], done: int
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function that takes a row of metrics. `done` is the last step before these."""
    with contextlib.ExitStack() as stack:
        openers = {"tensorboard": _tensorboard, "wandb": _wandb}
        sinks = [stack.enter_context(openers[name](folder, config, done)) for name in dict.fromkeys(names)]

        def send(row: Mapping[str, Any]) -> None:
            numbers = {k: v for k, v in row.items() if isinstance(v, int | float) and math.isfinite(v)}
            for sink in sinks:
                sink(row["step"], numbers)

        yield send
