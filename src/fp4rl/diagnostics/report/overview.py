"""The head of a report: each run's results, its settings and its warnings."""

from collections.abc import Iterator, Sequence

import numpy as np

from fp4rl.diagnostics.no_signal import no_signal_cause
from fp4rl.diagnostics.report.charts import known_values
from fp4rl.diagnostics.report.logged_run import LoggedRun, mean
from fp4rl.models.files.hub import holds_adapter
from fp4rl.tasks.data.fingerprints import set_names

_MAIN_SETTINGS = (
    "model",
    "data",
    "reward",
    "tools",
    "environment",
    "teacher",
    "lr",
    "loss",
    "correction",
    "hardware",
)
# These have a column of their own, or do not change what a run learns.
_NOT_COMPARED = (
    *("recipe", "recipes", "sampler_recipe", "exact", "steps", "out", "folder", "started", "versions"),
    *("data_fingerprint", "column_fingerprints", "sinks", "save_every", "save_rollouts", "keep_checkpoints"),
    *("eval_every", "layer_stats_every", "origin", "keep_best"),
)
_WARNINGS = {
    "tail": "the gap's lower tail has deepened",
    "asymmetry": "the asymmetry has risen",
    "lost_gradient": "the correction loses most of the gradient",
}


def _change(values: Sequence[float]) -> str:
    """From the first that is known to the last."""
    known = [f"{value:.3f}" for value in values if np.isfinite(value)]
    if len(known) > 1:
        return f"{known[0]} → {known[-1]}"
    return known[0] if known else ""


def _number(value: float) -> str:
    return f"{value:.3g}" if np.isfinite(value) else ""


def _tenths(run: LoggedRun, name: str) -> str:
    tenth = max(len(run.rows) // 10, 1)
    means = [mean(run.rows[:tenth], name)]
    if len(run.rows) > 1:
        means.append(mean(run.rows[-tenth:], name))
    return _change(means)


def _recipe(run: LoggedRun) -> str:
    config = run.config
    has_adapters = config.get("lora_rank") or any(map(holds_adapter, run.folder.checkpoints()))
    learner = f"{config.get('recipe')}{' with LoRA' if has_adapters else ''}"
    if config.get("sampler_recipe") not in (None, config.get("recipe")):
        return f"{learner}, sampler {config['sampler_recipe']}"
    return f"{learner}, {'exact' if config.get('exact') else 'not exact'}"


def _settings(runs: Sequence[LoggedRun], names: Sequence[str]) -> list[str]:
    """A line for each run, with paths no longer than it takes to tell them apart."""
    lines: list[list[str]] = [[] for _ in runs]
    for name in names:
        values = [run.config[name] for run in runs]
        texts = [list(map(str, value if isinstance(value, list) else [value])) for value in values]
        short = set_names([text for own in texts for text in own])
        for line, own in zip(lines, texts, strict=True):
            line.append(f"{name} {' '.join(short[text] for text in own) or 'none':.200}")
    return [" · ".join(line) for line in lines]


def _differing_settings(runs: Sequence[LoggedRun]) -> list[str]:
    """Of those that all have: an older run knows fewer."""
    return [
        name
        for name, value in runs[0].config.items()
        if name not in _NOT_COMPARED
        and all(name in run.config for run in runs)
        and any(run.config[name] != value for run in runs)
    ]


def shared_settings(runs: Sequence[LoggedRun]) -> str:
    first = runs[0].config
    names = [name for name in _MAIN_SETTINGS if all(run.config.get(name) == first.get(name) for run in runs)]
    return _settings(runs, [name for name in names if first.get(name)])[0]


def results_table(runs: Sequence[LoggedRun]) -> tuple[list[str], list[list[str]]]:
    """Headers and rows, without the columns that no run fills."""
    scores = [run.evaluations() for run in runs]
    columns = {
        "Run": [run.name for run in runs],
        "Reward": [_tenths(run, "reward") for run in runs],
        "Training loss": [_tenths(run, "loss") if run.is_warm_start else "" for run in runs],
        **{
            title: [_change(list(known_values(own.get(title, []), "score"))) for own in scores]
            for titles in scores
            for title in titles
        },
        "KL to the teacher": [_tenths(run, "kl_to_teacher") for run in runs],
        "Mean |gap|": [_number(mean(run.rows, "gap_mean_abs")) for run in runs],
        "Steps": [f"{run.rows[-1]['step']:,}" for run in runs],
        "Seconds a step": [_number(mean(run.rows, "time_step")) for run in runs],
        "Recipe": list(map(_recipe, runs)),
        "KL from BF16": [_number(mean(run.rows, "kl_from_bf16")) for run in runs],
        "Settings that differ": _settings(runs, _differing_settings(runs)),
    }
    filled = {header: cells for header, cells in columns.items() if any(cells)}
    return list(filled), [list(row) for row in zip(*filled.values(), strict=True)]


def failures(runs: Sequence[LoggedRun]) -> Iterator[str]:
    for run in runs:
        if cause := no_signal_cause(run.rows, run.config):
            yield f"{run.name} learned nothing, since no step had signal. {cause}"


def warnings(run: LoggedRun) -> Iterator[str]:
    for row in run.rows:
        for kind in row.get("warnings") or ():
            yield f"{run.name}: warning at step {row['step']}: {_WARNINGS.get(kind, kind)}."
    if skipped := run.rows[-1].get("skipped_steps"):
        yield f"{run.name}: an update was not finite, and was skipped, in {skipped:,} of its steps."


def gap_sentences(runs: Sequence[LoggedRun]) -> Iterator[str]:
    """A step whose log-probs were not finite has no gap, which is not a gap of 0."""
    sampling = [run for run in runs if not run.is_warm_start]
    unknown = {run.name: len(run.rows) - len(known_values(run.rows, "gap_max_abs")) for run in runs}
    if exact := [run.name for run in sampling if not run.has_gap and not unknown[run.name]]:
        where = "" if len(exact) == len(runs) else f" in {', '.join(exact)}"
        yield f"The gap is exactly 0 at every step{where}: learner and sampler agreed to the bit on every token."
    for run in sampling:
        if count := unknown[run.name]:
            rest = "" if run.has_gap or count == len(run.rows) else " In the others it is exactly 0."
            yield f"{run.name} has no finite gap in {count:,} of {len(run.rows):,} steps.{rest}"
