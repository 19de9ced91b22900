"""Following the same tokens through sampler and learner, to find where they first differ."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp4rl.diagnostics.probe import ProbeSettings
from fp4rl.diagnostics.recording import Place, Record, Recorder
from fp4rl.errors import UsageError, require, require_setting
from fp4rl.learner import Learner
from fp4rl.models import Decoder, load_model, locate, read_config
from fp4rl.models.adapters.frozen import in_other_precision
from fp4rl.recipes import get_recipe
from fp4rl.sampler import Request, Sampler, Sampling

Token = tuple[int, int]
"""A response's number, and a position counted from its prompt's start."""


@dataclass(frozen=True, kw_only=True)
class AlignConfig(ProbeSettings):
    """Name the first operation whose results differ between sampler and learner."""

    prompts: int = 2
    """How many problems to draw. Every operation's output is kept for all of their tokens."""
    max_new_tokens: int = 16
    sampler_recipe: str | None = None
    """The sampler's recipe, if not the learner's."""
    sampler_model: str | None = None
    """The sampler's weights, if not the learner's: an export, say, or an earlier checkpoint."""
    routing_replay: bool = False
    """Make the learner use the experts that the sampler chose."""

    def __post_init__(self) -> None:
        ProbeSettings.__post_init__(self)
        if self.sampler_recipe:
            self.check_recipe("sampler_recipe", self.sampler_recipe)


@torch.no_grad()
def stale_weights(learner: Decoder, sampler: Decoder) -> list[str]:
    """The sampler's tensors that are not what the learner's master weights would give now."""
    layers = dict(sampler.quantized_layers())
    theirs = dict(sampler.named_parameters())
    stale = [name for name in sampler.adapter_parameters() if name not in learner.adapter_parameters()]
    for name, master in learner.master_parameters().items():
        layer = layers.get(name.removesuffix(".weight"))
        if layer is None:
            is_fresh = name in theirs and torch.equal(master.bfloat16(), theirs[name].bfloat16())
        elif layer.recipe.weight.rounding == "stochastic":
            continue
        else:
            fresh = sampler.backend.dequantize(layer.store.quantize(master.detach()))
            held = sampler.backend.dequantize(layer.quantized_weight())
            is_fresh = torch.equal(fresh, held)
        if not is_fresh:
            stale.append(name)
    return stale


def _matched(ours: Record, theirs: Record) -> tuple[Tensor, Tensor, Tensor]:
    """Both sides' values for each token, or for each token and expert that both chose, and each row's token."""
    if ours.experts is None or theirs.experts is None:
        return ours.values, theirs.values, torch.arange(len(ours.values))
    token, our_slot, their_slot = (ours.experts[:, :, None] == theirs.experts[:, None]).nonzero().unbind(1)
    return ours.values[token, our_slot], theirs.values[token, their_slot], token


def _compared(place: Place, ours: Record, theirs: Record, tokens: Sequence[Token]) -> dict[str, Any]:
    left, right, rows = _matched(ours, theirs)
    left, right = left.double(), right.double()
    differs = left != right
    row = place._asdict() | {
        "replayed": ours.replayed or theirs.replayed,
        "differing_share": float(differs.sum()) / max(differs.numel(), 1),
        "relative_difference": float((left - right).norm() / left.norm().clamp(min=1e-30)),
    }
    if differs.any():
        first = tuple(differs.nonzero()[0].tolist())
        response, position = tokens[int(rows[first[0]])]
        row |= {"response": response, "position": position}
        row |= {"learner": float(left[first]), "sampler": float(right[first])}
    return row


def _differences(
    ours: dict[Place, Record], theirs: dict[Place, Record], tokens: list[Token]
) -> list[dict[str, Any]]:
    rows = []
    for place in max(ours, theirs, key=len) | ours | theirs:
        if place in ours and place in theirs and ours[place].values.shape == theirs[place].values.shape:
            rows.append(_compared(place, ours[place], theirs[place], tokens))
        else:
            note = "the two sides' formats differ"
            unlike = {"differing_share": 1.0, "relative_difference": None, "note": note}
            rows.append(place._asdict() | {"replayed": False} | unlike)
    return rows


