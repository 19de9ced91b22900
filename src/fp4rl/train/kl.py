"""What the sampler's precision costs the model, measured on a run's first rollout."""

import bisect
import itertools
from collections.abc import Sequence

from fp4rl.diagnostics.kl import mean_kl
from fp4rl.models import Decoder
from fp4rl.models.adapters.frozen import streamed_bf16
from fp4rl.policy.masters import MasterWeights
from fp4rl.response import Response
from fp4rl.train.config import TrainConfig

_TOKENS = 8192


def _published_in_bf16(masters: MasterWeights, config: TrainConfig) -> Decoder:
    """Read from its files a layer at a time. A preparation has moved the masters away from it."""
    model = masters.model
    empty = Decoder(model.config, "bf16", model.device, model.backend)
    source = config.origin()
    published = streamed_bf16(source.base, empty, lender=model if model.lora else None)
    if source.adapter:
        published.set_adapters(model.lora, model.adapters())
    return published


def kl_from_bf16(masters: MasterWeights, config: TrainConfig, responses: Sequence[Response]) -> float:
    """KL(the given model in BF16 ‖ sampler) a token. Under torchrun, all ranks call this with the same responses."""
    ends = list(itertools.accumulate(len(response.prompt_ids) + len(response) for response in responses))
    count = max(bisect.bisect_right(ends, _TOKENS), 1)
    # Without routes and top tokens, which only the rank that sampled a response has.
    bare = [Response(r.prompt_ids, r.token_ids, loss_mask=r.loss_mask) for r in responses[:count]]
    reference = masters.in_bf16() if config.prepare == "none" else _published_in_bf16(masters, config)
    return mean_kl(reference, masters.sampler_model, bare, _TOKENS)


def describe_kl(kl: float, masters: MasterWeights) -> str:
    return f"KL from the given model in BF16 to {masters.sampler_model.recipe.name}: {kl:.3g} a token."
