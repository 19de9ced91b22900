"""Static activation scales in training: fixed within a step, and moved after it by what the learner saw."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fp4rl.errors import Fp4rlError, UsageError
from fp4rl.formats.outer_scale import outer_amax
from fp4rl.learner import Learner
from fp4rl.models import Decoder
from fp4rl.models.files.static_scales import scaled_layers, set_static_amax, static_amax
from fp4rl.models.network.hooks import observing_projections
from fp4rl.nn import QuantizedLayer
from fp4rl.nn.static_scales import covering_amax
from fp4rl.policy.ranks.world import World
from fp4rl.response import Response

SCALING_PROMPTS = 32
"""How many prompts the first scales are taken from."""
# A maximum falls only when it is this far above a step's inputs, so that a quiet step forgets no rare token.
_MOST_HEADROOM = 8


class StaticScales:
    """Every rank makes the same calls. The scales in the model's stores are the whole state."""

    def __init__(self, model: Decoder, world: World, reference: Decoder | None = None) -> None:
        """A `reference` has the model's recipe, and takes its scales."""
        self.model = model
        self.world = world
        self._models = [model] if reference is None else [model, reference]
        self._layers = scaled_layers(model)
        if not self._layers:
            raise UsageError(
                f"static_scales is true, but recipe {model.recipe.name!r} leaves all of this model in BF16."
            )
        for name, layer in self._layers.items():
            if layer.quantized_weight().amax is None:
                raise UsageError(
                    f"static_scales is true, but the base's {name} has unequal outer scales, which no export can "
                    "hold. Use a base from BF16 files."
                )
        self._seen = torch.zeros(len(self._layers), device=model.device)
        self._has_started = False

    def start(self, prompts: Sequence[tuple[int, ...]]) -> None:
        """A model that has no scales yet takes its first from these prompts, which are the same on all ranks."""
        if self._has_started:
            return
        self._set(self._held() if static_amax(self.model) else self._covering(prompts))
        self._has_started = True

    def _covering(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        own = self.world.share(len(prompts))
        # The learner reads all of a prompt to score one token after it.
        token = np.zeros(1, np.int64)
        with self.observing():
            Learner(self.model).run([Response(prompts[index] or (0,), token) for index in own])
        seen = self._take_seen()
        for name, largest in zip(self._layers, seen.tolist(), strict=True):
            if not np.isfinite(largest):
                raise Fp4rlError(f"the input of {name} is not finite, so it has no scale. Use another model.")
        return covering_amax(seen.masked_fill(seen == 0, 1.0))

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Surrounds passes of the model. The host never waits for the maxima."""
        places = dict(zip(self._layers, self._seen.split(1), strict=True))

        def observe(name: str, layer: QuantizedLayer, x: Tensor, *_: object) -> None:
            if name in places:
                torch.maximum(places[name], outer_amax(x, "tensor"), out=places[name])

        with observing_projections(self.model, observe):
            yield

    def advance(self) -> dict[str, float]:
        """Covers what was observed, and returns metrics. A layer that saw nothing finite keeps its scale."""
        if not self._has_started:
            raise UsageError("the static scales have no first values. Call start() before the first step.")
        seen = self._take_seen()
        held = self._held()
        needed = covering_amax(seen)
        is_usable = seen.isfinite() & needed.isfinite() & (seen > 0)
        moved = torch.where(is_usable, held.clamp(needed, needed * _MOST_HEADROOM), held)
        self._set(moved)
        return {
            "static_scales_changed": int((moved != held).sum()),
            "static_input_peak": float((seen / held).max()),
        }

    def _held(self) -> Tensor:
        return torch.cat(list(static_amax(self.model).values()))

    def _take_seen(self) -> Tensor:
        seen = self._seen.clone()
        self._seen.zero_()
        return self.world.gather(seen, "sync").amax(0) if self.world.is_distributed else seen

    def _set(self, maxima: Tensor) -> None:
        for model in self._models:
            set_static_amax(model, dict(zip(self._layers, maxima.split(1), strict=True)))
