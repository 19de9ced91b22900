"""Digests of what a version computes: python -m tests.support.fingerprints [recorded|all] > FILE

A release's checkout has a copy of its own, whose output this one's must equal.
"""

import hashlib
import json
import sys

import numpy as np
import torch

import fp4rl
from fp4rl import convert
from fp4rl.backends import get_backend
from fp4rl.diagnostics.kl import layer_harm
from fp4rl.diagnostics.layer_statistics import layer_statistics
from fp4rl.learner import Learner
from fp4rl.models import Decoder, ModelConfig
from fp4rl.nn import sync_weights
from fp4rl.policy import Models, Policy
from fp4rl.policy.masters import MasterWeights
from fp4rl.recipes import get_recipe
from fp4rl.recipes.builtin import BUILTIN_RECIPES
from fp4rl.runs.reproducibility import seeded
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.train import TrainConfig
from fp4rl.train.step import Sample, run_step
from tests.support.models import ARCHITECTURES, CPU, RELEASED_ARCHITECTURES, transformers_model
from tests.support.responses import PROMPTS, STOP_IDS

_UNRELEASED = ("nvfp4-mixed",)
RECIPES = [recipe.name for recipe in BUILTIN_RECIPES if recipe.name not in _UNRELEASED]


def digest(*arrays):
    found = hashlib.sha256()
    for array in arrays:
        if isinstance(array, torch.Tensor):
            array = None if array.is_meta else array.detach().contiguous().view(-1).view(torch.uint8).numpy()
        found.update(b"-" if array is None else np.ascontiguousarray(array).tobytes())
    return found.hexdigest()[:16]


def decoder(recipe, architecture, exact=True, **changes):
    """Its weights come from a raw bit stream, which is the same on every processor and in every version."""
    config = ModelConfig.from_dict(ARCHITECTURES[architecture] | changes)
    model, bits = Decoder(config, recipe, CPU, get_backend("reference", CPU, exact)), np.random.PCG64(0)
    for name, parameter in list(model.named_parameters()):
        even = bits.random_raw(parameter.numel()) % 4001 / 2000 - 1
        master = torch.tensor(even * even * even / 4 + ("norm" in name), dtype=torch.float32)
        model.set_parameter(name, master.view(parameter.shape))
    return model


def weight_bytes(model):
    return digest(*(part for _, layer in model.quantized_layers() for part in layer.quantized_weight()))


def sampled(responses):
    fields = ("token_ids", "sampler_logprobs", "routes", "top_ids", "top_logprobs")
    return {field: digest(*(getattr(response, field) for response in responses)) for field in fields}


def one_pass(recipe, architecture, exact=True, recompute="none"):
    """The digests of a forward pass, and the gradient."""
    torch.manual_seed(0)
    model = decoder(recipe, architecture, exact)
    sampler = Sampler(model, max_batch=4, cache_tokens=128, record_routes=True)
    responses = sampler.generate(group_requests(PROMPTS, 2, 0, 0), Sampling(20, STOP_IDS[:5], 0.9))
    scores = Learner(model, 0.9, 64, recompute).run(responses, lambda _, logprobs: logprobs.sum())
    found = {"bytes": weight_bytes(model), "learner": digest(scores.logprobs)} | sampled(responses)
    return found, [parameter.grad for parameter in model.parameters()]


def recorded_case(recipe, architecture):
    if get_recipe(recipe).obstacle_to_exactness:
        return {"bytes": weight_bytes(decoder(recipe, architecture, exact=False))}
    found, gradients = one_pass(recipe, architecture)
    return found | {"gradient_norms": [float(f"{gradient.norm():.4g}") for gradient in gradients]}


def recorded():
    cases = [(recipe, architecture) for recipe in RECIPES for architecture in ("qwen3", "granite-moe")]
    return {" ".join(case): recorded_case(*case) for case in cases}


def passes():
    for recipe in RECIPES:
        for index, architecture in enumerate(RELEASED_ARCHITECTURES):
            for exact in (False,) if get_recipe(recipe).obstacle_to_exactness else (False, True):
                recompute = ("mlp", "none", "layers")[(index + exact) % 3]
                found, gradients = one_pass(recipe, architecture, exact, recompute)
                yield (
                    f"{recipe} {architecture} {exact=} {recompute}",
                    found | {"gradients": digest(*gradients)},
                )


