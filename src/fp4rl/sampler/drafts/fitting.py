"""Fits the drafter to the hidden states that decoding computes anyway."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from fp4rl.backends.layout import to_device
from fp4rl.sampler.drafts.drafter import DEPTH, Drafter, weight_count
from fp4rl.sampler.scheduler import Indices

EXAMPLES = 2048
"""In an update."""
_KEPT_ROWS = 32768
_RATE = 3e-4
_WARMUP_UPDATES = 20
_COLUMN_UPDATES = 16
"""How often the drafter's columns are chosen anew."""
_SLOWING_UPDATES = 1000
"""After each so many, an update waits for more new tokens, since it gains less."""
# The BF16 weight, its FP32 master, and Adam's two moments.
_WEIGHT_BYTES = 2 + 4 + 8


def held_bytes(model_width: int) -> int:
    """What a drafter and its fitting keep between rollouts."""
    return weight_count(model_width) * _WEIGHT_BYTES + _KEPT_ROWS * 2 * model_width * 2


def oldest_kept_row(decoded_rows: int) -> int:
    """The first serial whose features no later row has replaced."""
    return max(decoded_rows - _KEPT_ROWS, 0)


class _Adam:
    """torch.optim.Adam would import torch's compiler, which stalls decoding for over a second."""

    def __init__(self, weights: Tensor) -> None:
        self.master = weights.float().requires_grad_()
        self._mean = torch.zeros_like(self.master)
        self._mean_square = torch.zeros_like(self.master)
        self._steps = self.master.new_zeros(())

    @torch.no_grad()
    def step(self, gradient: Tensor, rate: float) -> None:
        adam(
            [self.master],
            [gradient],
            [self._mean],
            [self._mean_square],
            max_exp_avg_sqs=[],
            state_steps=[self._steps],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.95,
            lr=rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )


class Fitter:
    """Keeps the features of the latest rows that were decoded. A row's serial counts all rows before it."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._features = drafter.flat.new_zeros(_KEPT_ROWS, len(drafter.mean))
        self._labels = drafter.columns.new_zeros(_KEPT_ROWS, 3)
        """The token that each row sampled, and the copy table's guess at it with its kind."""
        self._serials = np.full((2, _KEPT_ROWS), -1, np.int64)
        """Of each labelled row, and of the row before it in its response."""
        self._new_tokens = 0
        self._chance = np.random.default_rng(0)
        self._optimizer: _Adam | None = None
        self._warmed_up = 0

    def store(self, serials: Tensor, hidden: Tensor, middle: Tensor) -> None:
        self._features.index_copy_(0, serials % _KEPT_ROWS, torch.cat([hidden, middle], 1))

    def features(self, serials: Tensor) -> Tensor:
        """Those of a row that is no longer kept are another row's, which only makes a draft worse."""
        return self._features[serials % _KEPT_ROWS]

    def label(self, serials: Indices, earlier: Indices, labels: Tensor) -> None:
        """For rows whose tokens were kept. `earlier` is -1 where a response or a turn begins."""
        places = serials % _KEPT_ROWS
        self._serials[:, places] = serials, earlier
        self._labels[to_device(torch.from_numpy(places), labels.device)] = labels
        counts = self._drafter.counts
        counts.index_add_(0, labels[:, 0], counts.new_ones(len(labels)))
        self._new_tokens = min(self._new_tokens + len(serials), _KEPT_ROWS)

    @property
    def _tokens_per_update(self) -> float:
        return EXAMPLES * min(0.5 + self._drafter.updates / _SLOWING_UPDATES, 4)

    @property
    def is_due(self) -> bool:
        return self._new_tokens >= self._tokens_per_update

    def update(self, decoded_rows: int, hit_rates: Tensor) -> None:
        self._new_tokens -= int(self._tokens_per_update)
        chains = self._chains(oldest_kept_row(decoded_rows))
        if not chains.size:
            return
        drawn = chains[:, self._chance.integers(chains.shape[1], size=EXAMPLES)]
        # A caller may have switched gradients off in either way.
        with torch.inference_mode(False):
            self._descend(to_device(torch.from_numpy(drawn), self._features.device), hit_rates.clone())

    def _chains(self, oldest: int) -> Indices:
        """[1 + DEPTH, count]: the places of rows that follow each other in a response, and are all still kept."""
        own, earlier = self._serials
        chains = [own]
        is_whole = own >= oldest
        for _ in range(DEPTH):
            chains.insert(0, earlier[chains[0] % _KEPT_ROWS])
            is_whole &= chains[0] >= oldest
        return np.stack(chains)[:, is_whole] % _KEPT_ROWS

    def _descend(self, chains: Tensor, hit_rates: Tensor) -> None:
        drafter = self._drafter
        # One NaN of a diverging model would spoil the drafter for good.
        features = self._features[chains].nan_to_num_(0, 0, 0)
        tokens, guesses, kinds = self._labels[chains].unbind(2)
        drafter.follow_statistics(features[0])
        if drafter.updates < _COLUMN_UPDATES or drafter.updates % _COLUMN_UPDATES == 0:
            drafter.choose_columns()
        if self._optimizer is None:
            self._optimizer = _Adam(drafter.flat)
        master = self._optimizer.master
        with torch.enable_grad():
            weights = drafter.unflattened(master.bfloat16())
            state = drafter.start(weights, features[0])
            losses = []
            for step in range(1, 1 + DEPTH):
                prediction = drafter.predict(
                    weights, state, tokens[step - 1], guesses[step], kinds[step], hit_rates
                )
                hidden = features[step].chunk(2, 1)[0]
                losses.append(drafter.loss(prediction, guesses[step], tokens[step], hidden))
                state = prediction.state
            (gradient,) = torch.autograd.grad(losses, master)
        self._warmed_up = min(self._warmed_up + 1, _WARMUP_UPDATES)
        rate = _RATE * self._warmed_up / _WARMUP_UPDATES / math.sqrt(1 + drafter.updates / _SLOWING_UPDATES)
        self._optimizer.step(gradient, rate)
        drafter.flat.copy_(master.detach())
        drafter.updates += 1
