import pytest
import torch

from fp4rl.backends.reference import ReferenceBackend
from tests.support.compare import BF16_ROUNDING, assert_same, relative_error

REFERENCE = ReferenceBackend()


@pytest.mark.parametrize("vocabulary", [19, 9001])
def test_scores_samples_and_gradient(hopper, device, vocabulary):
    logits = torch.randn(8, vocabulary).mul(3).bfloat16()
    logits[1, : vocabulary // 2] = -torch.inf
    logits[2, vocabulary // 3 :] = -torch.inf
    uniforms = torch.tensor([0.3, 0.0, 1 - 2.0**-53, 0.01, 0.5, 0.77, 0.9, 0.999], dtype=torch.float64)
    tokens, logprobs = hopper.sample(logits.to(device), uniforms.to(device), 0.7)
    assert logprobs.isfinite().all()
    assert_same(tokens[3:], REFERENCE.sample(logits, uniforms, 0.7)[0][3:])
    scores = hopper.score(logits.to(device), tokens, 0.7)
    assert_same(scores.logprobs, logprobs)
    expected = REFERENCE.score(logits, tokens.cpu(), 0.7)
    for ours, theirs in zip(scores, expected, strict=True):
        assert relative_error(ours, theirs) < 1e-5
    gradient = torch.randn(8)
    ours = hopper.logits_gradient(
        logits.clone().to(device), tokens, scores.log_normalizer, gradient.to(device), 0.7
    )
    theirs = REFERENCE.logits_gradient(logits, tokens.cpu(), expected.log_normalizer, gradient, 0.7)
    assert relative_error(ours, theirs) < BF16_ROUNDING


def test_temperature_applies_on_both_sides(hopper, device):
    for backend, place in ((hopper, device), (REFERENCE, "cpu")):
        logits = torch.tensor([[2.0, 1.0, 0.0]], device=place).bfloat16()
        tokens, logprobs = backend.sample(logits, torch.zeros(1, dtype=torch.float64, device=place), 0.5)
        assert tokens.item() == 0
        assert (
            logprobs.item()
            == backend.score(logits, tokens, 0.5).logprobs.item()
            == pytest.approx(-0.1429, abs=1e-4)
        )


def test_evenly_spaced_uniforms_reproduce_the_distribution():
    logits, draws = torch.randn(1, 11).bfloat16(), 10_000
    uniforms = (torch.arange(draws, dtype=torch.float64) + 0.5) / draws
    tokens, _ = REFERENCE.sample(logits.expand(draws, -1), uniforms, 0.8)
    frequencies = torch.bincount(tokens, minlength=11) / draws
    assert (frequencies - (logits[0].float() / 0.8).softmax(0)).abs().max() <= 1 / draws


def test_a_temperature_for_each_row_gives_the_bits_of_a_single_one(hopper, device):
    logits, uniforms = (
        (3 * torch.randn(3, 5000)).to(device, torch.bfloat16),
        torch.rand(3).double().to(device),
    )
    temperatures = torch.tensor([0.3, 1.0, 1.7], dtype=torch.float64, device=device)
    for backend in (hopper, ReferenceBackend()):
        tokens, logprobs = backend.sample(logits, uniforms, temperatures)
        scores = backend.score(logits, tokens, temperatures)
        for row, temperature in enumerate(temperatures.tolist()):
            alone = (
                *backend.sample(logits, uniforms, temperature),
                *backend.score(logits, tokens, temperature),
            )
            for ours, theirs in zip((tokens, logprobs, *scores), alone, strict=True):
                assert_same(ours[row], theirs[row])
