"""Drafts whose quality a test chooses."""

import random

import torch

from fp4rl.sampler.drafts.costs import PassSize
from fp4rl.sampler.drafts.speculator import Drafts
from fp4rl.sampler.verifying import LONGEST_RUN


def force_drafts(sampler, seed=0):
    """Most bursts verify drafts whether or not they pay, in a random number of rows."""
    chance, padded = random.Random(seed), sampler.runner._padded

    def choose(running):
        rows = padded(chance.randint(len(running), LONGEST_RUN * len(running)))
        has_drafts = chance.random() < 0.9
        return PassSize(len(running), 0, rows if has_drafts else padded(len(running)), has_drafts)

    sampler.runner.speculator.planner.choose = choose


def script_drafts(sampler, responses, right_share, seed):
    """Drafts are the `responses` to the sampler's requests, with wrong tokens strewn in, and random chances."""
    force_drafts(sampler, seed)
    runner, device, vocabulary = sampler.runner, sampler.model.device, sampler.model.config.vocabulary
    generator = torch.Generator().manual_seed(seed)
    # A graph replays drafts(), so it reads fixed buffers: what each running sequence has yet to say.
    shape = (runner._sequence_inputs.shape[1], len(runner._token_inputs) + LONGEST_RUN)
    ahead = torch.zeros(shape, dtype=torch.int64, device=device)
    chances = torch.rand(shape, generator=generator).to(device)
    by_request, add, run = {}, sampler.add, runner.run

    def noted_add(request, *arguments, **options):
        by_request[request.stream] = responses[len(by_request)].token_ids
        return add(request, *arguments, **options)

    def scripted_run(burst):
        tokens = torch.zeros(shape, dtype=torch.int64)
        for row, sequence in zip(tokens, burst.sequences, strict=False):
            rest = by_request[sequence.request.stream][sequence.generated :][: shape[1]]
            row[: len(rest)] = torch.from_numpy(rest)
        ahead.copy_((tokens + (torch.rand(shape, generator=generator) >= right_share)) % vocabulary)
        return run(burst)

    def drafts(batch, ahead_of_it=None):
        window = runner._sequence_inputs[3, :batch, None] + torch.arange(LONGEST_RUN - 1, device=device)
        own_chances = chances[:batch].gather(1, window).cummin(1).values
        return Drafts(ahead[:batch].gather(1, window), own_chances)

    sampler.add, runner.run, runner.speculator.drafts = noted_add, scripted_run, drafts
