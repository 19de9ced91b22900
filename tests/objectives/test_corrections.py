import math

import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.objectives import LossSettings, Tokens, Totals, correction_weights, policy_loss
from fp4rl.objectives.triage import GateCalibration, Ramp, gate_weights

LENGTHS, ADVANTAGES = [70, 3, 150, 1, 40], [-1.0, 0.5, -0.3, 2.0, 0.0]
WEIGHTS = {
    "none": lambda ratio: 1.0,
    "tis": lambda ratio: min(ratio, 2),
    "icepop": lambda ratio: ratio if 0.5 <= ratio <= 5 else 0.0,
}


def batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(3, len(LENGTHS), max(LENGTHS), generator=generator, dtype=torch.float64)
    old = -noise[0].abs() - 3
    sampled = old + noise[1] + torch.tensor([0.9, 0.9, 0.0, -0.3, 0.0])[:, None]
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    return (old + 0.3 * noise[2]).requires_grad_(), sampled, torch.tensor(ADVANTAGES).double(), mask, old


def reduce_by_loop(token_loss, reduction):
    sums = [sum(token_loss(row, at) for at in range(length)) for row, length in enumerate(LENGTHS)]
    if reduction == "token":
        return sum(sums) / sum(LENGTHS)
    return sum(total / length for total, length in zip(sums, LENGTHS, strict=True)) / len(LENGTHS)


def assert_same_value_and_gradients(ours, theirs, *inputs):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs))


@pytest.mark.parametrize("reduction", ["response", "token"])
@pytest.mark.parametrize("correction", ["icepop", "sequence-mask", "sequence-tis", "geometric-tis"])
def test_weighted_corrections_equal_a_loop(correction, reduction):
    live, sampled, advantages, mask, old = batch()

    def weight(row, at):
        gaps = (old - sampled)[row, : LENGTHS[row]].tolist()
        return {
            "icepop": WEIGHTS["icepop"](math.exp(gaps[at])),
            "sequence-mask": 0.0 if ADVANTAGES[row] < 0 and -sum(gaps) / len(gaps) > 0.5 else 1.0,
            "sequence-tis": min(math.exp(sum(gaps)), 2),
            "geometric-tis": min(math.exp(sum(gaps) / len(gaps)), 2),
        }[correction]

    def token_loss(row, at):
        ratio = (live[row, at] - old[row, at]).exp()
        return weight(row, at) * max(-advantages[row] * ratio, -advantages[row] * ratio.clamp(0.8, 1.28))

    assert len({weight(row, 0) for row in range(len(LENGTHS))}) > 1
    tokens = Tokens.of(live, sampled, advantages, mask, old)
    ours = policy_loss(tokens, LossSettings(correction=correction, reduction=reduction))
    assert_same_value_and_gradients(ours, reduce_by_loop(token_loss, reduction), live)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_score_centering_equals_a_loop(kind):
    live, sampled, advantages, mask, _ = batch()
    top, sampler_top = torch.randn(2, *mask.shape, 6, dtype=torch.float64).log_softmax(-1)[..., :4]
    top, f = top.clone().requires_grad_(), WEIGHTS[kind]

    def token_loss(row, at):
        p, q = top[row, at].exp().tolist(), sampler_top[row, at].exp().tolist()
        kappa = max(1 - sum(q), 1e-6) / max(1 - sum(p), 1e-6)
        head = sum((q[v] * f(p[v] / q[v]) - kappa * f(1 / kappa) * p[v]) * top[row, at, v] for v in range(4))
        return -advantages[row] * (f((live[row, at] - sampled[row, at]).exp().item()) * live[row, at] - head)

    settings = LossSettings(correction="score-centering", centering_weight=kind)
    ours = policy_loss(Tokens.of(live, sampled, advantages, mask), settings, top_logprobs=(top, sampler_top))
    assert_same_value_and_gradients(ours, reduce_by_loop(token_loss, "response"), live, top)


def test_centering_over_the_whole_vocabulary_leaves_no_expected_score():
    logits = torch.randn(5, dtype=torch.float64, requires_grad=True)
    p, q = logits.log_softmax(0), (logits.detach() + torch.randn(5)).log_softmax(0)
    tokens = Tokens.of(p[:, None], q[:, None], q.exp(), torch.ones(5, 1))

    def expected_score(correction):
        heads = (p.expand(5, 1, 5), q.expand(5, 1, 5))
        loss = policy_loss(tokens, LossSettings(correction=correction), top_logprobs=heads)
        return torch.autograd.grad(loss, logits, retain_graph=True)[0].norm()

    assert expected_score("score-centering") < 1e-12 < 1e-3 < expected_score("none")


def test_the_kl_penalty_equals_a_loop():
    live, sampled, _, mask, reference = batch()

    def token_loss(row, at):
        difference = reference[row, at] - live[row, at]
        return 0.1 * (difference.exp() - difference - 1)

    tokens = Tokens.of(live, sampled, torch.zeros(len(LENGTHS)), mask)
    ours = policy_loss(tokens, LossSettings(kl_weight=0.1), Totals.of(mask), reference_logprobs=reference)
    assert_same_value_and_gradients(ours, reduce_by_loop(token_loss, "response"), live)


def segments_with_depths(depths):
    gaps = -torch.as_tensor(depths, dtype=torch.float32)[:, None].expand(-1, 64)
    return Tokens.of(gaps, torch.zeros_like(gaps), -torch.ones(len(gaps)), torch.ones_like(gaps))


def test_the_calibrated_gate_ramps_between_its_quantiles_and_freezes():
    depths, calibration = torch.rand(20, 500), GateCalibration()
    for update in depths:
        assert (gate_weights(segments_with_depths([5.0]), calibration.ramp(20)) == 1).all()
        calibration = calibration.observed(segments_with_depths(update), 20)
    ramp, ranked = calibration.ramp(20), sorted(depths.flatten().tolist())
    assert ranked[9898] <= ramp.start <= ranked[9901] and ranked[9988] <= ramp.end <= ranked[9991]
    assert calibration.observed(segments_with_depths([9.0]), 20).ramp(20) == ramp
    weights = gate_weights(segments_with_depths(depths.flatten()), ramp)[:, 0].tolist()
    by_loop = [
        1 - 0.9 * min(max((d - ramp.start) / (ramp.end - ramp.start), 0), 1)
        for d in depths.flatten().tolist()
    ]
    assert weights == pytest.approx(by_loop, abs=1e-4)
    assert 0 < sum(weight < 1 for weight in weights) <= 0.05 * len(weights)
    assert gate_weights(segments_with_depths([0.0, 0.1]), Ramp(0, 0))[:, 0].tolist() == pytest.approx(
        [1, 0.1]
    )


def test_token_weights_are_capped_at_two():
    tokens = Tokens.of(-torch.ones(1, 3), torch.tensor([[-1, -0.5, -3]]), torch.ones(1), torch.ones(1, 3))
    weights = correction_weights(tokens, LossSettings(correction="tis"))
    assert weights[0].tolist() == pytest.approx([1, 0.6065, 2], abs=1e-4)


@pytest.mark.parametrize(
    "settings", [{"correction": "score-centering"}, {"kl_weight": 1}, {"calibrate_gate": 20}]
)
def test_a_missing_input_is_refused(settings):
    with pytest.raises(UsageError):
        policy_loss(Tokens.of(*batch()), LossSettings(**settings))
