"""The gap between learners and samplers of several precisions, on real responses."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fp4rl.backends import get_backend
from fp4rl.diagnostics.kl import head_inputs, kl_sums, layer_harm, sparing_recipe
from fp4rl.diagnostics.probe import ProbeSettings
from fp4rl.errors import require_at_least, require_setting
from fp4rl.learner import Learner
from fp4rl.models import Decoder, load_model, read_config
from fp4rl.models.files.key_bias import with_accurate_cache
from fp4rl.objectives.statistics import gap_statistics, padded_tokens
from fp4rl.recipes import CacheFormat, Recipe, get_recipe
from fp4rl.response import Response
from fp4rl.sampler import Sampler, Sampling

_RESAMPLES = 2000


@dataclass(frozen=True, kw_only=True)
class MismatchConfig(ProbeSettings):
    """Measure the gap between learners and samplers of several precisions."""

    exact: bool = False
    """Not used: the table has rows with and without exact mode."""
    sensitive: int = 0
    """Also name this many layers that are most worth keeping in BF16."""

    def __post_init__(self) -> None:
        ProbeSettings.__post_init__(self)
        require_at_least(self, 0, "sensitive")
        require_setting(
            self, "exact", not self.exact, "be false: the table has rows with and without exact mode"
        )
        require_setting(self, "kv_cache", self.kv_cache is None, "be left out: the table has rows for both")
        require_setting(self, "recipe", self.recipe != "bf16", "be a quantized one, to compare with bf16")


class Pairing(NamedTuple):
    group: str
    learner: Recipe
    sampler: Recipe
    kv_cache: CacheFormat = "bf16"
    exact: bool = False
    routing_replay: bool = False


def pairings(recipe: Recipe, has_experts: bool, can_be_exact: bool = True) -> list[Pairing]:
    """Ordered so that each model is loaded once."""
    bf16 = get_recipe("bf16")
    name = recipe.name
    pairs = ((bf16, bf16), (recipe, recipe), (recipe, bf16), (bf16, recipe))
    rows = [Pairing("learner × sampler", *pair) for pair in pairs]
    if has_experts:
        rows += [Pairing("routing replay", both, both, routing_replay=True) for both in (bf16, recipe)]
    ladder = [get_recipe(rung) for rung in ("nvfp4-w4a16", "nvfp4-w4a8", "nvfp4") if rung != name]
    rows += [Pairing("ladder", rung, rung) for rung in ladder]
    rows += [Pairing("FP8 cache", both, both, "fp8") for both in (bf16, recipe)]
    if recipe.kv_cache == "nvfp4":
        rows += [Pairing("NVFP4 cache", both, both, "nvfp4") for both in (bf16, recipe)]
    if recipe.activation.has_outer_scale:
        outer, suffix = ("tensor", "tensor") if recipe.activation.outer == "row" else ("row", "token")
        other = get_recipe({"base": recipe, "name": f"{name}-per-{suffix}", "activation": {"outer": outer}})
        rows.append(Pairing("outer scale", other, other))
    if can_be_exact and not recipe.obstacle_to_exactness:
        rows.append(Pairing("exact mode", recipe, recipe, recipe.kv_cache, exact=True))
    return rows


def ratio_interval(sums: Sequence[float], counts: Sequence[int]) -> list[float] | None:
    """A 95% bootstrap interval of a mean over tokens, resampling whole responses. One response gives none."""
    if len(sums) < 2:
        return None
    drawn = np.random.default_rng(0).integers(len(sums), size=(_RESAMPLES, len(sums)))
    means = np.asarray(sums)[drawn].sum(1) / np.asarray(counts)[drawn].sum(1)
    return list(np.quantile(means, [0.025, 0.975]).tolist())


class Mismatch:
    """Holds the BF16 model and one other at a time, without master weights."""

    def __init__(self, config: MismatchConfig, notify: Callable[[str], None] = print) -> None:
        self.config = config
        self.device, self.backend = config.hardware()
        self.probe = config.probe(notify)
        self.recipe = with_accurate_cache(get_recipe(config.recipe), self.probe.folder)
        has_experts = read_config(self.probe.folder).experts is not None
        self.pairings = pairings(self.recipe, has_experts, self.backend.name != "blackwell")
        self._other: tuple[tuple[Recipe, bool], Decoder] | None = None
        self._responses: dict[tuple[Recipe, bool], list[Response]] = {}
        self._kl: dict[str, dict[str, Any]] = {}
        self.reference = self._load(get_recipe("bf16"), False)

    def _load(self, recipe: Recipe, exact: bool) -> Decoder:
        backend = get_backend(self.config.backend, self.device, exact)
        return load_model(self.probe.source, recipe, self.device, backend, False, self.config.weights)

    def _model(self, recipe: Recipe, exact: bool) -> Decoder:
        if recipe == self.reference.recipe and not exact:
            return self.reference
        if self._other is None or self._other[0] != (recipe, exact):
            self._other = None
            self._other = (recipe, exact), self._load(recipe, exact)
        return self._other[1]

    def _sampled(self, recipe: Recipe, exact: bool = False) -> list[Response]:
        if (recipe, exact) not in self._responses:
            config = self.config
            sampler = Sampler(self._model(recipe, exact), min(config.prompts, 256), record_routes=True)
            sampling = Sampling(config.max_new_tokens, self.probe.tokenizer.stop_ids, config.temperature)
            self._responses[recipe, exact] = sampler.generate(self.probe.requests, sampling)
        return self._responses[recipe, exact]

    @functools.cached_property
    def _reference_states(self) -> list[Tensor]:
        return head_inputs(self.reference, self._sampled(self.reference.recipe))

    def _kl_from_bf16(self, model: Decoder) -> dict[str, Any]:
        if model.recipe.name not in self._kl:
            responses = self._sampled(self.reference.recipe)
            states = self._reference_states if model is self.reference else head_inputs(model, responses)
            sums = kl_sums(model, self._reference_states, states)
            counts = [len(response) for response in responses]
            mean = sum(sums) / sum(counts)
            interval = ratio_interval(sums, counts)
            self._kl[model.recipe.name] = {"kl_from_bf16": mean, "kl_from_bf16_interval": interval}
        return self._kl[model.recipe.name]

    def measure(self, pairing: Pairing) -> dict[str, Any]:
        """`kl_from_bf16` is the learner's, on the BF16 model's responses."""
        learner = pairing.learner.replace(kv_cache=pairing.kv_cache)
        sampler = pairing.sampler.replace(kv_cache=pairing.kv_cache)
        responses = self._sampled(sampler, pairing.exact)
        model = self._model(learner, pairing.exact)
        scores = Learner(model, self.config.temperature, replay_routes=pairing.routing_replay).run(responses)
        counts = list(map(len, responses))
        scored = [row[:count] for row, count in zip(scores.logprobs.cpu().numpy(), counts, strict=True)]
        tokens = padded_tokens(scored, [response.sampler_logprobs for response in responses])
        statistics = gap_statistics(tokens)
        row = pairing._asdict() | {"learner": learner.name, "sampler": sampler.name, "tokens": sum(counts)}
        row |= {name: statistics[name] for name in ("gap_mean_abs", "gap_max_abs", "gap_abs_p99", "kl_k3")}
        row["gap_mean_abs_interval"] = ratio_interval(tokens.gap.abs().sum(1).tolist(), counts)
        return row | scores.flip_rates(sum(counts)) | self._kl_from_bf16(model)

    def rows(self) -> Iterator[dict[str, Any]]:
        return map(self.measure, self.pairings)

    def sensitive_layers(self) -> dict[str, Any]:
        """The layers with the largest estimated harm, and the measured effect of keeping them in BF16."""
        model = self._model(self.recipe.replace(kv_cache="bf16"), False)
        harm = layer_harm(self.reference, model, self._sampled(self.reference.recipe))
        chosen = list(harm)[: self.config.sensitive]
        layers = dict(model.quantized_layers())
        kept, written = sparing_recipe(self.recipe, model.config, chosen, "bf16")
        weights = {name: layers[name].weight.numel() for name in harm}
        del model, layers
        return {
            "layers": [{"name": name, "share_of_harm": harm[name] / sum(harm.values())} for name in chosen],
            "share_of_weights": sum(weights[name] for name in chosen) / sum(weights.values()),
            "recipe": written,
            "row": self.measure(Pairing("sensitive layers in BF16", kept, kept)),
        }
