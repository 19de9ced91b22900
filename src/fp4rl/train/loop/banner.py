"""What a run says about itself before it starts."""

from fp4rl.models import Decoder
from fp4rl.nn import coverage
from fp4rl.train.record import hardware_name


def describe_model(model: Decoder, role: str = "Recipe") -> list[str]:
    return [
        f"{role}: {model.recipe.name}, {model.recipe.kv_cache.upper()} KV cache; {coverage(model)}",
        f"Arithmetic: {model.backend.arithmetic(model.recipe)}",
    ]


def describe_backend(model: Decoder) -> str:
    return f"Backend: {model.backend.name} on {hardware_name(model.device)}"


def describe_exactness(learner: Decoder, sampler: Decoder) -> str:
    if sampler is not learner:
        return "Gap: not zero, because learner and sampler use different recipes"
    if not learner.backend.exact:
        obstacle = learner.recipe.obstacle_to_exactness
        return "Gap: not zero, because exact mode is off" + (f" and {obstacle}" if obstacle else "")
    return "Gap: exact mode, so learner and sampler agree to the bit"
