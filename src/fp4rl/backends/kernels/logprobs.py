"""Log-probabilities and sampling. Both read the same partial sums, so they give the same bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import STABLE, cdiv, pair_total, power_of_two
from fp4rl.backends.records import Temperature, TokenScores, by_row

_SPAN = 4096


@triton.jit
def _scaled_span(
    logits: tl.tensor,
    row: tl.tensor,
    index: tl.tensor,
    inverse_temperature: tl.tensor,
    vocabulary: tl.constexpr,
    span: tl.constexpr,
) -> tl.tensor:
    columns = index * span + tl.arange(0, span)
    raw = tl.load(logits + row * vocabulary + columns, columns < vocabulary, float("-inf"))
    return raw.to(tl.float32) * inverse_temperature


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    return tl.where(top == float("-inf"), 0.0, top)


@Launcher
@triton.jit(do_not_specialize_on_alignment=["partials"])
def _partials_kernel(
    logits: tl.tensor,
    inverse_temperatures: tl.tensor,
    partials: tl.tensor,
    vocabulary: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """Sampler and learner launch this one compiled variant, so tl.sum's order is the same for both."""
    spans: tl.constexpr = (vocabulary + span - 1) // span
    program = tl.program_id(0).to(tl.int64)
    row, index = program // spans, (program % spans).to(tl.int32)
    scaled = _scaled_span(logits, row, index, tl.load(inverse_temperatures + row), vocabulary, span)
    top = tl.max(scaled)
    shifted = scaled - _finite(top)
    weights = tl.exp(shifted)
    tl.store(partials + 3 * program, top)
    tl.store(partials + 3 * program + 1, tl.sum(weights))
    tl.store(partials + 3 * program + 2, tl.sum(tl.where(weights > 0, weights * shifted, 0.0)))


@triton.jit
def _invert(weights: tl.tensor, fraction: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index at which the running sum passes `fraction` of the whole, and how far into it that is."""
    wide, indices = weights.to(tl.float64), tl.arange(0, weights.shape[0])
    running = tl.cumsum(wide, 0)
    target = fraction * tl.max(running)
    last_possible = tl.max(tl.where(weights > 0, indices, 0))
    index = tl.min(tl.where((running > target) & (weights > 0), indices, last_possible))
    weight = tl.sum(tl.where(indices == index, wide, 0.0))
    return index, 1 - (tl.sum(tl.where(indices == index, running, 0.0)) - target) / weight


@Launcher
@triton.jit(do_not_specialize_on_alignment=["tokens", "uniforms"])
def _finish_kernel(
    logits: tl.tensor,
    inverse_temperatures: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    uniforms: tl.tensor,
    scores: TokenScores,
    vocabulary: tl.constexpr,
    span: tl.constexpr,
    padded_spans: tl.constexpr,
) -> None:
    """With `uniforms`, draws the tokens first."""
    spans: tl.constexpr = (vocabulary + span - 1) // span
    row, indices = tl.program_id(0).to(tl.int64), tl.arange(0, padded_spans)
    inverse_temperature = tl.load(inverse_temperatures + row)
    at = partials + 3 * (row * spans + indices)
    tops = tl.load(at, indices < spans, float("-inf"))
    top = tl.max(tops)
    decay = tl.exp(tops - top)
    weights = tl.load(at + 1, indices < spans, 0.0) * decay
    total = pair_total(weights)
    log_total = tl.log(total)
    if uniforms is None:
        token = tl.load(tokens + row)
        moments = tl.load(at + 2, indices < spans, 0.0) * decay + weights * (_finite(tops) - top)
        tl.store(scores.entropy + row, log_total - tl.sum(moments) / total)
        tl.store(scores.log_normalizer + row, top + log_total)
    else:
        chosen, fraction = _invert(weights, tl.load(uniforms + row))
        scaled = _scaled_span(logits, row, chosen, inverse_temperature, vocabulary, span)
        token = (chosen * span + _invert(tl.exp(scaled - tl.max(scaled)), fraction)[0]).to(tl.int64)
        tl.store(tokens + row, token)
    logit = tl.load(logits + row * vocabulary + token).to(tl.float32)
    tl.store(scores.logprobs + row, logit * inverse_temperature - top - log_total)


def _span(vocabulary: int) -> int:
    return min(power_of_two(vocabulary), _SPAN)


def _reduce(logits: Tensor, tokens: Tensor, uniforms: Tensor | None, temperature: Temperature) -> TokenScores:
    logits = logits.contiguous()
    rows, vocabulary = logits.shape
    span = _span(vocabulary)
    spans = cdiv(vocabulary, span)
    partials = logits.new_empty(rows, spans, 3, dtype=torch.float32)
    scores = TokenScores(*(partials.new_empty(rows) for _ in TokenScores._fields))
    inputs = (logits, by_row(temperature, logits).reciprocal().float(), partials)
    _partials_kernel[(rows * spans,)](*inputs, vocabulary, span, **STABLE)
    sizes, warps = (vocabulary, span, power_of_two(spans)), 1 if uniforms is None else 8
    _finish_kernel[(rows,)](*inputs, tokens, uniforms, scores, *sizes, num_warps=warps, **STABLE)
    return scores


def score(logits: Tensor, tokens: Tensor, temperature: Temperature) -> TokenScores:
    return _reduce(logits, tokens, None, temperature)


def sample(logits: Tensor, uniforms: Tensor, temperature: Temperature) -> tuple[Tensor, Tensor]:
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    return tokens, _reduce(logits, tokens, uniforms, temperature).logprobs


@Launcher
@triton.jit(do_not_specialize_on_alignment=["tokens", "log_normalizer", "gradient"])
def _logits_gradient_kernel(
    logits: tl.tensor,
    inverse_temperature: tl.tensor,
    tokens: tl.tensor,
    log_normalizer: tl.tensor,
    gradient: tl.tensor,
    vocabulary: tl.constexpr,
    span: tl.constexpr,
) -> None:
    spans: tl.constexpr = (vocabulary + span - 1) // span
    row, index = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans
    columns = index * span + tl.arange(0, span)
    scaled = _scaled_span(logits, row, index, inverse_temperature, vocabulary, span)
    probabilities = tl.exp(scaled - tl.load(log_normalizer + row))
    chosen = (columns == tl.load(tokens + row).to(tl.int32)).to(tl.float32)
    result = (chosen - probabilities) * (tl.load(gradient + row) * inverse_temperature)
    tl.store(logits + row * vocabulary + columns, result, columns < vocabulary)


def logits_gradient(
    logits: Tensor, tokens: Tensor, log_normalizer: Tensor, gradient: Tensor, temperature: float
) -> Tensor:
    logits = logits.contiguous()
    rows, vocabulary = logits.shape
    span = _span(vocabulary)
    _logits_gradient_kernel[(rows * cdiv(vocabulary, span),)](
        logits, 1 / temperature, tokens, log_normalizer, gradient.contiguous(), vocabulary, span, **STABLE
    )
    return logits
