"""Which metrics a report shows: one that moves is a chart, and one that does not is a number."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from markupsafe import Markup

from fp4rl.diagnostics.report.charts import Rows, bar_chart, known_values, line_chart
from fp4rl.diagnostics.report.logged_run import LoggedRun, mean
from fp4rl.objectives.statistics import REGIONS
from fp4rl.runs.folder import PHASES

REGION_LABELS = dict(
    zip((f"region_{r}" for r in REGIONS), ("A>0, d>0", "A>0, d<0", "A<0, d>0", "A<0, d<0"), strict=True)
)

Curves = dict[str, str | dict[str, str]]
"""Under each title a metric, or several with their labels."""

_DIALOGUE: Curves = {
    "Turns and calls a response": {"turns": "turns", "tool_calls": "tool calls"},
    "Faults a response": {
        "tool_errors": "errors",
        "tool_timeouts": "timeouts",
        "malformed_calls": "malformed",
        "tool_results_cut": "results cut",
    },
    "Inserted tokens a response": "inserted_tokens",
}
_GAP: Curves = {
    "Mean |gap|": "gap_mean_abs",
    "The gap's quantiles": {"gap_p05": "5%", "gap_p01": "1%", "gap_p95": "95%", "gap_p99": "99%"},
    "Share of tokens by advantage and gap": REGION_LABELS,
    "Asymmetry": {"asymmetry_per_length": "per length", "asymmetry": "plain"},
    "Share of tokens under TRIAGE's gate": "gate_share",
    "Token weight that the correction keeps": "kept_weight",
    "Share of routing choices that flip": "routing_flip_rate",
}
_UPDATES: Curves = {
    "Response length": "response_length",
    "Share of responses": {"truncated_share": "cut off", "answer_missing_share": "without an answer"},
    "Groups whose rewards differ": "groups_with_signal",
    "Solved prompts that sat out": "prompts_skipped",
    "Entropy": "entropy",
    "KL to the start": "kl_to_start",
    "Gradient norm": "grad_norm",
    "Share of FP4 codes changed by a sync": "codes_changed_share",
}


@dataclass
class Section:
    title: str
    runs: Sequence[LoggedRun]
    charts: list[Markup] = field(default_factory=list)
    shown: set[str] = field(default_factory=set)
    """The names of the runs that have any of its metrics."""
    constants: dict[str, list[tuple[str | None, str]]] = field(default_factory=dict)
    """Under each title its values, each with its run's colour unless all runs share it."""

    def add(self, curves: Curves, logs: Sequence[Rows] | None = None, smooth: bool = True) -> None:
        """`logs` stand in for the runs' rows."""
        logs = [run.rows for run in self.runs] if logs is None else logs
        for title, metrics in curves.items():
            moving = {}
            for name, label in ({metrics: ""} if isinstance(metrics, str) else metrics).items():
                self.shown |= {
                    r.name for r, rows in zip(self.runs, logs, strict=True) if len(known_values(rows, name))
                }
                if _moves(logs, name):
                    moving[name] = label
                else:
                    self._add_constant(
                        f"{title}, {label}" if label else title.removesuffix(" by step"), logs, name
                    )
            if moving:
                self.charts.append(line_chart(title, logs, moving, smooth=smooth))

    def _add_constant(self, title: str, logs: Sequence[Rows], name: str) -> None:
        values: list[tuple[str | None, str]] = [
            (run.colour, f"{value:.4g}")
            for run, rows in zip(self.runs, logs, strict=True)
            for value in known_values(rows, name)[:1]
        ]
        if values:
            is_shared = len(values) == len(logs) and len({text for _, text in values}) == 1
            self.constants[title] = [(None, values[0][1])] if is_shared else values


def _moves(logs: Sequence[Rows], name: str) -> bool:
    return any(len(set(known_values(rows, name))) > 1 for rows in logs)


def _learning(runs: Sequence[LoggedRun]) -> Section:
    section = Section("Learning", runs)
    logs = [run.rows for run in runs]
    section.add({"Reward by step": "reward"})
    section.add({"Training loss by step": "loss"}, [run.rows if run.is_warm_start else [] for run in runs])
    scores = [run.evaluations() for run in runs]
    for title in dict.fromkeys(title for own in scores for title in own):
        section.add({title: "score"}, [own.get(title, []) for own in scores], smooth=False)
    section.add(
        {f"Reward from {name}": f"rewards/{name}" for r in runs for name in r.names_after("rewards/")}
    )
    section.add(
        {
            f"Reward on {name}": f"source_reward/{name}"
            for r in runs
            for name in r.names_after("source_reward/")
        }
    )
    section.add({f"Logged: {name}": f"reward_{name}" for r in runs for name in r.names_after("reward_")})
    section.add({"KL to the teacher": "kl_to_teacher"})
    # Alone, a run's curve by time only repeats that by step.
    if len(runs) > 1 and _moves(logs, "reward"):
        section.charts.append(line_chart("Reward by time", logs, {"reward": ""}, by_time=True))
    return section


def _section(
    title: str, runs: Sequence[LoggedRun], curves: Curves, logs: Sequence[Rows] | None = None
) -> Section:
    section = Section(title, runs)
    section.add(curves, logs)
    return section


def sections(runs: Sequence[LoggedRun]) -> dict[str, Section]:
    gap = _section("The gap", runs, _GAP, [run.rows if run.has_gap else [] for run in runs])
    updates = _section(
        "Updates" if all(r.is_warm_start for r in runs) else "Responses and updates", runs, _UPDATES
    )
    if any(len(known_values(run.rows, f"time_{phase}")) for run in runs for phase in PHASES):
        times = [[mean(run.rows, f"time_{phase}") for phase in PHASES] for run in runs]
        updates.charts.append(bar_chart("Seconds a step, by phase", "", PHASES, times))
    dialogue = _section("Turns and tools", runs, _DIALOGUE)
    return {"learning": _learning(runs), "dialogue": dialogue, "gap": gap, "updates": updates}
