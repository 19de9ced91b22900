"""Adapters keep the gap at zero, and their base stays frozen."""

import pytest
import torch

from fp4rl.backends import Dispatch, Quantized, get_backend
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.learner import Learner
from fp4rl.models import LoRA
from fp4rl.models.adapters.frozen import bare_base
from fp4rl.sampler import Sampler, Sampling, group_requests
from tests.support.adapters import adapted_decoder, adapter_gradient
from tests.support.compare import BF16_ROUNDING, assert_same, on_cpu, relative_error
from tests.support.models import random_decoder
from tests.support.responses import sample, sampler_logprobs


def total(indices, logprobs):
    return logprobs.sum()


@pytest.mark.parametrize(
    ("recipe", "architecture", "lora"),
    [
        ("nvfp4-hopper-fast", "llama", LoRA(16)),
        ("nvfp4", "qwen3", LoRA(1, targets=("q_proj", "v_proj", "up_proj"))),
        ("nvfp4-hopper-w4a8", "qwen3-moe-mixed", LoRA(5)),
        ("nvfp4-w4a16", "qwen3-moe", LoRA(4, experts="separate")),
        ("fp8", "granite-moe", LoRA(8, 8.0)),
    ],
)
def test_the_gap_is_zero_however_the_learner_works(device, recipe, architecture, lora):
    model = adapted_decoder(recipe, architecture, device, lora=lora)
    responses = sample(model, group_size=2 if device.type == "cpu" else 24, max_new_tokens=10)
    sampled, gradients = sampler_logprobs(responses), []
    for tokens, recompute in ((4096, "none"), (4096, "mlp"), (4096, "layers"), (40, "none")):
        assert_same(Learner(model, 0.9, tokens, recompute).run(responses, total).logprobs, sampled)
        gradients.append(adapter_gradient(model))
    # A GPU's backward pass may sum in any order.
    tolerance = 0.02 if device.type == "cuda" else 0
    assert max(relative_error(other, gradients[0]) for other in gradients[1:3]) <= tolerance
    assert (Learner(bare_base(model), 0.9).run(responses).logprobs.cpu() - sampled).abs().mean() > 0.01
    assert not any(parameter.requires_grad for parameter in model.base_parameters().values())


def test_the_same_weights_serve_a_backend_in_exact_mode(device):
    inexact = random_decoder("bf16", device=device, backend=get_backend("auto", device, exact=False))
    model = bare_base(inexact, get_backend("auto", device))
    assert_same(
        sampler_logprobs(sample(model)), sampler_logprobs(sample(random_decoder("bf16", device=device)))
    )
    for (_, ours), (_, theirs) in zip(model.quantized_layers(), inexact.quantized_layers(), strict=True):
        assert ours.quantized_weight().expanded is theirs.quantized_weight().expanded
        assert ours.backend_on(device).exact and not theirs.backend_on(device).exact


