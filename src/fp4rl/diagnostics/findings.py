"""From the evidence to likely causes, in plain words. docs/diagnostics.md says how the thresholds were set."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from fp4rl.diagnostics.evidence import Evidence

Precision = Literal["unknown", "exact", "bf16", "w4a16", "w4a8", "w4a4", "mixed"]

USUAL_GAP: dict[str, float] = {
    "exact": 0.0,
    "bf16": 0.05,
    "w4a16": 0.06,
    "w4a8": 0.2,
    "w4a4": 0.55,
    "mixed": 0.9,
    "unknown": 0.55,
}
"""The most that a healthy mean |gap| reaches. It covers small models, whose gaps are the largest."""

LEAST_TOKENS = 200
_LEAST_RESPONSES = 4
# The least mean sharpness that counts, and how widely rounding alone scatters it.
_SHARPNESS_LIMITS = {"bf16": (0.05, 0.15), "w4a16": (0.05, 0.15), "w4a4": (0.2, 1.0), "mixed": (0.6, 1.3)}


class Finding(NamedTuple):
    kind: str
    message: str
    also_possible: tuple[str, ...] = ()
    """Causes that log-probs alone cannot tell from this one."""


def made_up(count: int) -> Finding:
    return Finding(
        "placeholders",
        f"{count:,} tokens have placeholders, not log-probs: runs of exact zeros, or values such as -9999. They are "
        "left out of the statistics. Tool output and padding need a mask. If all are zeros, the engine was not asked "
        "for log-probs, or was greedy.",
    )


def _shifted(evidence: Evidence) -> Finding | None:
    shift, sums = min(
        evidence.size_when_shifted.items(), key=lambda e: e[1].mean if e[1].count[0] else math.inf
    )
    size = evidence.size_by_position.mean
    if sums.count[0] < 20 or not sums.mean + 3 * sums.standard_error < 0.7 * size:
        return None
    return Finding(
        "shifted",
        f"The lists are out of step: the learner's log-prob at position t{shift:+d} matches the sampler's at t, which "
        f"lowers the mean |gap| from {size:.3g} to {sums.mean:.3g}. Look for an off-by-one between logits and labels.",
    )


def _top_p(evidence: Evidence) -> Finding | None:
    tokens = evidence.size_by_position.count.sum()
    certain = evidence.certain_in_sampler_only
    below = evidence.below / max(evidence.below + evidence.above, 1)
    if certain >= max(5, 0.005 * tokens):
        sign = f"the sampler gives {certain:,} tokens a probability of exactly 1 where the learner does not"
    elif evidence.below >= LEAST_TOKENS / 2 and below > 0.9:
        sign = f"the learner is below the sampler on {below:.0%} of the tokens that differ"
    else:
        return None
    return Finding(
        "top_p",
        f"The sampler seems to normalize over a cut set of tokens: {sign}. Log-probs alone cannot tell top-p from "
        "top-k or min-p. Switch them off, also in generation_config.json, or cut the learner's set too.",
        ("top_k", "min_p"),
    )


def _temperature(evidence: Evidence, precision: Precision) -> Finding | None:
    sharpness = evidence.sharpness
    least, noise = _SHARPNESS_LIMITS.get(precision, _SHARPNESS_LIMITS["w4a4"])
    if evidence.size_by_position.mean < USUAL_GAP["w4a16"]:
        least = _SHARPNESS_LIMITS["bf16"][0]
    if sharpness.count[0] < 20 or abs(sharpness.mean) < max(least, 4 * sharpness.standard_error):
        return None
    # A temperature sharpens every token. Other weights sharpen some and flatten others.
    if sharpness.deviation > math.hypot(0.8 * sharpness.mean, noise):
        return None
    sharper, flatter = ("sampler", "learner") if sharpness.mean > 0 else ("learner", "sampler")
    message = (
        f"The {sharper}'s distribution is sharper: on likely tokens, the {flatter} leaves "
        f"{math.exp(abs(sharpness.mean)):.2g} times as much probability to the others. Probably a temperature applies "
        "to one side only. Some servers report log-probs from before the temperature."
    )
    if precision not in ("unknown", "mixed"):
        return Finding("temperature", message)
    doubt = (
        f" Log-probs alone cannot tell that from a {flatter} with fewer bits or older weights. If the sampler serves "
        "an export, --model tests whether that is the cause."
    )
    return Finding("temperature", message + doubt, ("precision", "stale"))


def _at_edge(evidence: Evidence, place: Literal["first", "resumed", "last"]) -> Finding | None:
    """Compared with inner tokens of like probability, since unlikely tokens have larger gaps anywhere."""
    edge, inner = evidence.size_at[place], evidence.size_at["inner"]
    if edge.count.sum() < _LEAST_RESPONSES or inner.count.sum() < _LEAST_RESPONSES:
        return None
    expected = max(float(edge.count @ inner.means / edge.count.sum()), inner.mean)
    if edge.mean < max(3 * expected, expected + 0.05, expected + 3 * edge.standard_error):
        return None
    advice = {
        "first": "position 0. Look at the prompt's end (template, BOS, padding) and at the prefill's kernels",
        "resumed": "the first token after masked ones. Look at where the mask ends, and at whether the learner is "
        "given the very ids that the sampler saw between turns",
        "last": "the last position. Look at how EOS and truncated responses are scored",
    }
    message = f"The mean |gap| is {edge.mean:.3g} where {expected:.3g} is expected, at {advice[place]}."
    return Finding(f"{place}_token", message)


def _lagging(evidence: Evidence) -> Finding | None:
    behind = {lag: count for lag, count in evidence.lags.items() if lag > 0}
    if not behind:
        return None
    return Finding(
        "stale",
        f"{sum(behind.values()):,} responses came from weights up to {max(behind)} syncs old, by their weight_version. "
        "Unless training is meant to be asynchronous, the sync is not reaching the sampler.",
    )


def _growing(evidence: Evidence) -> Finding | None:
    steps = sorted(evidence.size_by_step)
    if len(steps) < 2:
        return None
    tenth = max(len(steps) // 10, 1)
    early = [evidence.size_by_step[step] for step in steps[:tenth]]
    late = [evidence.size_by_step[step] for step in steps[-tenth:]]
    before = math.exp(np.mean([sums.mean for sums in early]))
    after = math.exp(np.mean([sums.mean for sums in late]))
    error = math.hypot(*(sums.standard_error for sums in early + late)) / tenth
    if after < max(2 * before, before + 0.02) or math.log(after / before) < 4 * error:
        return None
    return Finding(
        "stale",
        f"A typical response's |gap| grows from {before:.3g} at step {steps[0]} to {after:.3g} at step {steps[-1]}, "
        "as when the sampler keeps old weights. Log-probs alone cannot tell that from a drift towards collapse: "
        "compare the two sides' weights, as `fp4rl align --sampler-model` does.",
        ("collapse",),
    )


def _too_large(evidence: Evidence, precision: Precision) -> Finding | None:
    sizes = evidence.size_by_position
    usual = USUAL_GAP[precision]
    if (sizes.count.sum() < LEAST_TOKENS and usual) or sizes.mean <= usual:
        return None
    scope = "W4A4 on both sides" if precision == "unknown" else precision
    return Finding(
        "stale",
        f"The mean |gap| is {sizes.mean:.3g}, above the {usual:g} that {scope} reaches when healthy, and follows no "
        "pattern. The sampler may hold stale weights. Log-probs alone cannot tell that from another precision on one "
        "side, or from other prompts: `fp4rl align` can.",
        ("precision", "prompt"),
    )


def _outliers(evidence: Evidence, precision: Precision) -> Finding | None:
    deep, tokens = evidence.statistics.sums["deep"], evidence.statistics.sums["tokens"]
    explains_the_gap = evidence.size_without_outliers.mean <= USUAL_GAP[precision]
    # Sharp distributions under 4-bit activations put up to 1% of healthy tokens there.
    most = 0.02 if USUAL_GAP[precision] >= USUAL_GAP["w4a4"] else 0.003
    if deep < max(5, most * tokens) or not explains_the_gap:
        return None
    return Finding(
        "outliers",
        f"{deep:,.0f} tokens have a gap below -6, far more than rounding makes. Read them with --report. Log-probs "
        "alone cannot tell re-tokenized text from tokens that were forced, or from flips between experts.",
        ("tokenization", "forced_tokens", "routing"),
    )


def _findings(evidence: Evidence, precision: Precision) -> Iterator[Finding | None]:
    yield _lagging(evidence)
    # Each of these distorts the signs of those after it, so only the first is reported.
    general = (
        _shifted(evidence) or _top_p(evidence) or _growing(evidence) or _temperature(evidence, precision)
    )
    is_shifted = general and general.kind == "shifted"
    edges = [] if is_shifted else [_at_edge(evidence, place) for place in ("first", "resumed", "last")]
    yield from (general, *edges)
    if not general and not any(edges):
        yield _outliers(evidence, precision) or _too_large(evidence, precision)


def find_causes(evidence: Evidence, precision: Precision = "unknown") -> list[Finding]:
    """At most one of each kind."""
    found: dict[str, Finding] = {}
    for finding in filter(None, _findings(evidence, precision)):
        found.setdefault(finding.kind, finding)
    return list(found.values())
