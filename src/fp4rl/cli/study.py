"""fp4rl study"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tyro

from fp4rl.cli.options import JsonFlag, parse, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.prepare import run_preparation
from fp4rl.cli.terminal import follow, say, show_table
from fp4rl.cli.train import exit_status, step_line
from fp4rl.cli.warmstart import run_warm_start
from fp4rl.errors import UsageError, require_setting
from fp4rl.experiments.bench.timing import release_memory
from fp4rl.experiments.study import Study, read_plan
from fp4rl.experiments.study.sharing import Card
from fp4rl.experiments.study.summary import write_summary
from fp4rl.experiments.study.tables import tables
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
    eval_data: tuple[str, ...] = ()
    """The problems that the final models are evaluated on, if not the file's."""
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
    card_share: float = 1.0
    """The share of the card's memory to use, when other processes run other arms in this folder on the same card."""


def _prepare(study: Study, arm: str) -> int:
    if (preparation := study.preparation(arm)) is None:
        return 0
    say(f"Preparing the start of arm {arm}")
    return run_preparation(preparation)


def _run(study: Study, card: Card, arm: str, seed: int, keep_weights: bool) -> int:
    with card.turn(alone=study.lacks_preparation(arm)):
        if status := _prepare(study, arm):
            return status
    release_memory()
    if arm in study.plan.untrained:
        say(f"Arm {arm}, seed {seed}: evaluating its start")
        with card.turn():
            study.evaluate_start(arm, seed)
        return 0
    with card.turn(alone=study.plan.arms[arm].prepare != "none"):
        trainer = study.trainer(arm, seed)
    steps = trainer.config.steps
    folder = trainer.folder
    say(f"Arm {arm}, seed {seed}", *trainer.describe())
    masters = trainer.policy.model
    done = trainer.progress.step

    def line(row: dict[str, Any]) -> str | None:
        return None if row["step"] % max(steps // 10, 1) else step_line(row)

    follow(arm, card.steps(trainer.run(save_result=keep_weights), done, steps), done, steps, line)
    # An arm that learned nothing is a result like any other.
    status = 0 if trainer.stop_signal is None else exit_status(trainer)
    # The optimizer's memory is needed for the evaluation.
    del trainer
    release_memory()
    if not status:
        with card.turn():
            study.finish(arm, seed, folder, keep_weights, masters, card.was_shared, card.timed_steps)
    return status


def main(arguments: Sequence[str]) -> int:
    options = parse(Options, "study", arguments)
    if options.file is None:
        raise UsageError("no file is named. Run `fp4rl study FILE.yaml`.")
    require_setting(options, "card_share", 0 < options.card_share <= 1, "be above 0 and at most 1")
    plan = read_plan(options.file, options.out, options.model, options.data, options.eval_data, options.merge)
    settings = [*plan.arms.values(), *plan.preparations.values(), *filter(None, [plan.warm_start])]
    check_writable(replace(options, out=str(plan.out)), "json", inputs=settings)
    study = Study(plan, say)
    study.require_writable()
    study.merge(options.merge, downloads=options.train)
    pending = study.pending(options.arms, options.seeds) if options.train else []
    say(f"{len(study.results)} runs are finished, and {len(pending)} will be made now.")
    if pending and (warm_start := study.warm_start()):
        if status := run_warm_start(warm_start):
            return status
        del warm_start
    for arm, seed in pending:
        release_memory()
        card = Card(options.card_share, study.plan.arms[arm].hardware()[0], study.plan.out)
        if status := _run(study, card, arm, seed, options.keep_weights):
            return status
    if not study.results:
        raise UsageError(f"{study.plan.out} holds no results yet. Remove --no-train.")
    # Other processes may be running other arms in the same folder.
    with taking_turns(study.plan.out):
        summary = write_summary(Study(study.plan, lambda _: None))
    write_json(options.json, summary)
    say("", f"Start {summary['start_hash']}, on {'; '.join(summary['hardware'])}")
    for title, (headers, lines) in tables(summary).items():
        show_table(headers, lines, title)
    say(f"The table and the plots are in {study.plan.out}")
    return 0
