"""What a file of log-probs says about its gap."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from fp4rl.diagnostics.evidence import Evidence
from fp4rl.diagnostics.export_gap import ExportGap, Rescored
from fp4rl.diagnostics.findings import LEAST_TOKENS, USUAL_GAP, Precision, find_causes, made_up
from fp4rl.diagnostics.logprob_files import LeftOut, read_rollouts, rollouts_file
from fp4rl.errors import UsageError, require_choice
from fp4rl.recipes import get_recipe
from fp4rl.runs import RunFolder
from fp4rl.runs.folder import ROLLOUTS

_LEAST_SEQUENCE_WEIGHT = 0.1
_NEED_ADVANTAGES = ("region_", "asymmetry", "gate_", "repair_")
_TITLES = {
    "responses": "Responses",
    "tokens": "Tokens",
    "gap_mean_abs": "Mean |gap|",
    "gap_abs_p99": "99% quantile of |gap|",
    "gap_max_abs": "Largest |gap|",
    **{f"gap_p{percent:02}": f"{percent}% quantile of the gap" for percent in (1, 5, 95, 99)},
    "deep_tail_share": "Share of tokens below -6",
    "kl_k1": "KL from sampler to learner, k1",
    "kl_k3": "KL from sampler to learner, k3",
    "ess_token": "Effective sample size, token weights",
    "ess_sequence": "Effective sample size, sequence weights",
    "sequence_weight_median": "Median sequence weight",
    "geometric_weight_median": "The same, normalized by length",
    "region_good_above": "Share with advantage > 0, gap > 0",
    "region_good_below": "Share with advantage > 0, gap < 0",
    "region_bad_above": "Share with advantage < 0, gap > 0",
    "region_bad_below": "Share with advantage < 0, gap < 0",
    "asymmetry": "Asymmetry: last region over first",
    "asymmetry_per_length": "The same, weighted by 1/length",
    "tail_concentration": "Tail tokens in the worst 5% of segments",
    "tail_concentration_shuffled": "The same, shuffled",
    "gate_share": "Share of tokens that TRIAGE would gate",
    "repair_share": "Share of segments that it would repair",
}


class Diagnosis(NamedTuple):
    path: Path
    result: dict[str, Any]
    evidence: Evidence


def _precision_of_run(path: Path) -> Precision:
    run = RunFolder(path.parent)
    if path.name != ROLLOUTS or not run.has_steps():
        return "unknown"
    try:
        config = run.read_config()
        recipes = {get_recipe(recipe) for recipe in config["recipes"].values()}
    except (UsageError, KeyError, AttributeError):
        return "unknown"
    if len(recipes) != 1:
        return "mixed"
    if config.get("exact"):
        return "exact"
    (recipe,) = recipes
    if recipe.activation.format == "nvfp4":
        return "w4a4"
    # A cache that the learner does not round adds about as much as 8-bit activations do.
    if recipe.activation.format != "bf16" or config.get("kv_cache") in ("fp8", "nvfp4"):
        return "w4a8"
    return "bf16" if recipe.weight.format == "bf16" else "w4a16"


def _verdict(result: dict[str, Any], precision: Precision) -> str:
    size = result["gap_mean_abs"]
    kinds = [finding["kind"] for finding in result["findings"]]
    if kinds[:1] == ["export"]:
        rest = "Something else looks wrong too" if kinds[1:] else "Nothing else looks wrong"
        return f"The mean |gap| is {size:.3g}, because the sampler computes in another recipe. {rest}."
    if kinds:
        return f"The mean |gap| is {size:.3g}, and something looks wrong."
    if not size:
        return "The gap is exactly 0. Unless the run was in exact mode, check that the two lists are not one."
    if result["tokens"] < LEAST_TOKENS:
        return f"The mean |gap| is {size:.3g}, but {result['tokens']} tokens are too few to judge it."
    fitting = next((name for name in ("bf16", "w4a8", "w4a4") if size <= USUAL_GAP[name]), "mixed")
    if precision != "unknown" or fitting == "bf16":
        scope = fitting if precision == "unknown" else precision
        return (
            f"The mean |gap| of {size:.3g} is within the usual range for {scope}, up to {USUAL_GAP[scope]:g}."
        )
    return (
        f"The mean |gap| of {size:.3g} is within the usual range for {fitting}, up to {USUAL_GAP[fitting]:g}. With "
        "more bits than that it is too large, and stale weights would look the same: --precision says which you use."
    )


def _notes(result: dict[str, Any], evidence: Evidence) -> list[str]:
    notes = [
        "For scale: BF16 on both sides gives about 0.01 to 0.03, and W4A4 0.05 to 0.4. Small models give more."
    ]
    if result["sequence_weight_median"] < _LEAST_SEQUENCE_WEIGHT:
        notes.append(
            f"The median sequence weight is {result['sequence_weight_median']:.2g}, so a sequence-level correction "
            "would lose most of the gradient. Use a token-level one."
        )
    if result["masks"]:
        notes.append(f"Tokens are left out by: {', '.join(result['masks'])}.")
    if not evidence.has_advantages:
        notes.append(
            "The file has no advantages, so the regions, the asymmetry and TRIAGE's gate are left out."
        )
    return notes


def diagnose(
    source: str | Path,
    fields: Sequence[str] = (),
    precision: Precision = "unknown",
    rescored: Sequence[Rescored] = (),
) -> Diagnosis:
    """`source` is a file or a run's folder, whose own settings then give the precision.

    `rescored` are copies of the file, which test whether its sampler serves an export.
    """
    require_choice("precision", precision, get_args(Precision))
    path = rollouts_file(source)
    own = _precision_of_run(path)
    left_out = LeftOut()
    evidence = Evidence(read_rollouts(path, fields, may_be_growing=own != "unknown", left_out=left_out))
    precision = own if precision == "unknown" else precision
    counts = {name: int(evidence.statistics.sums[name]) for name in ("responses", "tokens")}
    if left_out.placeholders and not counts["tokens"]:
        raise UsageError(f"{path} has no token left to judge. {made_up(left_out.placeholders).message}")
    if not counts["tokens"]:
        raise UsageError(f"{path} holds no tokens. Give a file with a row of log-probs for each response.")
    result: dict[str, Any] = {"precision": precision} | counts
    for name, value in evidence.statistics.summary().items():
        result[name] = value if evidence.has_advantages or not name.startswith(_NEED_ADVANTAGES) else math.nan
    result |= {"by_position": evidence.by_position(), "by_probability": evidence.by_probability()}
    result |= {"masks": list(left_out.masks), "placeholder_tokens": left_out.placeholders}
    notes = _notes(result, evidence)
    if rescored:
        export_gap = ExportGap(path, evidence, rescored, fields)
        findings = export_gap.findings(precision)
        notes += export_gap.notes()
        result["served"] = export_gap.table()
    else:
        findings = find_causes(evidence, precision)
    if left_out.placeholders:
        findings.insert(0, made_up(left_out.placeholders))
    findings.sort(key=lambda finding: finding.kind != "export")
    result["findings"] = [finding._asdict() for finding in findings]
    result |= {"verdict": _verdict(result, precision), "notes": notes}
    return Diagnosis(path, result, evidence)


def statistics_table(result: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (title, f"{value:,}" if isinstance(value, int) else f"{value:.5g}")
        for name, title in _TITLES.items()
        if not math.isnan(value := result[name])
    ]
