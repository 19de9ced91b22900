import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM

from fp4rl.chat import Tokenizer
from fp4rl.learner import Learner
from fp4rl.models import find_model, load_model, save_model
from fp4rl.models.files.checkpoint import split_parameters
from tests.support.compare import assert_same, relative_error
from tests.support.models import ARCHITECTURES, save_with_tokenizer, transformers_model
from tests.support.responses import gradients, random_responses

pytestmark = pytest.mark.filterwarnings("ignore:Only .* positions")


def their_logprobs(model, response):
    ids = torch.tensor([[*response.prompt_ids, *response.token_ids]])
    logits = model(ids).logits[0, len(response.prompt_ids) - 1 : -1].float()
    return logits.log_softmax(-1).gather(1, ids[0, len(response.prompt_ids) :, None])[:, 0]


def with_their_routes(model, response):
    ids = torch.tensor([[*response.prompt_ids, *response.token_ids[:-1]]])
    seen = []
    routers = [module for name, module in model.named_modules() if name.endswith(("mlp.gate", "router"))]
    hooks = [
        router.register_forward_pre_hook(
            lambda module, inputs: seen.append(inputs[0].flatten(0, -2) @ next(module.parameters()).T)
        )
        for router in routers
    ]
    model(ids)
    for hook in hooks:
        hook.remove()
    logits = torch.stack(seen, dim=1)
    return dataclasses.replace(
        response, routes=logits.topk(model.config.num_experts_per_tok).indices.short().numpy()
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bf16_logprobs_and_gradients(tmp_path, device, architecture):
    theirs = transformers_model(architecture)
    ours = load_model(save_with_tokenizer(theirs, tmp_path, max_shard_size="200KB"), "bf16", device)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    responses = random_responses([tuple(range(30))] * 2, [70, 70])
    if ours.config.experts:
        # Rounding flips a few nearly tied choices, so the numbers are compared on the oracle's routes.
        responses = [with_their_routes(theirs, responses[0])] * 2
        assert Learner(ours).run(responses).flipped.max() <= 0.06 * 140
    learner = Learner(ours, replay_routes=ours.config.experts is not None)
    logprobs = learner.run(responses, lambda _, logprobs: logprobs.sum()).logprobs.cpu()
    expected = torch.stack([their_logprobs(theirs, response) for response in responses])
    # We round to BF16 between operations and the oracle does not.
    assert (logprobs - expected).abs().mean() < 0.015

    expected.sum().backward()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.copy_(parameter.grad)
    their_gradient = load_model(save_with_tokenizer(theirs, tmp_path / "gradient"), "bf16", device)
    for name, gradient in gradients(ours).items():
        assert relative_error(gradient, their_gradient.get_parameter(name)) < 0.04, name


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_transformers_loads_what_we_save(tmp_path, architecture):
    original = transformers_model(architecture)
    source = save_with_tokenizer(original, tmp_path / "source")
    save_model(load_model(source, "nvfp4", torch.device("cpu")), Tokenizer.load(source), tmp_path / "saved")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    for (name, parameter), expected in zip(loaded.named_parameters(), original.parameters(), strict=True):
        assert torch.equal(parameter, expected), name


def test_experts_load_from_transformers_fused_layout_too(tmp_path):
    theirs = transformers_model("qwen3-moe")
    split = load_model(save_with_tokenizer(theirs, tmp_path / "split"), "bf16")
    fused = load_model(save_with_tokenizer(theirs, tmp_path / "fused", save_original_format=False), "bf16")
    for ours, expected in zip(
        *(dict(split_parameters(m.config, m.named_parameters())).values() for m in (fused, split)),
        strict=True,
    ):
        assert_same(ours, expected)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
def test_a_real_model_is_as_close_to_fp32_as_transformers_own_bf16(name):
    folder = find_model(name)
    tokenizer = Tokenizer.load(folder)
    (prompt,) = tokenizer.encode_prompts(
        [[{"role": "user", "content": "A crate holds 12 jars. How many are in 7 crates?"}]]
    )
    (answer,) = tokenizer.encode(
        ["Each crate holds 12 jars, so 7 crates hold 7 times 12, which is 84 jars in all. " * 3]
    )
    (response,) = random_responses([prompt], [len(answer)])
    response.token_ids[:] = answer
    ours = Learner(load_model(folder, "bf16", trainable=False)).run([response]).logprobs[0].cpu()
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        in_fp32, in_bf16 = their_logprobs(theirs, response), their_logprobs(theirs.bfloat16(), response)
    print(
        f"from FP32: ours {(ours - in_fp32).abs().mean():.4f}, theirs {(in_bf16 - in_fp32).abs().mean():.4f}"
    )
    assert (ours - in_fp32).abs().mean() < 1.5 * (in_bf16 - in_fp32).abs().mean()
