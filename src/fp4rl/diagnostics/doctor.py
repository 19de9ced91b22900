"""A short self-check of each recipe on this machine."""

import importlib.util
from dataclasses import dataclass

import torch

from fp4rl.backends import BackendName, get_backend
from fp4rl.backends.selection import obstacle
from fp4rl.backends.self_check import product_error
from fp4rl.errors import Fp4rlError
from fp4rl.learner import Learner
from fp4rl.models import Decoder, ModelConfig
from fp4rl.models.architecture.presets import QWEN3_4B, TINY_SHAPE
from fp4rl.recipes import Recipe
from fp4rl.sampler import Sampler, Sampling, group_requests

# FP8 tensor cores keep about 14 bits of a running sum; everything else is far closer.
_PRODUCT_TOLERANCE = 2e-3
_EXTRAS = {
    "trl": "the TRL trainer",
    "datasets": "reading data from the hub",
    "tensorboard": "the TensorBoard sink",
    "wandb": "the W&B sink",
}


@dataclass(frozen=True)
class RecipeCheck:
    recipe: str
    backend: str
    arithmetic: str
    exact: bool
    product_error: float | None = None
    gap_max_abs: float | None = None
    fault: str | None = None


def _gap_and_gradient(model: Decoder) -> tuple[float, float]:
    responses = Sampler(model, max_batch=4).generate(group_requests([range(3, 20)], 4, 0, 0), Sampling(8))
    scored = Learner(model).run(responses, lambda _, logprobs: logprobs.sum()).logprobs.cpu()
    sampled = torch.stack([torch.from_numpy(response.sampler_logprobs) for response in responses])
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    return float((scored - sampled).abs().max()), float(norm)


def check_recipe(recipe: Recipe, backend_name: BackendName, device: torch.device) -> RecipeCheck:
    """One product against FP64, then a tiny model's rollout and update."""
    exact = recipe.obstacle_to_exactness is None and backend_name != "blackwell"
    backend = get_backend(backend_name, device, exact)
    about = (recipe.name, backend.name, backend.arithmetic(recipe), exact)
    # The NVFP4 cache's kernels take no smaller heads.
    shape = QWEN3_4B | TINY_SHAPE | ({"head_dim": 64} if recipe.kv_cache == "nvfp4" else {})
    try:
        error = product_error(backend, recipe, device)
        gap, norm = _gap_and_gradient(
            Decoder(ModelConfig.from_dict(shape), recipe, device, backend).randomize(0)
        )
    except (Fp4rlError, RuntimeError) as failure:
        return RecipeCheck(*about, fault=str(failure).strip().splitlines()[0])
    faults = {
        "a product is off": not error < _PRODUCT_TOLERANCE,
        "the gap is not zero": exact and gap != 0,
        "the gradient is zero or not finite": not 0 < norm < torch.inf,
    }
    return RecipeCheck(*about, error, gap, "; ".join(name for name, found in faults.items() if found) or None)


def missing_pieces(device: torch.device) -> dict[str, str]:
    """What is unavailable here, and why."""
    missing = {
        f"backend {name}": reason
        for name in ("portable", "hopper", "blackwell")
        if (reason := obstacle(name, device))
    }
    if torch.version.hip:
        missing["NVIDIA's GPUs"] = "this is a ROCm build of torch"
    elif torch.version.cuda is None:
        missing["GPUs"] = "this is a CPU build of torch"
    elif "backend hopper" not in missing and importlib.util.find_spec("cuda") is None:
        missing["the packed-weight kernel"] = "it needs cuda-bindings, which is not installed"
    for extra, feature in _EXTRAS.items():
        if importlib.util.find_spec(extra) is None:
            missing[feature] = f"it needs the `{extra}` extra"
    return missing