def test_a_sampler_follows_each_sync_of_the_adapters(device):
    model = adapted_decoder("nvfp4-hopper-fast", "qwen3-moe", device)
    sampler, requests, seen = Sampler(model, 4), group_requests([(3, 4, 5)], 4, 0, 0), []
    for _ in range(2):
        responses = sampler.generate(requests, Sampling(6))
        seen.append(sampler_logprobs(responses))
        assert_same(Learner(model).run(responses).logprobs, seen[-1])
        for parameter in model.adapter_parameters().values():
            parameter.detach().mul_(1.5)
        model.sync()
    assert not torch.equal(*seen)


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("experts", [0, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_add_product(hopper, device, rows, experts, transposed):
    out, x = (torch.randn(rows, width).to(device, torch.bfloat16) for width in (152, 48))
    shape = (experts, 152, 48) if experts else (152, 48)
    weight = torch.randn(shape).to(device, torch.bfloat16)
    weight = weight.mT.contiguous().mT if transposed else weight
    counts, sources = torch.tensor([1, 0, rows - 1]), torch.randint(rows, (rows,))
    dispatch = Dispatch(counts.int().to(device), sources.int().to(device)) if experts else None
    expected, arguments = out.to("cpu", copy=True), (Quantized(x), Quantized(weight), dispatch)
    hopper.add_product(out, *arguments)
    ReferenceBackend().add_product(expected, *on_cpu(arguments))
    assert relative_error(out, expected) < BF16_ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
def test_an_added_rows_bits_do_not_depend_on_the_batch(hopper, device):
    start, x, weight = (
        torch.randn(size).to(device, torch.bfloat16) for size in ((2048, 5120), (2048, 48), (5120, 48))
    )
    results = [start[:rows].clone() for rows in (2048, 1, 24, 256, 300)]
    for out in results:
        hopper.add_product(out, Quantized(x[: len(out)]), Quantized(weight), None)
        assert_same(out, results[0][: len(out)])


@pytest.mark.parametrize(("rank", "depth"), [(16, 96), (48, 1120), (80, 704)])
def test_a_dense_adapter_adds_the_same_bits_in_one_call_or_two_and_in_any_batch(kernels, device, rank, depth):
    rows, columns = (3, 72) if device.type == "cpu" else (1100, 3000)
    shapes = ((rows, columns), (rows, depth), (rank, depth), (columns, rank))
    start, x, lora_a, lora_b = (torch.randn(shape).to(device, torch.bfloat16) for shape in shapes)
    base = Quantized(torch.empty(columns, depth, device="meta"))
    expected, whole = start.to("cpu", copy=True), start.clone()
    ReferenceBackend().add_adapter(expected, *on_cpu((x, lora_a, lora_b)), base)
    kernels.add_product(whole, Quantized(kernels.shrink(x, lora_a)), Quantized(lora_b), None)
    assert relative_error(whole, expected) < BF16_ROUNDING
    for count in (2,) if device.type == "cpu" else (1, 24, 384, rows):
        out = start[:count].clone()
        kernels.add_adapter(out, x[:count], lora_a, lora_b, base)
        assert_same(out, whole[:count])


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_side_product_reads_its_input_only_once_that_is_complete(hopper, device, is_dense):
    from tests.support.late_copy import late_copy

    inputs = torch.randn(8, 16, 1024).to(device, torch.bfloat16)
    weight, lora_a = (torch.randn(rows, 1024).to(device, torch.bfloat16) for rows in (256, 16))
    lora_b = torch.randn(256, 16).to(device, torch.bfloat16)
    x, graph = torch.zeros_like(inputs[0]), torch.cuda.CUDAGraph()

    def product(left, right):
        return hopper.matmul(Quantized(left), Quantized(right), torch.bfloat16, None, None)

    def layer(source):
        late_copy(source, x)
        out = product(x, weight)
        if not is_dense:
            return hopper.side_product(x, lora_a, None, out)
        hopper.add_adapter(out, x, lora_a, lora_b, Quantized(weight))
        return out

    def expected(source):
        if not is_dense:
            return product(source, lora_a)
        return product(source, weight) + product(hopper.shrink(source, lora_a), lora_b)

    layer(inputs[-1])
    # Only in a graph do the kernels follow closely.
    with torch.cuda.graph(graph):
        found = [layer(source) for source in inputs]
    graph.replay()
    assert_same(torch.stack(found), torch.stack([expected(source) for source in inputs]))


def test_the_kernels_agree_with_each_other_and_with_the_reference(hopper, device):
    unchecked = type("Unchecked", (type(hopper),), {"check_attention": print})()
    model, reference = (
        adapted_decoder("bf16", "qwen3-moe", device, backend, num_hidden_layers=1)
        for backend in (unchecked, get_backend("reference", device))
    )
    responses = sample(model, [(3, 4, 5)], group_size=2, max_new_tokens=2, stop_ids=())
    assert_same(Learner(model, 0.9).run(responses, total).logprobs, sampler_logprobs(responses))
    Learner(reference, 0.9).run(responses, total)
    # Each side rounds to BF16 some twenty times on the way.
    assert relative_error(adapter_gradient(model), adapter_gradient(reference)) < 0.03