def samplings():
    model = decoder("nvfp4-hopper-fast", "granite-moe", logits_scaling=0.1)
    for options in (
        {"temperature": 0},
        {"top_k": 5},
        {"top_p": 0.8},
        {"top_k": 40, "top_p": 0.9, "temperature": 0.7},
    ):
        responses = Sampler(model, top_tokens=4).generate(
            group_requests(PROMPTS, 3, 0, 0), Sampling(24, **options)
        )
        yield f"sampling {options}", sampled(responses)


def long_head():
    """Logits in several chunks, which the backward pass makes again."""
    model = decoder("bf16", "llama3-tied")
    hidden = model.head.quantized_weight().expanded[:200].clone().requires_grad_()
    for name, tokens in {"one": torch.arange(200), "several": torch.arange(600).view(200, 3) % 272}.items():
        logprobs, entropy = model.head.logprobs(hidden, tokens, 0.7, chunk_tokens=64)
        logprobs.sum().backward()
        yield f"head, {name}", digest(logprobs, entropy, hidden.grad, model.head.weight.grad)


def training_step(policy, config, step):
    with seeded(config.seed, step, "rollout"):
        responses = policy.sample(PROMPTS, config.group_size, config.max_new_tokens)
    samples = list(map(Sample, responses, [0.0] * 6, [1.0, -1.0, 0.0, 0.0, -2.0, 2.0]))
    _, update, row = run_step(policy, config, step, lambda *_: (samples, {}))
    # In the release's order.
    last = ("loss", "grad_norm", "entropy", "micro_batches", "kl_to_start")
    metrics = {
        name: value for name, value in update.metrics.items() if name not in (*last, "time_statistics")
    }
    metrics |= {name: update.metrics[name] for name in last if name in update.metrics}
    # With several updates, the first release counted the last one's codes alone.
    changed = row["codes_changed_share"] if config.updates_per_rollout == 1 else 0.0
    return [sampled(responses), repr(metrics), changed, weight_bytes(policy.sampler_model)]


def training():
    options = [{"recipe": name, "exact": not get_recipe(name).obstacle_to_exactness} for name in RECIPES]
    options += [
        {"recipe": "bf16", "sampler_recipe": "nvfp4", "correction": "score-centering", "centering_tokens": 8},
        {"updates_per_rollout": 3, "kl_weight": 0.1, "exact": False, "calibrate_gate": 1},
        {"updates_per_rollout": 2, "recipe": "nvfp4-block", "exact": False},
    ]
    first = {"recipe": "nvfp4", "warmup_steps": 0, "decay_steps": 0, "reduction": "response"}
    for architecture in ("llama3-tied", "qwen3-moe-mixed"):
        for settings in options:
            config = TrainConfig(
                prompts_per_step=3, group_size=2, max_new_tokens=8, lr=1e-3, **first | settings
            )
            model, start = (decoder(config.recipes()[0], architecture, config.exact) for _ in range(2))
            masters = MasterWeights.sampling_in(config.recipes()[1], model, config.weights)
            policy = Policy(
                Models(masters, reference=start if config.kl_weight else None), config.policy_settings()
            )
            policy.stop_ids = STOP_IDS
            steps = [training_step(policy, config, step) for step in (1, 2)]
            yield f"training {architecture} {settings}", [steps, digest(*model.parameters())]


def converted():
    ids = torch.arange(48).view(2, 24)
    for recipe in RECIPES:
        for architecture in ("qwen2", "qwen3-moe", "granite-moe"):
            torch.manual_seed(0)
            model = convert(transformers_model(architecture), recipe, quiet=True)
            before = model(ids).logits
            sync_weights(model)
            model(ids, labels=ids).loss.backward()
            yield f"convert {recipe} {architecture}", digest(before, *(p.grad for p in model.parameters()))


def diagnostics():
    for architecture in ("qwen3", "qwen3-moe"):
        plain, model = decoder("bf16", architecture), decoder("nvfp4", architecture)
        responses = Sampler(plain).generate(group_requests(PROMPTS, 1, 0, 0), Sampling(8))
        yield f"harm {architecture}", layer_harm(plain, model, responses)
        yield f"statistics {architecture}", list(layer_statistics(model, model.named_parameters(), responses))


def everything():
    parts = (passes, samplings, long_head, training, converted, diagnostics)
    return {"source": fp4rl.__file__} | {name: found for part in parts for name, found in part()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = {"recorded": recorded, "all": everything}[sys.argv[1]]()
    print(
        "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items()) + "\n}"
    )
