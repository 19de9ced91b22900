"""fp4rl study"""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from fp4rl.cli.options import JsonFlag, check_writable, parse, write_json
from fp4rl.cli.terminal import follow, say, show_table
from fp4rl.cli.train import exit_status, step_line
from fp4rl.errors import UsageError
from fp4rl.experiments.study import Study, read_plan
from fp4rl.experiments.study.summary import table, write_summary
from fp4rl.runs.atomic import taking_turns


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag):
    """Run a file's arms over its seeds, skip those that are finished, and compare them."""

    file: tyro.conf.Positional[str | None] = None
    out: str | None = None
    """The study's folder, if not the file's."""
    model: str | None = None
    """The model that all arms start from, if not the file's."""
    data: str | None = None
    """The warm start's data, or without one the arms'."""
    arms: tuple[str, ...] = ()
    """Run only these arms now."""
    seeds: tuple[int, ...] = ()
    """Run only these seeds now."""
    merge: tuple[str, ...] = ()
    """Folders of the same study, whose results are copied in first."""
    train: bool = True
    """--no-train only compares what is finished."""
    keep_weights: bool = True
    """--no-keep-weights deletes each run's model and checkpoints once its result is stored."""


def _run(study: Study, arm: str, seed: int, keep_weights: bool) -> int:
    trainer = study.trainer(arm, seed)
    steps, folder = trainer.config.steps, trainer.folder
    say(f"Arm {arm}, seed {seed}", *trainer.describe())
    every = max(steps // 10, 1)
    done = trainer.progress.step
    follow(arm, trainer.run(), done, steps, lambda row: None if row["step"] % every else step_line(row))
    status = exit_status(trainer)
    # Its memory is needed for the evaluation.
    del trainer
    if not status:
        study.finish(arm, seed, folder, keep_weights)
    return status


def main(arguments: Sequence[str]) -> int:
    options = parse(Options, "study", arguments)
    if options.file is None:
        raise UsageError("no file is named. Run `fp4rl study FILE.yaml`.")
    check_writable("json", options.json, [options.file])
    study = Study(read_plan(options.file, options.out, options.model, options.data), say)
    study.merge(options.merge)
    pending = study.pending(options.arms, options.seeds) if options.train else []
    say(f"{len(study.results)} runs are finished, and {len(pending)} will be made now.")
    if pending and (warm_start := study.warm_start()):
        say(*warm_start.describe())
        follow("Warm start", warm_start.run(), 0, warm_start.config.steps)
        del warm_start
    for arm, seed in pending:
        if status := _run(study, arm, seed, options.keep_weights):
            return status
    if not study.results:
        raise UsageError(f"{study.plan.out} holds no results yet. Remove --no-train.")
    # Other processes may be running other arms in the same folder.
    with taking_turns(study.plan.out):
        summary = write_summary(Study(study.plan, lambda _: None))
    write_json(options.json, summary)
    show_table(*table(summary), f"Start {summary['start_hash']}, on {'; '.join(summary['hardware'])}")
    say(f"The table and the plots are in {study.plan.out}")
    return 0
