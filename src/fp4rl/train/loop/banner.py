"""What a run says about itself before it starts."""

from fp4rl.models import Decoder
from fp4rl.nn import coverage
from fp4rl.train.config import TrainConfig
from fp4rl.train.record import hardware_name


def describe_model(model: Decoder, role: str = "Recipe") -> list[str]:
    calibrated = "; calibrated block scales" if model.has_nvfp4_weights and model.input_moments() else ""
    return [
        f"{role}: {model.recipe.name}, {model.recipe.kv_cache.upper()} KV cache; {coverage(model)}{calibrated}",
        f"Arithmetic: {model.backend.arithmetic(model.recipe)}",
    ]


def describe_backend(model: Decoder) -> str:
    return f"Backend: {model.backend.name} on {hardware_name(model.device)}"


def describe_teacher(config: TrainConfig) -> list[str]:
    loss = f"{config.teacher_kl} KL with weight {config.teacher_weight:g}"
    return [f"Teacher: {config.teacher} in BF16, {loss}"] if config.teacher else []


def describe_exactness(learner: Decoder, sampler: Decoder) -> str:
    if sampler is not learner:
        differing = "weights" if sampler.recipe == learner.recipe else "recipes"
        return f"Gap: not zero, because learner and sampler use different {differing}"
    if not learner.backend.exact:
        obstacle = learner.recipe.obstacle_to_exactness
        return "Gap: not zero, because exact mode is off" + (f" and {obstacle}" if obstacle else "")
    return "Gap: exact mode, so learner and sampler agree to the bit"
