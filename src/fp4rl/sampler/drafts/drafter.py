"""A small network that guesses a model's next tokens from its hidden states.

It has no attention and so no cache. What it needs of earlier text comes from the copy table, whose guess is one of
its inputs, and one of its answers. It reads the model's embedding and head, and never writes to them.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.backends import ngrams
from fp4rl.models import Decoder

DEPTH = 2
"""How many tokens in a row it guesses. Further on, copying was as good on real rollouts, and costs less."""
COLUMNS = 8192
"""It tells the commonest tokens apart. Column 0 stands for all others, which it can only copy."""
_MOST_WIDTH = 1024
_BLOCKS = 2
# One is needed, and eight keep the product aligned.
_GATE_OUTPUTS = 8
_STATISTICS_RATE = 0.05

Weights = dict[str, Tensor]


def weight_shapes(model_width: int) -> dict[str, tuple[int, int]]:
    width = min(model_width, _MOST_WIDTH)
    shapes = {
        "features": (width, 2 * model_width),
        "tokens": (width, 2 * model_width),
        "kinds": (ngrams.KINDS, width),
        "out": (model_width + _GATE_OUTPUTS, width),
    }
    for block in range(_BLOCKS):
        shapes[f"gate_up.{block}"] = (4 * width, width)
        shapes[f"down.{block}"] = (width, 2 * width)
    return shapes


def weight_count(model_width: int) -> int:
    return sum(map(math.prod, weight_shapes(model_width).values()))


def _normalized(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


class Prediction(NamedTuple):
    """A mixture of a distribution over the columns and the copied guess."""

    state: Tensor
    logprobs: Tensor
    """FP32 [rows, columns]: of one token of each column."""
    copy_odds: Tensor
    """FP32 [rows]: the log-odds of the guess's share."""


class Drafter:
    """Its tensors are only ever written in place, since CUDA graphs read them."""

    def __init__(self, model: Decoder) -> None:
        """A new one gives the copy table's guesses, with the table's confidence."""
        self._model = model
        config, device = model.config, model.device
        self._shapes = weight_shapes(config.width)
        self.flat = torch.zeros(weight_count(config.width), dtype=torch.bfloat16, device=device)
        self.weights = self.unflattened(self.flat)
        generator = torch.Generator(device).manual_seed(0)
        for name, weight in self.weights.items():
            if not name.startswith(("out", "down")):
                weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)
        self.updates = 0
        self.mean = self.flat.new_zeros(2 * config.width)
        """Of the features: the last hidden state, and then the middle layer's residual stream."""
        self.deviation = self.flat.new_ones(2 * config.width)
        self.counts = torch.zeros(config.vocabulary, device=device)
        """How often each token was sampled."""
        columns = min(COLUMNS, config.vocabulary)
        self.columns = torch.zeros(config.vocabulary, dtype=torch.int64, device=device)
        """Each token's."""
        self._tokens = self.columns.new_zeros(columns)
        self._head = self.flat.new_zeros(columns, config.width)
        self._log_sizes = self.counts.new_zeros(columns)
        """Of how many tokens share each column's probability."""
        self._log_sizes[0] = math.log(config.vocabulary - columns + 1)

    def unflattened(self, flat: Tensor) -> Weights:
        parts = flat.split([math.prod(shape) for shape in self._shapes.values()])
        return {
            name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def state(self) -> dict[str, Tensor]:
        """With `updates`, all that is saved. After writing to it, call choose_columns()."""
        return self.weights | {"mean": self.mean, "deviation": self.deviation, "counts": self.counts}

    def choose_columns(self) -> None:
        """Takes the commonest tokens' rows of the model's present head. No weight belongs to a column."""
        head = self._model.head.quantized_weight().expanded
        common = self.counts.topk(len(self._tokens) - 1).indices
        self._tokens[1:] = common
        self.columns.zero_()
        self.columns[common] = torch.arange(1, len(self._tokens), device=head.device)
        self._head[0] = head.mean(0)
        self._head[1:] = head[common]
        self._head /= self._model.config.logits_divisor

    def follow_statistics(self, features: Tensor) -> None:
        deviation, mean = torch.std_mean(features, 0)
        rate = max(1 / (1 + self.updates), _STATISTICS_RATE)
        self.mean.lerp_(mean, rate)
        self.deviation.lerp_(deviation.clamp(min=1e-6), rate)

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's own, by column."""
        return F.linear(hidden, self._head)

    def start(self, weights: Weights, features: Tensor) -> Tensor:
        return F.linear(_normalized((features - self.mean) / self.deviation), weights["features"])

    def predict(
        self,
        weights: Weights,
        state: Tensor,
        tokens: Tensor,
        guesses: Tensor,
        kinds: Tensor,
        hit_rates: Tensor,
    ) -> Prediction:
        """What follows `tokens`. The last three are the copy table's."""
        embedding = self._model.embed_tokens.quantized_weight().expanded
        embedded = _normalized(F.embedding(torch.stack([tokens, guesses], 1), embedding)).flatten(1)
        x = torch.addmm(state + F.embedding(kinds, weights["kinds"]), embedded, weights["tokens"].T)
        for block in range(_BLOCKS):
            gate, up = F.linear(_normalized(x), weights[f"gate_up.{block}"]).chunk(2, 1)
            x = torch.addmm(x, F.silu(gate) * up, weights[f"down.{block}"].T)
        state = _normalized(x)
        out = F.linear(state, weights["out"])
        width = self._model.config.width
        hidden = torch.addcmul(self.mean[:width], out[:, :width], self.deviation[:width])
        logprobs = self.logits(hidden).log_softmax(1, dtype=torch.float32) - self._log_sizes
        return Prediction(state, logprobs, hit_rates[kinds].logit(1e-4) + out[:, width])

    def likeliest(self, prediction: Prediction, guesses: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, and their probabilities."""
        _, logprobs, odds = prediction
        best, column = logprobs.max(1)
        copied = torch.logaddexp(logprobs.gather(1, self.columns[guesses][:, None])[:, 0], odds)
        tokens = torch.where(copied >= best, guesses, self._tokens[column])
        return tokens, (torch.maximum(copied, best) - F.softplus(odds)).exp()

    def loss(self, prediction: Prediction, guesses: Tensor, sampled: Tensor, hidden: Tensor) -> Tensor:
        """The cross-entropy against the model's distribution at `hidden`, which says more than the token drawn."""
        _, logprobs, odds = prediction
        is_rare = self.columns[sampled] == 0
        logits = self.logits(hidden)
        # The rare tokens' total is not computed, so it is all or nothing, as sampled.
        logits[:, 0] = torch.where(is_rare, 1e4, -1e4)
        targets = logits.softmax(1, dtype=torch.float32)
        column = self.columns[guesses][:, None]
        guessed_share = torch.where(is_rare, guesses == sampled, targets.gather(1, column)[:, 0])
        copy_gain = F.softplus(odds - logprobs.gather(1, column)[:, 0])
        return (F.softplus(odds) - guessed_share * copy_gain - (targets * logprobs).sum(1)).mean()
