"""Gated DeltaNet: the reference against the recurrence as it is written, and the kernels against the reference."""

import pytest
import torch
import torch.nn.functional as F

from fp4rl.backends import PAGE_TOKENS, DecodeBatch, DeltaHeads, DeltaInputs, PackedLayout, RowRuns
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.backends.self_check import DELTA_RULE_ERROR, delta_rule_fault, random_delta_inputs
from fp4rl.backends.states import decoding_plan, prefill_plan, single_state_cache
from tests.support.compare import BF16_ROUNDING, assert_same, on_cpu, relative_error

REFERENCE = ReferenceBackend()
HEADS = DeltaHeads(key_heads=1, value_heads=2, key_dim=32, value_dim=32, taps=4)
CPU = torch.device("cpu")


def some(inputs, rows):
    return inputs._replace(qkv=inputs.qkv[rows], gates=inputs.gates[rows])


def token_by_token(inputs, heads):
    qkv, gates, kernel, log_rate, decay_bias = inputs
    padded = F.pad(qkv.T[None], (heads.taps - 1, 0))
    mixed = F.silu(F.conv1d(padded, kernel.view(-1, 1, heads.taps), groups=heads.channels))[0].T
    q, k, v = mixed.split([heads.key_heads * heads.key_dim] * 2 + [heads.outputs], 1)
    q, k = (F.normalize(x.unflatten(1, (heads.key_heads, -1)), dim=2) for x in (q, k))
    q, k = (x.repeat_interleave(heads.value_heads // heads.key_heads, 1) for x in (q / heads.key_dim**0.5, k))
    v = v.unflatten(1, (heads.value_heads, -1))
    strengths = gates[:, : heads.value_heads].sigmoid()
    decays = (-log_rate.exp() * F.softplus(gates[:, heads.value_heads :] + decay_bias)).exp()
    state, outputs = qkv.new_zeros(heads.value_heads, heads.key_dim, heads.value_dim), []
    for t in range(len(qkv)):
        state = state * decays[t, :, None, None]
        update = strengths[t, :, None] * (v[t] - torch.einsum("hkv,hk->hv", state, k[t]))
        state = state + k[t, :, :, None] * update[:, None]
        outputs.append(torch.einsum("hkv,hk->hv", state, q[t]).flatten())
    return torch.stack(outputs)


def test_the_reference_and_its_gradient_are_the_recurrence():
    heads = DeltaHeads(key_heads=2, value_heads=6, key_dim=8, value_dim=12, taps=3)
    layout = PackedLayout([(70, [2, 75])], CPU)
    inputs = DeltaInputs(
        *(part.bfloat16().to(part.dtype) for part in random_delta_inputs(heads, layout.rows, CPU))
    )
    rows = torch.cat([torch.arange(70), torch.arange(72, layout.rows)])
    leaves = DeltaInputs(*(part.double().requires_grad_() for part in inputs))
    expected = token_by_token(some(leaves, rows), heads)
    # The reference rounds after the convolution and at the end.
    assert relative_error(REFERENCE.delta_rule(inputs, heads, layout)[rows], expected) < 2 * BF16_ROUNDING
    gradient = (
        torch.zeros(layout.rows, heads.outputs).index_copy(0, rows, torch.randn(expected.shape)).bfloat16()
    )
    ours = REFERENCE.delta_rule_backward(gradient, inputs, heads, layout)
    for own, theirs in zip(ours, torch.autograd.grad(expected, leaves, gradient[rows].double()), strict=True):
        assert relative_error(own, theirs) < BF16_ROUNDING


@pytest.mark.parametrize(
    ("heads", "families", "repeats"),
    [
        (HEADS, [(37, [1, 35]), (0, [5]), (2, [3, 2])], False),
        # One token again and again, at full strength and with no decay, is the hardest system to solve.
        (HEADS._replace(value_heads=1), [(0, [70])], True),
        (DeltaHeads(1, 1, 128, 128, 4), [(3, [4])], False),
    ],
    ids=["families", "repeats", "split heads"],
)
def test_the_kernels_and_their_gradients(kernels, device, heads, families, repeats):
    layout, cpu_layout = (PackedLayout(families, place, padding=2) for place in (device, CPU))
    inputs = random_delta_inputs(heads, layout.rows, device)
    if repeats:
        qkv = inputs.qkv[:1] + 0.2 * inputs.qkv
        inputs = inputs._replace(qkv=qkv, gates=inputs.gates + 3, log_rate=inputs.log_rate - 3)
    # As in the model, the rows lie apart.
    inputs = inputs._replace(qkv=inputs.qkv.repeat(1, 2)[:, : heads.channels])
    expected = REFERENCE.delta_rule(on_cpu(inputs), heads, cpu_layout)
    assert relative_error(kernels.delta_rule(inputs, heads, layout), expected) < DELTA_RULE_ERROR
    gradient = torch.randn(expected.shape).bfloat16()
    ours = kernels.delta_rule_backward(gradient.to(device), inputs, heads, layout)
    theirs = REFERENCE.delta_rule_backward(gradient, on_cpu(inputs), heads, cpu_layout)
    # With repeats, the terms of the one head's two decay parameters all but cancel.
    for name, own, other in zip(DeltaInputs._fields[: 3 if repeats else 5], ours, theirs, strict=False):
        assert relative_error(own, other) < DELTA_RULE_ERROR, name


def test_prefill_and_decoding_with_wrong_drafts_have_the_bits_of_the_full_pass(kernels, device):
    heads, prompt, tokens = HEADS._replace(value_heads=1), 19, 58
    for backend, place in ((kernels, device), (REFERENCE, CPU)):
        inputs = random_delta_inputs(heads, tokens + 8, place)
        expected = backend.delta_rule(
            some(inputs, slice(tokens)), heads, PackedLayout([(30, [tokens - 30])], place)
        )
        cache = single_state_cache(heads, 3, place)
        for memory in cache.tensors:
            memory.view(torch.uint8).fill_(0xFF)
        slots = torch.full([tokens], 2 * PAGE_TOKENS, device=place)
        plan = prefill_plan(PackedLayout([(0, [prompt])], place), slots)
        assert_same(backend.delta_rule_cached(some(inputs, slice(prompt)), cache, plan), expected[:prompt])
        position = prompt
        for right in (8, 2, 2, 1, 8, 6, 8):
            # A sequence without rows, one with eight, and one whose row only pads.
            positions = F.pad(position + torch.arange(8, device=place), (0, 1))
            rows = torch.where(torch.arange(9, device=place) < right, positions, tokens)
            batch = DecodeBatch(None, None, positions, RowRuns(torch.tensor([0, 0, 8, 9], device=place), 8))
            plan = decoding_plan(batch, F.pad(slots[:8], (0, 1)), torch.full([3], tokens, device=place))
            out = backend.delta_rule_cached(some(inputs, rows), cache, plan)
            assert_same(out[:right], expected[position : position + right])
            assert not out[8].any()
            position += right
        assert cache.states[:, 0].tolist() == [-1, -1, 32]


def test_programs_that_take_a_whole_head_change_no_bit(kernels, device):
    # Every other decoding pass has enough sequences for that, and the passes cross a chunk's end.
    assert delta_rule_fault(kernels, DeltaHeads(1, 2, 128, 128, 4), device, prefix=15, length=3) is None


@pytest.mark.parametrize(("rows", "position"), [(1, 17), (32, 16)])
def test_the_check_at_start_finds_a_decoding_that_differs(rows, position):
    class Forgetful(ReferenceBackend):
        def delta_rule_cached(self, inputs, cache, plan):
            out = super().delta_rule_cached(inputs, cache, plan)
            if len(out) == rows:
                cache.states[:, -1] = 0
            return out

    assert delta_rule_fault(REFERENCE, HEADS, CPU) is None
    assert f"decoding differs from its full pass at position {position}" in delta_rule_fault(
        Forgetful(), HEADS, CPU
    )


@pytest.mark.gpu
@pytest.mark.parametrize("value_heads", [32, 48])
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
def test_published_heads_at_length(kernels, device, value_heads):
    assert delta_rule_fault(kernels, DeltaHeads(16, value_heads, 128, 128, 4), device, 150, 500) is None
