"""Evaluating a study's final model, in each precision that says something about it."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from fp4rl.backends import get_backend
from fp4rl.errors import required
from fp4rl.evaluation import EvalConfig, Evaluation, Suite, mean_across_sets
from fp4rl.experiments.study.plan import FinalEvaluation
from fp4rl.models import Decoder, prompt_room
from fp4rl.models.adapters.frozen import in_other_precision
from fp4rl.models.files.static_scales import set_static_amax, static_amax
from fp4rl.preparation.compensation import COMPENSATION_PROBLEMS, compensate
from fp4rl.preparation.moments import CALIBRATION_PROBLEMS, measure_moments
from fp4rl.recipes import Recipe, get_recipe
from fp4rl.response import Response
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.tasks import DataSet, PromptSettings, load_prompts
from fp4rl.tasks.data.fingerprints import data_fingerprint, set_names
from fp4rl.tasks.data.order import DataOrder
from fp4rl.tasks.data.sources import DataSources, source_list
from fp4rl.tasks.rewards.settings import RewardSettings
from fp4rl.train import TrainConfig

_MOST_RECALLED_PROBLEMS = 2048
GREEDY = "greedy_"
"""Comes before the name of an accuracy, in a study that also samples."""


def _quiet(_: str) -> None:
    pass


def _data(config: TrainConfig, source: DataSources, needs_labels: bool) -> DataSet:
    has_environment = bool(config.environment)
    return config.load(source, needs_labels, _quiet, has_environment, has_environment)


def fingerprint_of_sets(config: TrainConfig) -> str | None:
    """It also shows, before an arm trains, that its final evaluation can read them."""
    problems = [
        problem
        for name in config.eval_data
        for problem in _data(config, name, not config.has_dialogues).problems
    ]
    return data_fingerprint(problems) if problems else None


def _own_responses(model: Decoder, config: TrainConfig, seed: int) -> list[Response]:
    """To training problems, as `prepare` samples them."""
    source = config.origin()
    data = _data(config, required("data", config.data), False)
    tokenizer = source.load_tokenizer()
    prompts = load_prompts(data, tokenizer, config, prompt_room(source.base, config.length_limit), _quiet)
    drawn = DataOrder(len(prompts), seed).take(min(len(prompts), COMPENSATION_PROBLEMS))
    requests = group_requests([prompts[index].ids for index in drawn], 1, seed, 0)
    sampler = Sampler(model, min(config.max_batch, len(requests)), speculate=config.speculate)
    return sampler.generate(requests, Sampling(config.length_limit, tokenizer.stop_ids))


def _models(
    masters: Decoder, config: TrainConfig, seed: int, quantize_after: str, with_bf16: bool
) -> Iterator[tuple[str, Decoder]]:
    def twin(recipe: Recipe) -> Decoder:
        exact = config.exact and not recipe.obstacle_to_exactness
        backend = get_backend(config.backend, masters.device, exact)
        model = in_other_precision(masters, recipe, backend, config.weights)
        if amax := static_amax(masters):
            set_static_amax(model, amax)
        return model

    own = config.recipes()[1]
    bf16 = get_recipe("bf16")
    if own != bf16:
        yield "own", twin(own)
        if with_bf16:
            yield "bf16", twin(bf16)
        return
    yield "own", (in_bf16 := twin(bf16))
    after = get_recipe(quantize_after)
    if after == bf16 or masters.lora:
        return
    quantized = twin(after)
    if quantized.input_moments():
        quantized.set_input_moments({})
        quantized.set_key_means(None)
        quantized.sync()
    yield "quantized_after", quantized
    responses = _own_responses(in_bf16, config, seed)
    moments = measure_moments(in_bf16, responses[:CALIBRATION_PROBLEMS])
    quantized.set_input_moments(moments.by_projection)
    quantized.set_key_means(moments.key_means)
    quantized.sync()
    yield "calibrated_after", quantized
    # Last, because it moves the masters.
    for _ in compensate(quantized, responses, in_bf16.backend):
        pass
    yield "compensated_after", quantized


def _evaluations(model: Decoder, settings: EvalConfig, samples: Sequence[int]) -> list[Evaluation]:
    """In the order of the sets. Those with equally many `samples` share their batches."""
    names = source_list(settings.data)
    counts = dict(zip(names, samples or [settings.samples] * len(names), strict=True))
    found: dict[str, Evaluation] = {}
    for count in dict.fromkeys(counts.values()):
        sets = tuple(name for name in names if counts[name] == count)
        found.update(Suite(dataclasses.replace(settings, data=sets, samples=count), _quiet, model).run())
    return [found[name] for name in names]


def final_scores(
    masters: Decoder, config: TrainConfig, seed: int, quantize_after: str, final: FinalEvaluation
) -> dict[str, Any]:
    """For each accuracy and set, `right` has every problem's share of right answers, and `tokens` a mean length."""
    # Only its own rewards can judge a dialogue or a task of gym's.
    is_own_task = config.has_dialogues or "gym" in config.rewards
    shared = [field.name for field in dataclasses.fields(PromptSettings)]
    if is_own_task:
        shared += [field.name for field in dataclasses.fields(RewardSettings)]
    base = EvalConfig(
        **{
            name: getattr(config, name)
            for name in (*shared, "model", "max_new_tokens", "max_batch", "speculate", "stop")
        },
        data=config.eval_data or source_list(config.data),
        max_problems=None if config.eval_data else _MOST_RECALLED_PROBLEMS,
        samples=config.eval_samples,
        temperature=config.eval_temperature,
        grader="dapo" if config.reward == "dapo" else "math",
        seed=seed,
    )
    if final.instruction is not None:
        base = dataclasses.replace(base, instruction=final.instruction)
    greedy = dataclasses.replace(base, temperature=0, samples=1)
    accuracy = {}
    right = {}
    tokens = {}
    for variant, model in _models(masters, config, seed, quantize_after, final.bf16):
        evaluated = {variant: _evaluations(model, base, final.samples)}
        if base.temperature and final.greedy and variant != "bf16":
            evaluated[GREEDY + variant] = _evaluations(model, greedy, ())
        for name, sets in evaluated.items():
            accuracy[name] = mean_across_sets([one.summary() for one in sets])["accuracy"]
            right[name] = [[count / one.samples for count in one.right_by_problem()] for one in sets]
            tokens[name] = [statistics.fmean(len(each.token_ids) for each in one.attempts) for one in sets]
    if config.recipes()[1] == get_recipe("bf16"):
        accuracy["bf16"] = accuracy["own"]
    # Without held-out sets, each seed may draw other problems, so they cannot be paired.
    if not config.eval_data:
        return {"accuracy": accuracy}
    names = list(set_names(config.eval_data).values())
    return {"accuracy": accuracy, "sets": names, "right": right, "tokens": tokens}
