"""Top-p and top-k: the learner repeats the sampler's cut, so the gap stays 0."""

import dataclasses
import random

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from fp4rl.learner import Learner
from fp4rl.nn.vocabulary import cut_logits
from fp4rl.response import Response
from fp4rl.sampler import Sampler, Sampling
from fp4rl.sampler.choosing import least_kept
from tests.sampler.test_turns import REQUESTS, contents, play
from tests.support.compare import BF16_ROUNDING, assert_same, relative_error
from tests.support.drafts import script_drafts
from tests.support.models import random_decoder
from tests.support.responses import STOP_IDS, flat_gradient, sampler_logprobs


def total(indices, logprobs):
    return logprobs.sum()


def test_the_kept_set_is_that_of_transformers():
    logits = 3 * torch.randn(50, 300)
    scaled = TopKLogitsWarper(40)(None, logits / 0.7)
    expected = TopPLogitsWarper(0.9)(None, scaled).isfinite()
    cutoffs = least_kept(logits, torch.full((50,), 0.7), 40, torch.full((50,), 0.9))
    assert_same(cut_logits(logits, cutoffs).isfinite(), expected)


def test_cut_and_uncut_responses_share_a_batch_at_a_gap_of_zero(device):
    model = random_decoder("nvfp4-hopper-fast", device=device)
    cuts = [{"top_p": 0.7}, {}, {"top_k": 5}, {"top_k": 30, "top_p": 0.5}, {}, {"top_k": 1000}]
    sampler, ended = Sampler(model), {}
    for length, (request, cut) in enumerate(zip(REQUESTS, cuts, strict=True), 6):
        # The uncut ones go on after the others have ended.
        sampler.add(request, Sampling(length if cut else 16, (), 0.9, **cut))
    while sampler.busy:
        ended |= sampler.step()
    responses = [ended[ticket] for ticket in sorted(ended)]
    assert [response.cutoffs is not None for response in responses] == list(map(bool, cuts))
    for micro_batch_tokens, loss in ((None, total), (20, None)):
        scores = Learner(model, 0.9, micro_batch_tokens).run(responses, loss)
        assert_same(scores.logprobs, sampler_logprobs(responses))
    assert scores.entropy.isfinite().all() and flat_gradient(model).isfinite().all()
    uncut = dataclasses.replace(responses[0], cutoffs=None)
    assert (Learner(model, 0.9).run([uncut]).logprobs.cpu() < sampler_logprobs([uncut])).all()


def test_a_cut_dialogue_with_drafts_and_preemption_has_a_gap_of_zero(device):
    model = random_decoder("nvfp4-hopper-fast", device=device)
    sampling = Sampling(9, STOP_IDS, 0.9, top_p=0.8)
    expected = play(Sampler(model, speculate="off"), sampling=sampling)
    sampler = Sampler(model, 4, cache_tokens=160)
    script_drafts(sampler, expected, 0.8, seed=0)
    responses = play(sampler, random.Random(0), sampling=sampling)
    assert contents(responses) == contents(expected) and sampler.preemptions
    own = [Response((), r.token_ids[r.loss_mask], r.sampler_logprobs[r.loss_mask]) for r in responses]
    assert_same(Learner(model, 0.9, 150).run(responses).logprobs, sampler_logprobs(own))


def test_logprobs_entropy_and_gradient_are_those_of_the_kept_set(device):
    """In two chunks, so that the backward pass makes the first one's logits again."""
    head = random_decoder("bf16", device=device).head
    hidden = torch.randn(6, 96).to(device, torch.bfloat16).requires_grad_()
    logits = head(hidden).float()
    ranked = logits.detach().topk(5)
    tokens, cutoffs = ranked.indices[:, 2].contiguous(), ranked.values[:, 4].contiguous()
    cutoffs[1] = -torch.inf
    kept = torch.distributions.Categorical(logits=cut_logits(logits / 0.5, cutoffs / 0.5))
    (expected,) = torch.autograd.grad(kept.log_prob(tokens).sum(), hidden)
    logprobs, entropy = head.logprobs(hidden, tokens, 0.5, 4, cutoffs)
    assert relative_error(logprobs, kept.log_prob(tokens)) < 1e-5
    assert relative_error(entropy, kept.entropy()) < 1e-5
    assert relative_error(torch.autograd.grad(logprobs.sum(), hidden)[0], expected) < BF16_ROUNDING


def test_the_kernels_score_a_row_whose_spans_are_nearly_all_cut(hopper, device):
    logits = (3 * torch.randn(3, 9001)).to(device, torch.bfloat16)
    cutoffs = logits.topk(5).values[[0, 1, 2], [0, 1, 4]]
    kept = cut_logits(logits, cutoffs)
    tokens, logprobs = hopper.sample(kept, torch.rand(3).double().to(device), 0.7)
    scores = hopper.score(kept, tokens, 0.7)
    assert_same(scores.logprobs, logprobs)
    expected = torch.distributions.Categorical(logits=kept.float() / 0.7)
    assert relative_error(scores.entropy, expected.entropy()) < 1e-5
    gradient = hopper.logits_gradient(
        kept.clone(), tokens, scores.log_normalizer, torch.ones_like(logprobs), 0.7
    )
    assert gradient.isfinite().all() and not gradient[kept.isinf()].any()


def test_a_sampled_token_is_never_cut_even_by_a_cutoff_of_other_weights():
    model = random_decoder("bf16")
    response = Response((3, 4), [5, 6, 7], np.zeros(3), cutoffs=np.full(3, 1e4))
    assert Learner(model).run([response], total).logprobs.isfinite().all()
    assert flat_gradient(model).isfinite().all()
