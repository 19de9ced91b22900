"""Whole training steps on real weights and real problems, beside the same steps without drafts."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from fp4rl.experiments.bench.arms import LORA_RANK, Arm, digest, drain, train_config
from fp4rl.experiments.bench.peer import PeerWork, Rollout, beside_peer
from fp4rl.experiments.bench.session import Session
from fp4rl.experiments.bench.timing import Timing, check, release_memory, speedup
from fp4rl.models import read_config
from fp4rl.models.automatic import W4A8
from fp4rl.policy import Policy
from fp4rl.policy.ranks.world import World
from fp4rl.response import Response
from fp4rl.runs.clock import Clock, peak_memory_gib
from fp4rl.sampler import Request, Sampler, Sampling, group_requests
from fp4rl.train import TrainConfig
from fp4rl.train.inputs import Inputs
from fp4rl.train.resolving import resolved
from fp4rl.train.rollouts import Collector
from fp4rl.train.step import Sample, run_step

# They compile the kernels, and give the drafter what any longer run would have given it.
_UNTIMED_STEPS = 2
_WARM_UP_TOKENS = 16
_KEPT_METRICS = ("reward", "groups_with_signal", "gap_max_abs", "peak_memory_gib")
_CONTROL = Arm("fp8", lora_rank=LORA_RANK, speculate="off")


class _Step(NamedTuple):
    metrics: dict[str, Any]
    rollout: Rollout


def _warm_sampler(policy: Policy, config: TrainConfig, requests: Sequence[Request]) -> Sampler:
    """Without drafts. The groups end one after another, so that the graph of every batch size is captured."""
    sampler = Sampler(policy.sampler_model, policy.sampler.max_batch, speculate="off")
    lengths = [
        min(_WARM_UP_TOKENS * (1 + place // config.group_size), config.length_limit)
        for place in range(len(requests))
    ]
    _sample_lengths(sampler, requests, lengths)
    return sampler


def _sample_lengths(sampler: Sampler, requests: Sequence[Request], lengths: Sequence[int]) -> list[Response]:
    pairs = zip(requests, lengths, strict=True)
    return drain(sampler, [sampler.add(request, Sampling(length)) for request, length in pairs])


def _requests(config: TrainConfig, prompts: Sequence[tuple[int, ...]], step: int) -> list[Request]:
    """`prompts` has an entry for each response."""
    return group_requests(prompts[:: config.group_size], config.group_size, config.seed, step)


def _time_without_drafts(collector: Collector, drafted: Sequence[Response]) -> tuple[float, list[Response]]:
    """The rollout that gave `drafted` once more. The weights must not have moved since."""
    policy = collector.policy
    config = collector.config
    requests = _requests(config, [response.prompt_ids for response in drafted], policy.version + 1)
    sampler = _warm_sampler(policy, config, requests)
    clock = Clock(policy.model.device)
    responses = sampler.generate(requests, policy.sampling(config.length_limit, config.temperature))
    return clock.elapsed(), responses


def _time_control(session: Session, config: TrainConfig, inputs: Inputs, steps: Sequence[_Step]) -> Timing:
    """`fp8` is given our lengths, as it would sample others. It has no drafts, as forced text falls into loops."""
    release_memory()
    config = dataclasses.replace(config, recipe=_CONTROL.recipe)
    policy = inputs.load_policy(config, World(session.device))
    runs = []
    for metrics, rollout in steps:
        requests = _requests(config, rollout.prompts, metrics["step"])
        sampler = _warm_sampler(policy, config, requests)
        clock = Clock(session.device)
        responses = _sample_lengths(sampler, requests, rollout.lengths)
        runs.append(clock.elapsed())
        session.notify(f"{_CONTROL}: rollout {runs[-1]:.4g} s for the lengths of step {metrics['step']}")
        check(
            list(map(len, responses)) == rollout.lengths, f"a response has the wrong length under {_CONTROL}"
        )
    return Timing(str(_CONTROL), runs, peak_memory_gib(session.device))


def _step(session: Session, collector: Collector, step: int) -> _Step:
    policy = collector.policy

    def collect(step: int, clock: Clock) -> tuple[list[Sample], dict[str, Any]]:
        samples, metrics = collector.collect(step, clock)
        responses = [sample.response for sample in samples]
        own = {
            "tokens": sum(map(len, responses)),
            "longest_response": max(map(len, responses)),
            "tokens_per_pass": policy.sampler.tokens_per_pass,
            "preemptions": policy.sampler.preemptions,
        }
        session.notify(
            f"Step {step}: rollout {clock.phases['rollout']:.4g} s for {own['tokens']:,} tokens, the longest response "
            f"{own['longest_response']:,}, {own['tokens_per_pass']:.2f} tokens a pass, {own['preemptions']} preemptions"
        )
        if step > _UNTIMED_STEPS:
            with clock.phase("baseline"):
                seconds, plain = _time_without_drafts(collector, responses)
                session.notify(f"Step {step}: rollout without drafts {seconds:.4g} s")
                check(digest(plain) == digest(responses), "drafts have changed a token or a log-prob")
            own["time_rollout_without_drafts"] = seconds
        return samples, metrics | {"own": own}

    samples, _, metrics = run_step(policy, collector.config, step, collect)
    metrics["time_step"] -= metrics.pop("time_baseline", 0)
    session.notify(
        f"Step {step}: whole step {metrics['time_step']:.4g} s, update {metrics['time_update']:.4g} s, "
        f"gap {metrics['gap_max_abs']:g}"
    )
    check(metrics["gap_max_abs"] == 0, f"the gap reaches {metrics['gap_max_abs']} in step {step}")
    kept = {name: value for name, value in metrics.items() if name.startswith(("time_", *_KEPT_METRICS))}
    responses = [sample.response for sample in samples]
    rollout = Rollout([response.prompt_ids for response in responses], list(map(len, responses)))
    return _Step({"step": step} | metrics["own"] | kept, rollout)


def _run(session: Session, config: TrainConfig, inputs: Inputs) -> list[_Step]:
    """The policy is gone when this returns."""
    release_memory()
    collector = Collector(inputs.load_policy(config, World(session.device)), config, inputs)
    return [_step(session, collector, step) for step in range(1, config.steps + 1)]


def _row(arm: Arm, timed: Sequence[dict[str, Any]], controls: Sequence[Timing]) -> dict[str, Any]:
    def each(name: str) -> list[float]:
        return [step[name] for step in timed]

    peak = max(each("peak_memory_gib"))
    details = {
        name: statistics.median(each(name)) for name in ("tokens", "longest_response", "tokens_per_pass")
    }
    ours = Timing(str(arm), each("time_rollout"), peak, details)
    baseline = Timing(str(arm._replace(speculate="off")), each("time_rollout_without_drafts"), peak)
    # The same tokens give the same rewards and the same update, so the baseline shares the rest of our step.
    baseline_steps = [
        step["time_step"] - step["time_rollout"] + step["time_rollout_without_drafts"] for step in timed
    ]
    whole_step = speedup(
        Timing(ours.name, each("time_step"), peak), Timing(baseline.name, baseline_steps, peak)
    )
    return speedup(ours, baseline, controls) | {"whole_step": whole_step}


def reasoning(session: Session) -> dict[str, Any]:
    """The value is the rollout's speed with drafts over its speed without."""
    options = session.config
    arm = Arm(session.recipe(W4A8), lora_rank=LORA_RANK)
    config = dataclasses.replace(
        train_config(arm, session.workload(session.sizes.reasoning)),
        model=options.model,
        data=options.data,
        steps=_UNTIMED_STEPS + options.repeats,
        lr=None,
        prepare="none",
        backend=options.backend,
        device=str(session.device),
    )
    config = resolved(config)
    inputs = Inputs(config, session.notify)
    try:
        steps = _run(session, config, inputs)
        timed = steps[_UNTIMED_STEPS:]
        controls = [_time_control(session, config, inputs, timed)] if options.controls else []
    finally:
        inputs.task.close()
    row = _row(arm, [step.metrics for step in timed], controls)
    row |= {"model": config.model, "data": config.data, "steps": [step.metrics for step in steps]}
    if not session.peer_variants:
        return row
    work = PeerWork(
        inputs.origin.base,
        read_config(inputs.origin.base),
        has_weights=True,
        rollouts=[step.rollout for step in timed],
        warm_up_prompts=steps[0].rollout.prompts,
        max_new_tokens=config.length_limit,
        stop_ids=inputs.tokenizer.stop_ids,
    )
    return row | beside_peer(session, row["ours"]["seconds"], work)
