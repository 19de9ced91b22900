"""Timing rollouts, updates and whole steps of one arm of a comparison."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4rl.backends import DeltaHeads, Heads, get_backend
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.timing import Timing, check, release_memory
from fp4rl.learner import Learner, RecomputeChoice
from fp4rl.learner.memory import tokens_that_fit
from fp4rl.models import Decoder, ModelConfig, Pass, Recompute
from fp4rl.objectives import group_advantages
from fp4rl.policy import Models, Policy
from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.ranks.sharding import ShardedWeights
from fp4rl.policy.ranks.world import World
from fp4rl.recipes import CacheFormat
from fp4rl.response import Response
from fp4rl.runs.clock import Clock, peak_memory_gib
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.train import TrainConfig
from fp4rl.train.step import Sample, run_step

LORA_RANK = 16
_WARM_UP_TOKENS = 17
_ADAPTER_DEVIATION = 0.01


class Arm(NamedTuple):
    recipe: str
    exact: bool = True
    kv_cache: CacheFormat | None = None
    sharded: bool = False
    lora_rank: int = 0
    speculate: Literal["auto", "off"] = "auto"

    def __str__(self) -> str:
        parts = [f"{self.recipe} with an FP8 cache" if self.kv_cache else self.recipe]
        if not self.exact:
            parts.append("not exact")
        if self.sharded:
            parts.append("sharded")
        if self.lora_rank:
            parts.append(f"adapters of rank {self.lora_rank}")
        if self.speculate == "off":
            parts.append("no drafts")
        return ", ".join(parts)


BF16_ARM = Arm("bf16", exact=False)
CONTROLS = (Arm("bf16", exact=False, kv_cache="fp8"), Arm("fp8"), Arm("nvfp4-hopper-kv4"))


def train_config(arm: Arm, work: Workload) -> TrainConfig:
    sizes: dict[str, Any] = {
        "prompts_per_step": work.prompts,
        # Rows that only sample may have groups of one, which a run refuses.
        "group_size": max(work.group_size, 2),
        "max_new_tokens": work.new_tokens,
    }
    return TrainConfig(
        recipe=arm.recipe,
        exact=arm.exact,
        kv_cache=arm.kv_cache,
        lora_rank=arm.lora_rank,
        speculate=arm.speculate,
        lr=1e-5,
        **sizes,
    )


def cached_values_per_token(shape: ModelConfig) -> int:
    heads = (layer.mixer.heads for layer in shape.layers)
    return sum(2 * own.kv * own.dim for own in heads if isinstance(own, Heads))


def state_values_per_sequence(shape: ModelConfig) -> int:
    heads = (layer.mixer.heads for layer in shape.layers)
    return sum(own.outputs * own.key_dim for own in heads if isinstance(own, DeltaHeads))


def routing_table(shape: ModelConfig) -> Tensor:
    """Seeded experts [layers, token id, top_k]. Random routers would send every token to the same few."""
    assert shape.experts is not None
    generator = torch.Generator().manual_seed(0)
    patterns = (
        torch.rand(4096, shape.experts.count, generator=generator).topk(shape.experts.top_k).indices.int()
    )
    return patterns[torch.randint(len(patterns), (len(shape.layers), shape.vocabulary), generator=generator)]


def _empty_model(session: Session, shape: ModelConfig, config: TrainConfig) -> Decoder:
    release_memory()
    is_baseline = config.recipe == BF16_ARM.recipe and not config.exact
    backend = get_backend("auto" if is_baseline else session.config.backend, session.device, config.exact)
    return Decoder(shape, config.recipes()[0], session.device, backend)


def random_model(session: Session, shape: ModelConfig, config: TrainConfig, trainable: bool) -> Decoder:
    model = _empty_model(session, shape, config)
    if lora := config.lora():
        model.randomize(0, trainable=False, storage="packed").add_adapters(lora)
        generator = torch.Generator(session.device).manual_seed(0)
        for adapter in model.adapters().values():
            # Zeros would draw less power, and leave the other factor without a gradient.
            adapter.b.detach().normal_(std=_ADAPTER_DEVIATION, generator=generator)
            adapter.sync()
    else:
        model.randomize(0, trainable=trainable)
    if shape.experts:
        table = routing_table(shape).to(session.device)

        def impose(_: Decoder, arguments: tuple[Tensor, Pass]) -> None:
            arguments[1].routes.forced = dict(enumerate(table.index_select(1, arguments[0])))

        model.register_forward_pre_hook(impose)
    return model


def random_prompts(shape: ModelConfig, work: Workload, seed: int) -> list[tuple[int, ...]]:
    ids = np.random.default_rng(seed).integers(3, shape.vocabulary, (work.prompts, work.prompt_tokens))
    return [tuple(row) for row in ids.tolist()]


def _step(
    policy: Policy, arm: Arm, work: Workload, step: int, respond: Callable[[], Sequence[Response]]
) -> dict[str, Any]:
    """The trainer's own step. The reward differs between any two responses, so that none is skipped."""

    def collect(_: int, clock: Clock) -> tuple[list[Sample], dict[str, Any]]:
        with clock.phase("rollout"):
            responses = respond()
        rewards = [float(response.token_ids.sum()) + index / 1000 for index, response in enumerate(responses)]
        advantages = group_advantages(torch.tensor(rewards).double().view(-1, work.group_size))
        return list(map(Sample, responses, rewards, advantages.flatten().tolist())), {}

    return run_step(policy, train_config(arm, work), step, collect).metrics


