"""--epochs, which runs and warm starts turn into steps. They store those alone, and so resume with either flag."""

import math
from collections.abc import Callable
from fractions import Fraction

from fp4rl.errors import require

LENGTHS = {"steps", "epochs"}
"""One setting in two forms, so either replaces a default for the other."""


def check_epochs(epochs: float | None, has_own_steps: bool) -> None:
    if epochs is not None:
        require(0 < epochs < math.inf, "epochs", epochs, "be above 0")
        require(not has_own_steps, "epochs", epochs, "be left out beside --steps")


def steps_of_epochs(epochs: float, rows: int, rows_per_step: int, notify: Callable[[str], None]) -> int:
    # As it was typed: in floating point, 1.1 times 100 is above 110.
    steps = math.ceil(Fraction(str(epochs)) * rows / rows_per_step)
    notify(f"--epochs {epochs:g} over {rows:,} rows is --steps {steps}.")
    return steps
