"""What the sampler's precision costs the model, measured on a run's first rollout."""

import bisect
import itertools
from collections.abc import Sequence

from fp4rl.diagnostics.kl import mean_kl
from fp4rl.policy.masters import MasterWeights
from fp4rl.response import Response

_TOKENS = 8192
# Around this, SmolLM2-1.7B loses several points on GSM8K.
_LARGE_KL = 0.05


def kl_from_bf16(masters: MasterWeights, responses: Sequence[Response]) -> float:
    """KL(masters in BF16 ‖ sampler) a token. Under torchrun, all ranks call this with the same responses."""
    ends = list(itertools.accumulate(len(response.prompt_ids) + len(response) for response in responses))
    count = max(bisect.bisect_right(ends, _TOKENS), 1)
    # Without routes and top tokens, which only the rank that sampled a response has.
    bare = [Response(r.prompt_ids, r.token_ids, loss_mask=r.loss_mask) for r in responses[:count]]
    return mean_kl(masters.in_bf16(), masters.sampler_model, bare, _TOKENS)


def describe_kl(kl: float, masters: MasterWeights) -> str:
    model = masters.sampler_model
    line = f"KL from the {'base' if model.lora else 'master weights'} in BF16 to {model.recipe.name}: {kl:.3g} a token."
    if kl <= _LARGE_KL or not model.has_nvfp4_weights:
        return line
    if model.input_moments():
        return f"{line} The model is prepared already. A recipe with more bits would lose less accuracy."
    return (
        f"{line} That is large: a pretrained model can lose much of its accuracy to it. Run `fp4rl prepare` with "
        "this recipe first, and train from its result."
    )
