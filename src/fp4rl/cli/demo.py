"""fp4rl demo"""

from collections.abc import Sequence
from pathlib import Path

from fp4rl.cli.options import parse
from fp4rl.cli.report import write_page
from fp4rl.cli.terminal import say
from fp4rl.cli.train import exit_status, run_training
from fp4rl.cli.warmstart import run_warm_start
from fp4rl.diagnostics.report import runs_page
from fp4rl.experiments.demo import DemoConfig, reward_gain
from fp4rl.publishing import require_unused
from fp4rl.train import WarmStart


def main(arguments: Sequence[str]) -> int:
    demo = parse(DemoConfig, "demo", arguments)
    require_unused(Path(demo.out).expanduser())
    warm_start = demo.warm_start()
    training = demo.training()
    if status := run_warm_start(WarmStart(warm_start, say)):
        return status
    trainer, rows = run_training(training)
    if trainer.stop_signal is None:
        first, last = reward_gain(rows)
        gap = max(row["gap_max_abs"] for row in rows)
        say(f"Mean reward went from {first:.2f} in the first tenth of the steps to {last:.2f} in the last.")
        say(f"Largest gap: {gap:g}.")
        write_page(trainer.folder.path / "report.html", runs_page([trainer.folder.path]))
    return exit_status(trainer)
