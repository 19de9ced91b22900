"""Rows that time the sampler alone: a small model, a rollout's tail, and drafts that do not pay."""

from typing import Any

from fp4rl.backends import PAGE_TOKENS
from fp4rl.experiments.bench.arms import (
    BF16_ARM,
    Arm,
    check_agreement,
    drain,
    random_model,
    random_prompts,
    time_rollouts,
    train_config,
)
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.steps import with_controls
from fp4rl.experiments.bench.timing import Timing, check, speedup
from fp4rl.models import ModelConfig
from fp4rl.models.automatic import W4A8
from fp4rl.runs.clock import Clock, peak_memory_gib
from fp4rl.sampler import Sampler, Sampling, group_requests

# More would mean that the random model repeats itself.
_MOST_TOKENS_A_PASS_BY_CHANCE = 1.05


def rollout_small(session: Session) -> dict[str, Any]:
    shape = ModelConfig.from_dict(session.sizes.small)
    work = session.workload(session.sizes.rollout_small)
    return with_controls(session, lambda arm: time_rollouts(session, arm, shape, work))


def _time_tokens(session: Session, arm: Arm, shape: ModelConfig, work: Workload) -> Timing:
    """Seconds for one token of every sequence."""
    model = random_model(session, shape, train_config(arm, work), trainable=False)
    sampler = Sampler(model, work.prompts, speculate=arm.speculate)
    sampling = Sampling(PAGE_TOKENS + work.new_tokens)
    runs = []
    for seed in range(session.config.repeats):
        requests = group_requests(random_prompts(shape, work, seed), 1, 0, seed)
        tickets = [sampler.add(request, sampling) for request in requests]
        # The first burst holds the prefill and the graph's capture.
        sampler.step()
        begun = [len(sampler.so_far(ticket) or ()) for ticket in tickets]
        check(min(begun) == max(begun) > 0, f"the sequences did not start together under {arm}")
        clock = Clock(session.device)
        responses = drain(sampler, tickets)
        runs.append(clock.elapsed() / (sampling.max_new_tokens - begun[0]))
        check(not sampler.preemptions, f"the sampler ran out of cache under {arm}")
    timing = Timing(str(arm), runs, peak_memory_gib(session.device))
    session.notify(f"{arm}: {timing.seconds * 1e3:.4g} ms a token")
    check_agreement(model, responses[:1], arm)
    return timing


def decode_tail(session: Session) -> dict[str, Any]:
    shape = ModelConfig.from_dict(session.sizes.tail)
    work = session.workload(session.sizes.decode_tail)
    arms = [Arm(session.recipe(W4A8)), BF16_ARM]
    if session.config.controls:
        arms.append(Arm("fp8"))
    ours, baseline, *controls = (
        _time_tokens(session, arm._replace(speculate="off"), shape, work) for arm in arms
    )
    return speedup(ours, baseline, controls)


def speculation_cost(session: Session) -> dict[str, Any]:
    work = session.workload(session.sizes.step)
    arm = Arm(session.recipe())
    ours, plain = (
        time_rollouts(session, each, session.dense, work) for each in (arm, arm._replace(speculate="off"))
    )
    check(ours.details["digest"] == plain.details["digest"], "drafts have changed a token or a log-prob")
    accepted = ours.details["tokens_per_pass"]
    check(
        accepted <= _MOST_TOKENS_A_PASS_BY_CHANCE,
        f"drafts gave {accepted:.2f} tokens a pass, which hides their cost",
    )
    return speedup(ours, plain) | {"value": ours.seconds / plain.seconds}