def _token_orders(requests: Sequence[Request], length: int) -> tuple[list[Token], Tensor]:
    """The learner's rows, and where each is among the sampler's: all prompts first, and then step by step."""
    prefixes = [len(request.prompt_ids) - 1 for request in requests]
    tokens = [
        (index, position) for index, prefix in enumerate(prefixes) for position in range(prefix + length)
    ]
    starts = [0, *itertools.accumulate(prefixes)]
    rows = []
    for index, position in tokens:
        if position < prefixes[index]:
            rows.append(starts[index] + position)
        else:
            step = position - prefixes[index]
            rows.append(starts[-1] + step * len(requests) + index)
    return tokens, torch.tensor(rows)


def align(
    learner: Decoder,
    sampler: Decoder,
    requests: Sequence[Request],
    max_new_tokens: int,
    temperature: float = 1.0,
    routing_replay: bool = False,
) -> dict[str, Any]:
    """`learner` must hold master weights. Decoding ignores EOS, and runs outside CUDA graphs to be seen."""
    count = len({request.prompt_ids for request in requests})
    require(count == len(requests), "the number of distinct prompts", count, "be that of the requests")
    tokens, sampler_rows = _token_orders(requests, max_new_tokens)
    scorer = Learner(learner, temperature, len(tokens), replay_routes=routing_replay)
    sampling = Recorder(sampler)
    decoder = Sampler(sampler, len(requests), record_routes=True, graphs=False, speculate="off")
    with sampling.attached():
        responses = decoder.generate(requests, Sampling(max_new_tokens, (), temperature))
    if decoder.preemptions:
        raise UsageError("the cache cannot hold all responses at once. Lower --prompts or --max-new-tokens.")
    learning = Recorder(learner)
    with learning.attached():
        scored = scorer.run(responses).logprobs.cpu().flatten()
    rows = _differences(learning.records(torch.arange(len(tokens))), sampling.records(sampler_rows), tokens)
    sampled = torch.from_numpy(np.concatenate([response.sampler_logprobs for response in responses]))
    predicting = [(index, at) for index, at in tokens if at >= len(requests[index].prompt_ids) - 1]
    ours = Record(scored, experts=None, replayed=False)
    theirs = Record(sampled, experts=None, replayed=False)
    rows.append(_compared(Place("end", "log-probs", "output"), ours, theirs, predicting))
    stale = stale_weights(learner, sampler)
    first = next((row for row in rows if row["differing_share"]), None)
    return {
        "aligned": first is None and not stale,
        "tokens": len(tokens),
        "gap_mean_abs": float((scored - sampled).abs().mean()),
        "stale_weights": stale,
        "first_difference": first,
        "by_depth": _by_depth(rows),
        "operations": rows,
    }


def _by_depth(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each layer: the residual stream that enters it, and its largest shares of unequal codes and experts."""
    depths = []
    for layer, group in itertools.groupby(rows, lambda row: row["layer"]):
        own = list(group)
        shares = {
            f"{part}_share": max((row["differing_share"] for row in own if row["part"] == part), default=None)
            for part in ("codes", "experts")
        }
        depths.append({"layer": layer, "relative_difference": own[0]["relative_difference"]} | shares)
    return depths


def align_models(config: AlignConfig, notify: Callable[[str], None] = print) -> dict[str, Any]:
    probe = config.probe(notify)
    hardware = config.hardware()
    recipe = config.with_accurate_cache(config.sampler_recipe).with_cache(config.sampler_recipe)
    other = None if config.sampler_model is None else locate(config.sampler_model)
    same_shape = other is None or read_config(other.base) == read_config(probe.folder)
    require_setting(config, "sampler_model", same_shape, "have the same architecture as the model")
    own = get_recipe(config.recipe).replace(kv_cache=recipe.kv_cache)
    learner = sampler = load_model(probe.source, own, *hardware, storage=config.weights)
    if other is not None:
        sampler = load_model(other, recipe, *hardware, False, config.weights, trained_scales=False)
    elif recipe != own:
        sampler = in_other_precision(learner, recipe, storage=config.weights)
    return align(
        learner, sampler, probe.requests, config.max_new_tokens, config.temperature, config.routing_replay
    )
