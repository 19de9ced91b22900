"""What a run says about itself before it starts."""

from fp4rl.models import Decoder
from fp4rl.nn import coverage
from fp4rl.nn.coverage import describe_arithmetic
from fp4rl.policy.settings import PolicySettings
from fp4rl.runs.reproducibility import hardware_name
from fp4rl.sampler import Sampler


def describe_recipe(model: Decoder, role: str) -> list[str]:
    calibrated = "; calibrated block scales" if model.has_nvfp4_weights and model.input_moments() else ""
    lines = [
        f"{role}: {model.recipe.name}, {model.recipe.kv_cache.upper()} KV cache; {coverage(model)}{calibrated}",
        f"Arithmetic: {describe_arithmetic(model.backend, model.recipe)}",
    ]
    if model.recipe.kv_cache == "nvfp4" and model.key_means is None:
        lines.append(
            "The model has no key means, so its cache loses more than it must. `fp4rl prepare` measures them."
        )
    if model.lost_fp8_cores:
        lines.append(
            f"The checkpoint's codes are used as they are. In {model.lost_fp8_cores} projections its scales are not "
            "FP8-exact, which forces the slower BF16 cores on a GPU. A base from BF16 files avoids that."
        )
    return lines


def _describe_adapters(model: Decoder) -> list[str]:
    if (lora := model.lora) is None:
        return []
    count = sum(parameter.numel() for parameter in model.adapter_parameters().values())
    adapts_experts = any(adapter.b.dim() == 3 for adapter in model.adapters().values())
    experts = f", {lora.experts} among experts" if adapts_experts else ""
    size = f"rank {lora.rank}, alpha {lora.scale * lora.rank:g}{experts}; {count:,} weights"
    return [f"Adapters: {size}, over a frozen base of {model.weight_bytes() / 2**30:.3g} GiB"]


def describe_model(model: Decoder, role: str = "Recipe") -> list[str]:
    return describe_recipe(model, role) + _describe_adapters(model)


def describe_backend(model: Decoder) -> str:
    return f"Backend: {model.backend.name} on {hardware_name(model.device)}"


def describe_drafts(sampler: Sampler) -> str:
    kinds = {
        "auto": "copied, and from a drafter that is fitted while sampling",
        "copy": "copied",
        "off": "none",
    }
    return f"Drafts: {kinds[sampler.speculate]}"


def describe_loss(settings: PolicySettings) -> str:
    if settings.loss_is_function:
        return f"loss {settings.loss}"
    return f"loss {settings.loss}, correction {settings.correction}"


def describe_teacher(settings: PolicySettings) -> str:
    return f"Teacher: {settings.teacher} in BF16, {settings.teacher_kl} KL with weight {settings.teacher_weight:g}"


def describe_exactness(learner: Decoder, sampler: Decoder) -> str:
    if sampler is not learner:
        differing = "weights" if sampler.recipe == learner.recipe else "recipes"
        return f"Gap: not zero, because learner and sampler use different {differing}"
    if not learner.backend.exact:
        obstacle = learner.recipe.obstacle_to_exactness
        return "Gap: not zero, because exact mode is off" + (f" and {obstacle}" if obstacle else "")
    return "Gap: exact mode, so learner and sampler agree to the bit"