def _check_update(metrics: dict[str, Any], arm: Arm, check_gap: bool = True) -> None:
    check(0 < metrics["grad_norm"] < math.inf, f"the gradient's norm is {metrics['grad_norm']} under {arm}")
    if check_gap:
        allowed = metrics["gap_max_abs"] == 0 if arm.exact else metrics["gap_mean_abs"] < 1
        mean = metrics["gap_mean_abs"]
        most = metrics["gap_max_abs"]
        check(allowed, f"the gap is {mean} on average and at most {most} under {arm}")


def _timings(
    arm: Arm, runs: list[dict[str, float]], session: Session, details: dict[str, Any]
) -> dict[str, Timing]:
    peak = peak_memory_gib(session.device)
    return {
        key.removeprefix("time_"): Timing(str(arm), [run[key] for run in runs], peak, details)
        for key in runs[0]
    }


def new_policy(session: Session, shape: ModelConfig, arm: Arm, work: Workload) -> Policy:
    """Without a tokenizer it has no EOS ids, so every response has the workload's length."""
    config = train_config(arm, work)
    if not arm.sharded:
        model = random_model(session, shape, config, trainable=True)
        return Policy(Models(MasterWeights(model)), config.policy_settings())
    model = _empty_model(session, shape, config)
    world = World(session.device, config.rank_timeout)
    session.cleanup.callback(world.close)
    masters = ShardedWeights([model], model.random_masters(0), world, config.weights)
    return Policy(Models(masters), config.policy_settings())


def checked_step(
    policy: Policy, arm: Arm, work: Workload, step: int
) -> tuple[dict[str, float], dict[str, Any]]:
    """One checked step's times, and the metrics worth reporting."""
    prompts = random_prompts(policy.model.config, work, step)
    metrics = _step(
        policy, arm, work, step, lambda: policy.sample(prompts, work.group_size, work.new_tokens, seed=step)
    )
    _check_update(metrics, arm)
    reported = ("gap_mean_abs", "gap_max_abs", "micro_batches", "codes_changed_share", "bytes_")
    times = {name: value for name, value in metrics.items() if name.startswith("time_")}
    details = {name: value for name, value in metrics.items() if name.startswith(reported)}
    return times, details | {
        "recompute": policy.learner.recompute,
        "tokens_per_pass": policy.sampler.tokens_per_pass,
    }


def _warm_up(session: Session, policy: Policy, arm: Arm, work: Workload) -> None:
    """Compiles the kernels, and gives the arm its own fastest recomputation setting."""
    shape = policy.model.config
    # With experts each micro-batch costs the host much, and one group's last, half-empty one would mislead.
    responses = _random_responses(shape, work if shape.experts else work._replace(prompts=1))

    def seconds(recompute: RecomputeChoice) -> float:
        policy.learner.recompute = recompute
        return float(_step(policy, arm, work, 1, lambda: responses)["time_update"])

    key = ("recompute", arm.recipe, arm.lora_rank, shape.model_type, work.new_tokens)
    if key not in session.measured:
        # Recomputing whole layers repeats a third of the work, so it is only for what does not fit.
        choices: list[Recompute] = ["none"] if shape.experts else ["none", "mlp"]
        if arm.lora_rank:
            # A large base leaves so little room that the others may give tiny micro-batches, or none.
            fitting = tokens_that_fit(policy.model, policy.masters.gradient_bytes())
            one = work.prompt_tokens + work.new_tokens
            choices = [*(choice for choice in choices if fitting[choice] >= one), "layers"]
        session.measured[key] = min(choices, key=lambda choice: min(seconds(choice), seconds(choice)))
    seconds(session.measured[key])


def _short_rollout(policy: Policy, work: Workload) -> list[Response]:
    prompts = random_prompts(policy.model.config, work, 0)
    return policy.sample(prompts, work.group_size, min(_WARM_UP_TOKENS, work.new_tokens), seed=0)


def time_steps(
    session: Session, arm: Arm, work: Workload, shape: ModelConfig | None = None
) -> dict[str, Timing]:
    """Timings of `rollout`, `update`, the `statistics` within it, `sync` and the whole `step`."""
    shape = shape or session.dense
    key = ("steps", arm, work, shape.model_type, shape.width)
    if key not in session.measured:
        policy = new_policy(session, shape, arm, work)
        runs = []
        _short_rollout(policy, work)
        _warm_up(session, policy, arm, work)
        for step in session.seeds:
            times, details = checked_step(policy, arm, work, step)
            session.notify(f"{arm}: rollout {times['time_rollout']:.4g} s, step {times['time_step']:.4g} s")
            check(not policy.sampler.preemptions, f"the sampler ran out of cache under {arm}")
            runs.append(times)
        session.measured[key] = _timings(arm, runs, session, details)
    return dict(session.measured[key])


