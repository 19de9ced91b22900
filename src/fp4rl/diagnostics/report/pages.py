"""What goes on each page."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from fp4rl.diagnostics.diagnosis import Diagnosis, statistics_table
from fp4rl.diagnostics.evidence import Evidence
from fp4rl.diagnostics.logprob_files import read_rollouts
from fp4rl.diagnostics.report.charts import Rows, bar_chart, colour, column, line_chart
from fp4rl.diagnostics.report.excerpts import excerpts, tokenizer_beside
from fp4rl.errors import UsageError
from fp4rl.models import Tokenizer
from fp4rl.models.finding import holds_adapter
from fp4rl.objectives.statistics import REGIONS
from fp4rl.runs import RunFolder
from fp4rl.runs.folder import METRICS, PHASES, ROLLOUTS

_REGION_LABELS = dict(
    zip((f"region_{r}" for r in REGIONS), ("A>0, d>0", "A>0, d<0", "A<0, d>0", "A<0, d<0"), strict=True)
)
_HEADERS = (
    "Run",
    "Learner",
    "Sampler",
    "Exact",
    "Correction",
    "Steps",
    "Reward",
    "Mean |gap|",
    "s a step",
    "Hardware",
)


def _render(**contents: Any) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    # A lone surrogate in a user's text cannot be written as UTF-8.
    return environment.from_string(source).render(**contents).encode(errors="backslashreplace").decode()


def _mean(rows: Rows, name: str) -> float:
    values = column(rows, name)
    return float(np.nanmean(values)) if np.isfinite(values).any() else np.nan


def _overview(run: RunFolder, rows: Rows) -> list[object]:
    config, tenth = run.read_config(), max(len(rows) // 10, 1)
    adapters = " with LoRA" if config.get("lora_rank") or any(map(holds_adapter, run.checkpoints())) else ""
    return [
        *(
            run.path,
            f"{config.get('recipe')}{adapters}",
            config.get("sampler_recipe") or config.get("recipe"),
        ),
        *("yes" if config.get("exact") else "no", config.get("correction"), len(rows)),
        f"{_mean(rows[:tenth], 'reward'):.3f} → {_mean(rows[-tenth:], 'reward'):.3f}",
        *(f"{_mean(rows, 'gap_mean_abs'):.3g}", f"{_mean(rows, 'time_step'):.3g}", config.get("hardware")),
    ]


def _run_charts(logs: Sequence[Rows]) -> list[Markup]:
    times = [[_mean(rows, f"time_{phase}") for phase in PHASES] for rows in logs]
    return [
        line_chart("Reward by step", logs, {"reward": ""}),
        line_chart("Reward by time", logs, {"reward": ""}, by_time=True),
        line_chart("Mean |gap|", logs, {"gap_mean_abs": ""}),
        line_chart(
            "The gap's tails", logs, {"gap_p05": "5%", "gap_p01": "1%", "gap_p95": "95%", "gap_p99": "99%"}
        ),
        line_chart("Share of tokens by advantage and gap", logs, _REGION_LABELS),
        line_chart("Asymmetry", logs, {"asymmetry_per_length": "per length", "asymmetry": "plain"}),
        line_chart("Share of tokens that the gate damps", logs, {"gate_share": ""}),
        line_chart("Entropy", logs, {"entropy": ""}),
        line_chart("Gradient norm", logs, {"grad_norm": ""}),
        line_chart("Response length", logs, {"response_length": ""}),
        line_chart("Share of FP4 codes changed by a sync", logs, {"codes_changed_share": ""}),
        bar_chart("Seconds a step, by phase", "", PHASES, times),
    ]


def _worst_of_run(run: RunFolder, rows: Rows) -> dict[str, Any]:
    path, section = run.path / ROLLOUTS, {"name": run.path}
    if not column(rows, "gap_max_abs").any():
        return section | {"note": "None: learner and sampler agreed to the bit on every token."}
    if not path.exists():
        return section | {"note": "Train with --save-rollouts to see them."}
    try:
        worst = Evidence(read_rollouts(path, may_be_growing=True)).worst
    except UsageError as error:
        return section | {"note": str(error)}
    return section | {"excerpts": excerpts(worst, tokenizer_beside(path))}


def runs_page(folders: Sequence[str | Path]) -> str:
    runs = [RunFolder(folder) for folder in folders]
    logs = [list(run.rows(METRICS)) if run.path.is_dir() else [] for run in runs]
    for run, rows in zip(runs, logs, strict=True):
        if not rows:
            raise UsageError(f"{run.path} holds no {METRICS} with a step in it. Name a run's folder.")
    return _render(
        title="fp4rl report",
        headers=_HEADERS,
        rows=[_overview(run, rows) for run, rows in zip(runs, logs, strict=True)],
        colours=[colour(index) for index in range(len(runs))],
        notes=[
            f"{run.path}: warning at step {row.get('step')}: {row['warnings']}"
            for run, rows in zip(runs, logs, strict=True)
            for row in rows
            if row.get("warnings")
        ],
        caption="Reward is the first tenth of the steps against the last. Lines are trailing means over a tenth.",
        charts=_run_charts(logs),
        worst=list(map(_worst_of_run, runs, logs)),
    )


def diagnosis_page(diagnosis: Diagnosis, tokenizer: Tokenizer | None = None) -> str:
    result = diagnosis.result
    charts = []
    for name, label in (("position", "From position"), ("probability", "From the sampler's probability")):
        rows = result[f"by_{name}"]
        starts, sizes = [f"{row['from']:g}" for row in rows], list(column(rows, "gap_mean_abs"))
        charts.append(bar_chart(f"Mean |gap| by {name}", label, starts, [sizes]))
    if diagnosis.evidence.has_advantages:
        shares = [result[name] for name in _REGION_LABELS]
        charts.append(
            bar_chart("Share of tokens by advantage and gap", "", list(_REGION_LABELS.values()), [shares])
        )
    found = excerpts(diagnosis.evidence.worst, tokenizer or tokenizer_beside(diagnosis.path))
    findings = [f"{finding['kind']}: {finding['message']}" for finding in result["findings"]]
    return _render(
        title="fp4rl diagnosis",
        headers=("Statistic", "Value"),
        rows=statistics_table(result),
        notes=[result["verdict"], *findings, *result["notes"]],
        charts=charts,
        worst=[
            {"name": diagnosis.path, "excerpts": found, "note": "" if found else "None: no token differs."}
        ],
    )
