import math

import numpy as np
import pytest
import torch

from fp4rl.objectives import GapStatistics, LossSettings, Tokens, gap_statistics, loss_metrics
from fp4rl.objectives.drift import DriftWatch
from fp4rl.objectives.statistics import padded_tokens


def with_gaps(gaps, advantages=None):
    return padded_tokens(
        [np.asarray(row) - 20 for row in gaps], [np.full(len(row), -20.0) for row in gaps], advantages
    )


def test_three_tokens_by_hand_with_and_without_padding():
    plain = gap_statistics(padded_tokens([[-1, -1, -1]], [[-1, -0.5, -3]], [1.0]))
    assert [plain[name] for name in ("gap_mean_abs", "kl_k1", "kl_k3")] == pytest.approx(
        [0.8333, -0.5, 1.4985], abs=1e-4
    )
    padded = padded_tokens([[-1, -1, -1, math.nan]], [[-1, -0.5, -3, 7]], [1.0], [[True, True, True, False]])
    assert gap_statistics(padded) == pytest.approx(plain, nan_ok=True)


@pytest.mark.parametrize("seed", range(3))
def test_statistics_equal_plain_formulas_however_they_are_batched(seed):
    generator = np.random.default_rng(seed)
    gaps = [0.2 * generator.standard_t(4, generator.integers(1, 300)) for _ in range(60)]
    advantages, streamed = generator.normal(size=60), GapStatistics()
    for part in (slice(7), slice(7, 40), slice(40, None)):
        streamed.add(with_gaps(gaps[part], advantages[part]))
    d, a = np.concatenate(gaps), np.repeat(advantages, list(map(len, gaps)))
    per_length, sequence = (
        np.abs(a) / np.repeat(*[list(map(len, gaps))] * 2),
        np.exp([row.sum() for row in gaps]),
    )
    bad, good = (a < 0) & (d < 0), (a > 0) & (d > 0)
    exact = {
        "gap_max_abs": np.abs(d).max(),
        "ess_token": np.exp(d).sum() ** 2 / len(d) / np.exp(2 * d).sum(),
        "ess_sequence": sequence.sum() ** 2 / 60 / np.square(sequence).sum(),
        "region_bad_below": bad.mean(),
        "region_good_below": ((a > 0) & (d < 0)).mean(),
        "asymmetry": np.abs(a)[bad].sum() / a[good].sum(),
        "asymmetry_per_length": per_length[bad].sum() / per_length[good].sum(),
    }
    quantiles = {"gap_p05": (d, 0.05), "gap_p99": (d, 0.99), "gap_abs_p99": (np.abs(d), 0.99)}
    for found in (streamed.summary(), gap_statistics(with_gaps(gaps, advantages))):
        assert {name: found[name] for name in exact} == pytest.approx(exact)
        for name, (values, share) in quantiles.items():
            # Half of a histogram's bin.
            assert found[name] == pytest.approx(np.quantile(values, share, method="inverted_cdf"), rel=0.0026)


def test_a_tail_that_gathers_in_few_segments_is_seen():
    gaps = np.random.default_rng(0).normal(0, 0.1, (40, 640))
    spread = gap_statistics(with_gaps(gaps))
    gaps[:2] -= 1
    gathered = gap_statistics(with_gaps(gaps))
    assert spread["tail_concentration"] == pytest.approx(spread["tail_concentration_shuffled"], abs=0.02)
    assert gathered["tail_concentration"] > 0.9 > 0.2 > gathered["tail_concentration_shuffled"]


@pytest.mark.parametrize(
    ("size", "length", "median"),
    [(0.1142, 512, 0.005), (0.1142, 4096, 5e-19), (0.011, 512, 0.95), (0.011, 4096, 0.66)],
)
def test_sequence_weights_shrink_with_length_and_that_is_warned_of(size, length, median):
    deviation = size * math.sqrt(math.pi / 2)
    # Tokens come from the sampler, so the mean ratio is 1 and the mean gap is -variance/2.
    gaps = torch.randn(400, length, dtype=torch.float64) * deviation - deviation**2 / 2
    tokens = Tokens.of(gaps, torch.zeros_like(gaps), torch.ones(400), torch.ones_like(gaps))
    default, by_sequence = loss_metrics(tokens), loss_metrics(tokens, LossSettings(correction="sequence-tis"))
    # Four standard errors of the median of 400 sums, and the rounding of the stated figure.
    slack = 0.25 * deviation * math.sqrt(length) + 0.06
    assert math.log(default["sequence_weight_median"]) == pytest.approx(math.log(median), abs=slack)
    assert default["geometric_weight_median"] > 0.98 and default["ess_token"] > 0.97
    assert not DriftWatch().observe(default)
    assert ("lost_gradient" in DriftWatch().observe(by_sequence)) == (size > 0.1)


def warnings(tails, asymmetries):
    watch = DriftWatch()
    rows = (
        {"gap_p05": -tail, "asymmetry_per_length": ratio}
        for tail, ratio in zip(tails, asymmetries, strict=True)
    )
    return [(step, kind) for step, row in enumerate(rows, 1) for kind in watch.observe(row)]


@pytest.mark.parametrize("seed", range(5))
def test_drift_is_warned_of_once_and_noise_never(seed):
    tails, ratios = np.random.default_rng(seed).normal(1, 0.1, (2, 300))
    rise = np.where(np.arange(300) >= 100, 2.3, 1)
    assert warnings(tails, ratios) == warnings(0 * tails, math.nan * ratios) == []
    for kind, found in (
        ("tail", warnings(tails * rise, ratios)),
        ("asymmetry", warnings(tails, ratios * rise)),
    ):
        assert [name for _, name in found] == [kind] and 100 < found[0][0] <= 110


def test_a_harmless_tail_is_no_warning_and_one_that_hovers_is_not_repeated():
    steps, level = np.arange(300), np.ones(300)
    assert warnings(0.002 * np.where(steps >= 100, 5, 1), level) == []
    hovering = np.where(steps >= 100, 1.5 + 0.1 * np.sin(steps / 10), 1)
    assert len(warnings(0.2 * hovering, level)) == 1
    twice = np.where(steps // 60 % 2, 2, 1)
    assert len(warnings(0.2 * twice, level)) == 2
