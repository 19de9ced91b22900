"""The drafter that a sampler fits. On a CPU these tests give it one, which the product never does."""

import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.models.files.drafter import DRAFTER_FILE
from fp4rl.policy import Policy
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.sampler.drafts import drafter, fitting
from tests.support.drafts import force_drafts
from tests.support.models import random_decoder
from tests.support.responses import transcripts


@pytest.fixture(autouse=True)
def _small_and_eager(monkeypatch):
    monkeypatch.setattr("fp4rl.sampler.drafts.speculator.has_room_for_drafter", lambda _: True)
    monkeypatch.setattr("fp4rl.sampler.drafts.planning.Planner.pay_for_update", lambda _: True)
    monkeypatch.setattr("fp4rl.sampler.sampler._WORKING_BYTES", 1 << 20)
    monkeypatch.setattr(fitting, "EXAMPLES", 32)
    monkeypatch.setattr(fitting, "_RATE", 5e-3)


def drafter_of(sampler):
    return sampler.runner.speculator.drafter


def test_it_learns_what_cannot_be_copied_and_changes_nothing_else(device):
    # With weights this small a token follows from the last alone. Each prompt is a group of its own.
    model = random_decoder("bf16", device=device, vocab_size=32, num_hidden_layers=1).randomize(
        0, deviation=0.002
    )
    model.norm.weight.detach().fill_(300)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    requests, sampling = (
        group_requests([(token,) for token in range(32)], 1, 0, 0),
        Sampling(9, temperature=0),
    )
    expected = transcripts(Sampler(model, speculate="off").generate(requests, sampling))
    sampler, copier = Sampler(model), Sampler(model, speculate="copy")
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        sampler.generate(requests, Sampling(33))
    assert drafter_of(sampler).updates > 25
    assert torch.equal(torch.get_rng_state(), random_state)
    for each in (sampler, copier):
        each.runner.burst_steps = 1
        force_drafts(each)
        assert transcripts(each.generate(requests, sampling)) == expected
    assert sampler.tokens_per_pass > copier.tokens_per_pass + 0.3
    assert all(torch.equal(weights[name], tensor) for name, tensor in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_it_expects_little_of_random_text_whose_tokens_are_mostly_rare(device, monkeypatch):
    monkeypatch.setattr(drafter, "COLUMNS", 8)
    model = random_decoder("bf16", device=device, vocab_size=256, num_hidden_layers=1)
    sampler = Sampler(model)
    sampler.generate(group_requests([(3,)], 32, 0, 0), Sampling(33, temperature=100))
    assert drafter_of(sampler).updates > 25
    first_chances = sampler.runner.speculator.drafts(32).chances[:, 0]
    # No guess is right more than once in about 256 tokens.
    assert first_chances.mean() < 0.1


def test_a_drafter_of_nan_changes_no_token(device):
    model = random_decoder("bf16", device=device)
    requests, sampler = group_requests([(3, 4)], 4, 0, 0), Sampler(model)
    drafter_of(sampler).flat.fill_(torch.nan)
    force_drafts(sampler)
    expected = Sampler(model, speculate="off").generate(requests, Sampling(10))
    assert transcripts(sampler.generate(requests, Sampling(10))) == transcripts(expected)


def test_it_travels_with_a_saved_policy_and_may_be_deleted(tiny_model, tmp_path):
    policy = Policy(tiny_model, device="cpu", recipe="bf16")
    policy.stop_ids = ()
    policy.sample(["1+2="], 8, max_new_tokens=20)
    fitted = drafter_of(policy.sampler)
    assert fitted.updates
    policy.save(tmp_path / "saved", optimizer=True)
    loaded = drafter_of(Policy(tiny_model, device="cpu", resume=tmp_path / "saved").sampler)
    assert loaded.updates == fitted.updates
    assert all(torch.equal(loaded.state()[name], tensor) for name, tensor in fitted.state().items())

    path = tmp_path / "saved" / DRAFTER_FILE
    other = random_decoder("bf16")
    other.drafter_file = path
    with pytest.raises(UsageError, match=r"belongs to another model\. Delete"):
        Sampler(other)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"damaged.*Delete the file"):
        Policy(tmp_path / "saved", device="cpu")
    path.unlink()
    assert not drafter_of(Policy(tiny_model, device="cpu", resume=tmp_path / "saved").sampler).updates
