"""What goes on each page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from fp4rl.chat import Tokenizer
from fp4rl.diagnostics.diagnosis import Diagnosis, statistics_table
from fp4rl.diagnostics.evidence import Evidence
from fp4rl.diagnostics.logprob_files import read_rollouts
from fp4rl.diagnostics.report.charts import bar_chart, column
from fp4rl.diagnostics.report.conversations import conversations
from fp4rl.diagnostics.report.excerpts import excerpts, tokenizer_beside
from fp4rl.diagnostics.report.logged_run import LoggedRun, read_runs
from fp4rl.diagnostics.report.overview import (
    failures,
    gap_sentences,
    results_table,
    shared_settings,
    warnings,
)
from fp4rl.diagnostics.report.sections import REGION_LABELS, sections
from fp4rl.errors import UsageError, require
from fp4rl.plain_text import plain
from fp4rl.runs.folder import ROLLOUTS


def _render(template: str, **contents: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fp4rl.diagnostics.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return plain(environment.get_template(template).render(**contents))


def _worst_of_run(run: LoggedRun) -> dict[str, Any]:
    path = run.folder.path / ROLLOUTS
    section = {"name": run.name}
    if not path.exists():
        return section | {"note": "Train with --save-rollouts to see them."}
    try:
        worst = Evidence(read_rollouts(path, may_be_growing=True)).worst
    except UsageError as error:
        return section | {"note": str(error)}
    return section | {"excerpts": excerpts(worst, tokenizer_beside(path))}


def runs_page(folders: Sequence[str | Path]) -> str:
    require(len(folders) > 0, "folders", folders, "name a run")
    runs = read_runs(folders)
    headers, rows = results_table(runs)
    return _render(
        "runs.html",
        title="fp4rl report",
        runs=runs,
        headers=headers,
        rows=rows,
        settings=shared_settings(runs),
        notes=[*failures(runs), *(note for run in runs for note in warnings(run))],
        sentences=list(gap_sentences(runs)),
        sections=sections(runs),
        samples=[conversations(run) for run in runs if not run.is_warm_start],
        worst=[_worst_of_run(run) for run in runs if run.has_gap],
    )


def diagnosis_page(diagnosis: Diagnosis, tokenizer: Tokenizer | None = None) -> str:
    result = diagnosis.result
    charts = []
    for name, label in (("position", "From position"), ("probability", "From the sampler's probability")):
        rows = result[f"by_{name}"]
        starts = [f"{row['from']:g}" for row in rows]
        sizes = list(column(rows, "gap_mean_abs"))
        charts.append(bar_chart(f"Mean |gap| by {name}", label, starts, [sizes]))
    if diagnosis.evidence.has_advantages:
        shares = [result[name] for name in REGION_LABELS]
        charts.append(
            bar_chart("Share of tokens by advantage and gap", "", list(REGION_LABELS.values()), [shares])
        )
    found = excerpts(diagnosis.evidence.worst, tokenizer or tokenizer_beside(diagnosis.path))
    findings = [f"{finding['kind']}: {finding['message']}" for finding in result["findings"]]
    return _render(
        "diagnosis.html",
        title="fp4rl diagnosis",
        rows=statistics_table(result),
        notes=[result["verdict"], *findings, *result["notes"]],
        charts=charts if result["gap_max_abs"] else [],
        worst=[
            {"name": diagnosis.path, "excerpts": found, "note": "" if found else "None: no token differs."}
        ],
    )
