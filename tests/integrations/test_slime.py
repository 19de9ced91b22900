"""slime and Miles need Megatron and SGLang, so their side of the call is played here, as their source has it."""

import importlib
import sys
import types
from argparse import Namespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from fp4rl.errors import UsageError
from fp4rl.objectives import LossSettings, Tokens, policy_loss

pytestmark = pytest.mark.filterwarnings("ignore:fp4rl's custom loss has never run")
PROMPT, VOCABULARY = 3, 7


def response_logprobs(logits, *, args, unconcat_tokens, total_lengths, response_lengths):
    pieces = zip(logits[0].split(total_lengths), unconcat_tokens, response_lengths, strict=True)
    return [
        (rows[-count - 1 : -1] / args.rollout_temperature).log_softmax(1).gather(1, ids[-count:, None])[:, 0]
        for rows, ids, count in pieces
    ]


@pytest.fixture(params=["slime", "miles"])
def call(request, monkeypatch):
    """Loads the loss by its dotted path, and calls it with their reducer."""

    def slimes(logits, **given):
        return torch.empty(0), {"log_probs": response_logprobs(logits, **given)}

    def miless(logits, max_seq_lens, **given):
        return {"log_probs": response_logprobs(logits, **given)}

    module, function = {
        "slime": ("slime.backends.megatron_utils.loss", slimes),
        "miles": ("miles.backends.training_utils.loss_hub.logit_processors", miless),
    }[request.param]
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(get_log_probs_and_entropy=function))
    loss = getattr(importlib.import_module("fp4rl.integrations.slime"), f"{request.param}_loss")

    def call(args, batch, logits):
        def reduce(values):
            pairs = zip(values.split(batch["response_lengths"]), batch["loss_masks"], strict=True)
            by_token = args.calculate_per_token_loss
            return sum(
                (row * mask).sum() / (1 if by_token else mask.sum().clamp(min=1)) for row, mask in pairs
            )

        return loss(args, batch, logits, reduce)

    return call


def arguments(**changes):
    defaults = {
        "eps_clip": 0.2,
        "eps_clip_high": 0.28,
        "advantage_estimator": "grpo",
        "rollout_temperature": 0.8,
    }
    return Namespace(**defaults | {"calculate_per_token_loss": False, "context_parallel_size": 1} | changes)


def rollout(sampled_counts):
    """Each response has a tool's tokens in its middle, and a deep gap."""
    masks = [
        torch.tensor([1] * (n // 2) + [0] * 5 + [1] * (n - n // 2), dtype=torch.int32) for n in sampled_counts
    ]
    batch = {"loss_masks": masks, "response_lengths": list(map(len, masks))}
    batch["total_lengths"] = [PROMPT + len(mask) for mask in masks]
    batch["unconcat_tokens"] = [torch.randint(VOCABULARY, (count,)) for count in batch["total_lengths"]]
    logits = torch.randn(1, sum(batch["total_lengths"]), VOCABULARY, dtype=torch.float64, requires_grad=True)
    sequences = {name: batch[name] for name in ("unconcat_tokens", "total_lengths", "response_lengths")}
    live = response_logprobs(logits, args=arguments(), **sequences)
    batch["log_probs"] = [row.detach() + 0.2 * torch.randn_like(row) for row in live]
    batch["rollout_log_probs"] = [row + 0.6 + torch.randn_like(row) for row in batch["log_probs"]]
    batch["advantages"] = [
        torch.full_like(row, (-1) ** place * (1 + place)) for place, row in enumerate(live)
    ]
    return batch, logits, live


def own_loss(batch, live, **settings):
    def sampled(rows):
        kept = [row[mask.bool()] for row, mask in zip(rows, batch["loss_masks"], strict=True)]
        return pad_sequence(kept, batch_first=True)

    advantages = torch.stack([row[0] for row in batch["advantages"]])
    sides = [sampled(batch[name]) for name in ("rollout_log_probs", "loss_masks", "log_probs")]
    tokens = Tokens.of(sampled(live), sides[0], advantages, *sides[1:])
    return policy_loss(tokens, LossSettings(**settings)), tokens


@pytest.mark.parametrize(
    ("counts", "reduction", "ours"),
    [
        ([100, 17, 128, 70], "response", {"repair_weight": 2.0}),
        ([256, 128, 384, 128], "token", {"repair_weight": 2.0}),
        ([300, 17, 0, 70], "response", {"repair_weight": 0}),
        ([300, 17, 0, 70], "token", {"correction": "icepop"}),
        ([300, 17, 5, 70], "token", {"correction": "geometric-tis"}),
    ],
)
def test_once_the_caller_has_divided_it_is_our_own_loss(call, counts, reduction, ours):
    batch, logits, live = rollout(counts)
    wanted, tokens = own_loss(batch, live, reduction=reduction, **ours)
    loss, metrics = call(arguments(fp4rl=ours, calculate_per_token_loss=reduction == "token"), batch, logits)
    divisor = sum(counts) if reduction == "token" else sum(map(bool, counts))
    torch.testing.assert_close(loss / divisor, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(side, logits) for side in (loss / divisor, wanted)))
    assert all(value.dim() == 0 and not value.requires_grad for value in metrics.values())
    assert (metrics["gate_share"] > 0) == ("correction" not in ours)
    if reduction == "token":
        torch.testing.assert_close(metrics["gap_mean_abs"], tokens.gap.abs().sum())


def test_without_a_separate_pass_the_old_log_probs_are_the_live_ones(call):
    batch, logits, live = rollout([20, 30])
    given, _ = call(arguments(), batch | {"log_probs": [row.detach() for row in live]}, logits)
    assert call(arguments(), batch | {"log_probs": None}, logits)[0] == given


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"context_parallel_size": 2}, "--context-parallel-size"),
        ({"use_rollout_logprobs": True}, "--use-rollout-logprobs"),
        ({"use_tis": True}, "--use-tis"),
        ({"use_opd": True}, "--use-opd"),
        ({"get_mismatch_metrics": True}, "--get-mismatch-metrics"),
        ({"custom_pg_loss_reducer_function_path": "mine.reducer"}, "--custom-pg-loss-reducer-function-path"),
        ({"rollout_top_p": 0.95}, "--rollout-top-p"),
        ({"advantage_estimator": "gspo"}, "--advantage-estimator"),
        ({"fp4rl": {"tis_cpa": 3}}, "Did you mean 'tis_cap'"),
    ],
)
def test_settings_that_would_spoil_it_are_refused(call, changes, named):
    batch, logits, _ = rollout([4, 6])
    with pytest.raises(UsageError, match=named):
        call(arguments(**changes), batch, logits)


def test_a_batch_that_would_spoil_it_is_refused(call):
    batch, logits, _ = rollout([4, 6])
    with pytest.raises(UsageError, match="no rollout_log_probs"):
        call(arguments(), batch | {"rollout_log_probs": None}, logits)
    with pytest.raises(UsageError, match="different advantages"):
        call(arguments(), batch | {"advantages": batch["log_probs"]}, logits)
