import math

import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.objectives import LossSettings, Totals, group_advantages, overlong_penalty, triage_loss


def segments(positions, length):
    return [
        [t for t in positions if t // length == index] for index in sorted({t // length for t in positions})
    ]


def plain_gate(gap, positions, advantage):
    weights = dict.fromkeys(positions, 1.0)
    for segment in segments(positions, 64) if advantage < 0 else []:
        mean = sum(gap[t] for t in segment) / len(segment)
        by_mean = 0.1 if mean < -1.5 else 0.3 if mean < -0.5 else 1
        by_tail = 1 - 0.9 * min(sum(gap[t] < -6 for t in segment) / 2, 1)
        weights |= {t: min(by_mean, by_tail) for t in segment if gap[t] < 0}
    return weights


def plain_loss(logprobs, sampled, advantages, mask, old, correction="triage"):
    """The formulas, one token at a time."""
    means, repairs, beta = [], [], math.sqrt(0.0005)
    for row, advantage in enumerate(advantages.tolist()):
        positions = mask[row].nonzero().flatten().tolist()
        gap = {t: float(old[row, t] - sampled[row, t]) for t in positions}
        weights = plain_gate(gap, positions, advantage if correction == "triage" else 0)
        total = 0
        for t in positions:
            ratio = (logprobs[row, t] - old[row, t]).exp()
            truncated = 1 if correction == "none" else min(math.exp(gap[t]), 2)
            total = total + weights[t] * truncated * max(
                -advantage * ratio, -advantage * ratio.clamp(0.8, 1.28)
            )
        means += [total / sum(weights.values())] if positions else []
        for segment in segments(positions, 128):
            depth = (-0.03 - (logprobs[row, segment] - sampled[row, segment]).mean()).clamp(min=0)
            repairs.append(beta**2 * ((1 + (depth / beta) ** 2).sqrt() - 1) * (advantage > 0))
    return sum(means) / len(means) + (correction == "triage") * 0.015 * sum(repairs) / len(repairs)


def random_batch():
    """With gaps that reach every branch of the gate and the repair."""
    sampled = -torch.rand(6, 200, dtype=torch.float64)
    gaps = 0.3 * torch.randn_like(sampled) + torch.tensor([0.1, -0.8, -2.0, 0.0]).repeat_interleave(64)[:200]
    gaps[:, 5], gaps[::2, 9] = -7, -8
    mask = (torch.arange(200) < torch.tensor([200, 130, 64, 200, 0, 3])[:, None]) & (torch.rand(6, 200) > 0.1)
    return (
        (sampled + gaps).requires_grad_(),
        sampled,
        torch.tensor([-1.0, 0.7, -0.3, 1.5, 1.0, 0.0]).double(),
        mask,
    )


@pytest.mark.parametrize("correction", ["triage", "tis", "none"])
@pytest.mark.parametrize("drift", [0, 0.3])
@pytest.mark.parametrize("seed", range(3))
def test_value_and_gradient_equal_a_plain_loop(correction, drift, seed):
    torch.manual_seed(seed)
    logprobs, *rest = random_batch()
    old = logprobs.detach() + drift * torch.randn_like(logprobs)
    loss, metrics = triage_loss(
        logprobs, *rest, old_logprobs=old if drift else None, settings=LossSettings(correction=correction)
    )
    expected = plain_loss(logprobs, *rest, old, correction)
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=1e-14)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, logprobs)[0] for value in (loss, expected)), rtol=1e-10, atol=1e-16
    )
    assert metrics["gate_share"] > 0 and metrics["repair_share"] > 0


@pytest.mark.parametrize("reduction", ["response", "token"])
def test_parts_with_shared_totals_add_up(reduction):
    batch, settings = random_batch(), LossSettings(reduction=reduction)
    parts = [
        triage_loss(*(t[rows] for t in batch), settings=settings, totals=Totals.of(batch[3]))[0]
        for rows in (slice(1), slice(1, 6))
    ]
    torch.testing.assert_close(sum(parts), triage_loss(*batch, settings=settings)[0])


def test_the_token_mean_weights_long_responses_more():
    zeros, mask = torch.zeros(2, 3), torch.tensor([[1, 1, 1], [1, 0, 0]])
    losses = [
        triage_loss(zeros, zeros, torch.tensor([1.0, -1.0]), mask, settings=LossSettings(reduction=r))[0]
        for r in ("response", "token")
    ]
    assert losses == [0, -0.5]


def test_nan_is_harmless_under_the_mask_and_named_outside_it():
    logprobs, sampled, advantages, mask = random_batch()
    loss, metrics = triage_loss(
        logprobs.masked_fill(~mask, math.nan), sampled.masked_fill(~mask, math.nan), advantages, mask
    )
    assert (loss, metrics) == triage_loss(logprobs, sampled, advantages, mask)
    assert torch.autograd.grad(loss, logprobs)[0].isfinite().all()
    sampled[1, 7], mask[1, 7] = math.nan, True
    with pytest.raises(UsageError, match=r"sampler_logprobs holds 1 NaN.*response 1, position 7"):
        triage_loss(logprobs, sampled, advantages, mask)
    with pytest.raises(UsageError, match="advantages has shape"):
        triage_loss(logprobs, sampled, advantages[:, None], mask)


def test_a_fully_masked_batch_has_a_zero_loss_and_gradient():
    logprobs, sampled, advantages, mask = random_batch()
    loss, metrics = triage_loss(logprobs, sampled, advantages, mask & False)
    assert metrics.pop("kept_weight") == 1
    assert loss == 0 and not any(metrics.values()) and not torch.autograd.grad(loss, logprobs)[0].any()


def test_advantages():
    rewards = torch.tensor([[1.0, 0.0, 0.0], [0.1, 0.1, 0.1], [2.0, math.nan, 0.0], [math.nan] * 3])
    expected = torch.tensor([[2 / 3, -1 / 3, -1 / 3], [0, 0, 0], [1, 0, -1], [0, 0, 0]])
    torch.testing.assert_close(group_advantages(rewards, scale=False), expected)
    torch.testing.assert_close(group_advantages(rewards)[0], expected[0] / (rewards[0].std() + 1e-6))
    assert not group_advantages(rewards)[1::2].any()


def test_the_length_penalty_falls_over_the_last_fifth():
    assert overlong_penalty(torch.tensor([1, 80, 90, 100]), 100).tolist() == [0, 0, -0.5, -1]