def _random_responses(shape: ModelConfig, work: Workload) -> list[Response]:
    generator = np.random.default_rng(0)
    uniform = np.full(work.new_tokens, -math.log(shape.vocabulary), dtype=np.float32)
    prompts = [prompt for prompt in random_prompts(shape, work, 0) for _ in range(work.group_size)]
    return [Response(p, generator.integers(shape.vocabulary, size=work.new_tokens), uniform) for p in prompts]


def check_agreement(model: Decoder, responses: Sequence[Response], arm: Arm) -> None:
    scored = Learner(model).run(responses).logprobs.cpu()
    pairs = zip(scored, responses, strict=True)
    gap = torch.cat([row[: len(r)] - torch.from_numpy(r.sampler_logprobs) for row, r in pairs]).abs()
    check(gap.max() == 0 if arm.exact else gap.mean() < 1, f"the gap reaches {gap.max():.3g} under {arm}")


def time_updates(session: Session, arm: Arm, shape: ModelConfig, work: Workload) -> Timing:
    """Forward, backward, optimizer and sync."""
    key = ("updates", arm, shape.model_type, work)
    if key not in session.measured:
        policy = new_policy(session, shape, arm, work)
        responses = _random_responses(shape, work)
        runs = []
        _warm_up(session, policy, arm, work)
        for step in range(session.config.repeats + 1):
            metrics = _step(policy, arm, work, step + 1, lambda: responses)
            runs.append({"time_step": metrics["time_step"]})
            _check_update(metrics, arm, check_gap=False)
        check_agreement(policy.model, _short_rollout(policy, work._replace(prompts=1)), arm)
        details = {"micro_batches": metrics["micro_batches"], "recompute": policy.learner.recompute}
        details |= _experts_touched(shape, responses, whole=True)
        session.measured[key] = _timings(arm, runs[1:], session, details)["step"]
        session.notify(f"{arm}: update {session.measured[key].seconds:.4g} s")
    return session.measured[key]


def _experts_touched(shape: ModelConfig, responses: Sequence[Response], whole: bool) -> dict[str, float]:
    """In the first layer: by all tokens, or on average by one decoding step's."""
    if shape.experts is None:
        return {}
    chosen = routing_table(shape)[
        0, torch.from_numpy(np.stack([response.token_ids for response in responses]))
    ]
    batches = [chosen] if whole else chosen.unbind(1)
    return {"experts_touched": sum(len(batch.unique()) for batch in batches) / len(batches)}


def drain(sampler: Sampler, tickets: Sequence[int]) -> list[Response]:
    """Runs the sampler until it is idle."""
    ended: dict[int, Response] = {}
    while sampler.busy:
        ended |= sampler.step()
    return [ended[ticket] for ticket in tickets]


def digest(responses: Sequence[Response]) -> str:
    """Of every byte of their tokens and log-probs."""
    hashed = hashlib.sha256(np.array(list(map(len, responses))).tobytes())
    for response in responses:
        hashed.update(response.token_ids.tobytes())
        hashed.update(response.sampler_logprobs.tobytes())
    return hashed.hexdigest()


def time_rollouts(session: Session, arm: Arm, shape: ModelConfig, work: Workload) -> Timing:
    """With the sampler loaded alone, without master weights."""
    model = random_model(session, shape, train_config(arm, work), trainable=False)
    sampler = Sampler(model, work.prompts * work.group_size, speculate=arm.speculate)

    def rollout(seed: int, length: int) -> list[Response]:
        requests = group_requests(random_prompts(shape, work, seed), work.group_size, 0, seed)
        return sampler.generate(requests, Sampling(length))

    rollout(0, min(_WARM_UP_TOKENS, work.new_tokens))
    runs = []
    for seed in session.seeds:
        clock = Clock(session.device)
        responses = rollout(seed, work.new_tokens)
        runs.append(clock.elapsed())
        session.notify(f"{arm}: rollout {runs[-1]:.4g} s")
        check(not sampler.preemptions, f"the sampler ran out of cache under {arm}")
    check(set(map(len, responses)) == {work.new_tokens}, f"a response has the wrong length under {arm}")
    check_agreement(model, [*responses[:2], responses[-1]], arm)
    details = {
        "weights_gb": model.weight_bytes() / 1e9,
        "tokens_per_pass": sampler.tokens_per_pass,
        "digest": digest(responses),
    }
    details |= _experts_touched(shape, responses, whole=False)
    return Timing(str(arm), runs, peak_memory_gib(session.device), details)
