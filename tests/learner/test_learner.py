import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp4rl.backends import get_backend
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.learner.packing import plan_micro_batches, rows_of
from fp4rl.objectives import LossSettings, Tokens, Totals, policy_loss
from tests.support.compare import BF16_ROUNDING, assert_same, relative_error
from tests.support.models import random_decoder
from tests.support.responses import flat_gradient, gradients, random_responses, sample, sampler_logprobs


def total(indices, logprobs):
    return logprobs.sum()


def policy_gradient(model, responses, reduction="response", **options):
    sampled = sampler_logprobs(responses).to(model.device)
    mask, advantages = sampled != 0, torch.tensor([1.0, -2.0, -0.5, 1.5], device=model.device)

    def loss(indices, logprobs):
        at = (indices, slice(logprobs.shape[1]))
        tokens = Tokens.of(logprobs, sampled[at], advantages[indices], mask[at])
        return policy_loss(tokens, LossSettings(reduction=reduction), Totals.of(mask))

    return Learner(model, **options).run(responses, loss).micro_batches, flat_gradient(model)


@pytest.mark.parametrize("reduction", ["response", "token"])
@pytest.mark.parametrize(
    "prompts", [[(1, 2), (3, 4), (5, 6), (7, 8)], [(1, 2, 3)] * 4], ids=["apart", "one group"]
)
def test_the_gradient_does_not_depend_on_micro_batching(device, prompts, reduction):
    model, responses = random_decoder(device=device), random_responses(prompts, [1, 3, 50, 200])
    counts, results = zip(
        *(policy_gradient(model, responses, reduction, micro_batch_tokens=n) for n in (999, 200, 1)),
        strict=True,
    )
    assert counts == (1, 2, 4)
    for result in results[1:]:
        # A shared prompt's gradient is rounded to BF16 once in each micro-batch that holds it.
        assert relative_error(result, results[0]) < BF16_ROUNDING


def test_sharing_a_prompt_changes_no_logprob_and_no_gradient(device):
    model = random_decoder(device=device)
    responses = random_responses([tuple(range(70))] * 3, [5, 80, 20])
    together = Learner(model).run(responses, total).logprobs, flat_gradient(model)
    assert_same(Learner(model, micro_batch_tokens=1).run(responses, total).logprobs, together[0])
    assert relative_error(flat_gradient(model), together[1]) < 3 * BF16_ROUNDING


@pytest.mark.parametrize("architecture", ["llama", "qwen3-moe"])
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-hopper-fast"])
def test_recomputation_saves_memory_and_changes_nothing(device, recipe, architecture):
    model, responses = (
        random_decoder(recipe, architecture, device),
        random_responses([(1, 2)] * 4, [9, 30, 4, 17]),
    )
    results, saved = [], []
    for recompute in ("none", "mlp", "layers"):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, sizes=sizes: sizes.append(t.nbytes) or t, lambda t: t
        ):
            results.append(policy_gradient(model, responses, recompute=recompute)[1])
        saved.append(sum(sizes))
    assert max(relative_error(result, results[0]) for result in results) < 1e-6
    assert saved[2] < saved[1] <= saved[0] and (saved[1] < saved[0] or "moe" in architecture)


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_every_response_whole_and_within_budget(seed):
    torch.manual_seed(seed)
    prompts = [(int(name),) * (int(name) + 1) for name in torch.randint(9, (12,)).sort().values]
    responses, budget = (
        random_responses(prompts, torch.randint(1, 40, (12,)).tolist()),
        int(torch.randint(10, 150, ())),
    )
    batches = plan_micro_batches(responses, range(12), budget)
    assert [index for batch in batches for group in batch for index in group] == list(range(12))
    for batch in batches:
        assert sum(rows_of(responses, group) for group in batch) <= budget or len(batch) == len(batch[0]) == 1
        assert all(len({responses[index].prompt_ids for index in group}) == 1 for group in batch)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_logits_follow_the_chunk_in_both_directions():
    head = random_decoder(vocab_size=4000, hidden_size=32).head
    hidden, tokens = torch.randn(512, 32).bfloat16().requires_grad_(), torch.randint(4000, (512,))
    results = {}
    for chunk in (512, 64):
        hidden.grad = head.weight.grad = None
        with LargestTensor() as forward:
            logprobs, _ = head.logprobs(hidden, tokens, 0.7, chunk)
        with LargestTensor() as backward:
            logprobs.sum().backward()
        assert forward.elements == backward.elements == chunk * 4000
        results[chunk] = logprobs, hidden.grad, head.weight.grad
    assert_same(results[64][0], results[512][0])
    assert max(relative_error(*pair) for pair in zip(results[64], results[512], strict=True)) < 1e-3


def test_routing_flips_are_counted_and_replay_removes_them(device):
    model = random_decoder(
        "bf16", "qwen3-moe", device, get_backend("auto", device, exact=False), num_experts=4
    )
    for layer in model.layers:
        layer.mlp.gate.weight.data *= 1e-3
    model.sync()
    responses = sample(model.twin("nvfp4"), record_routes=True)
    assert (Learner(model).run(responses).flipped > 0).tolist() == [True, True]
    assert Learner(model, replay_routes=True).run(responses, total).flipped.tolist() == [0, 0]
    assert all(gradient.any() for name, gradient in gradients(model).items() if "mlp.gate.weight" in name)
    with pytest.raises(UsageError, match="record_routes"):
        Learner(model, replay_routes=True).run([dataclasses.replace(responses[0], routes=None)])
    with pytest.raises(UsageError, match="no experts"):
        Learner(random_decoder(), replay_routes=True)


def test_running_out_of_memory_starts_over_aloud_and_counts_nothing_twice():
    model, responses = random_decoder(), random_responses([(1, 2), (3, 4)], [4, 4])
    Learner(model).run(responses, total)
    expected, failures = flat_gradient(model), [torch.OutOfMemoryError()]

    def fail_once(_):
        if failures:
            raise failures.pop()

    model.layers[0].input_layernorm.weight.register_hook(fail_once)
    with pytest.warns(UserWarning, match="smaller micro-batches"):
        Learner(model).run(responses, total)
    assert_same(flat_gradient(model), expected)


def test_micro_batches_that_a_lack_of_memory_makes_tiny_are_reported(monkeypatch, recwarn):
    model, responses = random_decoder(), random_responses([(1, 2), (3, 4)], [30, 30])
    Learner(model, micro_batch_tokens=40).run(responses, total)
    assert not recwarn
    monkeypatch.setattr("fp4rl.learner.memory.CPU_TOKENS", 40)
    with pytest.warns(UserWarning, match="many times slower"):
        Learner(model).run(responses, total)
