"""Losses, gradients and advantages against TRL's own code, on the same batch."""

import pytest
import torch

from fp4rl.objectives import Tokens, Totals, group_advantages, policy_loss
from fp4rl.objectives.loss import entropy_bonus
from fp4rl.policy import PolicySettings

trl = pytest.importorskip("trl")
LIMIT = 12
OF_TRL = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "num_generations": 4,
    "max_completion_length": LIMIT,
}
TOKEN_TIS = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 2.0}
SEQUENCE_TIS = TOKEN_TIS | {"vllm_importance_sampling_mode": "sequence_truncate"}
ICEPOP = {
    "vllm_importance_sampling_mode": "token_mask",
    "vllm_importance_sampling_clip_min": 0.5,
    "vllm_importance_sampling_clip_max": 5.0,
}
GSPO = {"importance_sampling_level": "sequence"}
CISPO = {"loss_type": "cispo", "epsilon_high": None}
CONSTANT = {"reduction": "constant", "reduction_length": LIMIT}
CASES = {
    "dapo": ({}, {}),
    "grpo": ({"reduction": "response"}, {"loss_type": "grpo"}),
    "dr. grpo": (CONSTANT, {"loss_type": "dr_grpo"}),
    "gspo": ({"loss": "gspo"}, GSPO),
    "gspo as published": (
        {"loss": "gspo", "reduction": "response", "clip_low": 3e-4, "clip_high": 4e-4},
        GSPO | {"loss_type": "grpo", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "gspo, constant": ({"loss": "gspo"} | CONSTANT, GSPO | {"loss_type": "dr_grpo"}),
    "gspo, sequence-tis": ({"loss": "gspo", "correction": "sequence-tis"}, GSPO | SEQUENCE_TIS),
    "cispo": ({"loss": "cispo"}, CISPO),
    "cispo, low cap": ({"loss": "cispo", "cispo_cap": 1.2}, CISPO | {"epsilon_high": 1.2}),
    "cispo, tis": ({"loss": "cispo", "correction": "tis"}, CISPO | TOKEN_TIS),
    "cispo, icepop": ({"loss": "cispo", "correction": "icepop"}, CISPO | ICEPOP),
    "entropy": ({"entropy_weight": 0.3}, {"entropy_coef": 0.3}),
    "entropy, by response": (
        {"entropy_weight": 0.3, "reduction": "response"},
        {"entropy_coef": 0.3, "loss_type": "grpo"},
    ),
    "entropy and KL, constant": (
        {"entropy_weight": 0.3, "kl_weight": 0.2} | CONSTANT,
        {"entropy_coef": 0.3, "beta": 0.2, "use_bias_correction_kl": False, "loss_type": "dr_grpo"},
    ),
}


@pytest.fixture
def trls(tiny_model, tmp_path):
    from datasets import Dataset

    def make(trainer, config, reward=lambda **_: None, **settings):
        rows = Dataset.from_dict({"prompt": ["What is 1 + 2?"] * 4})
        return trainer(str(tiny_model), reward, config(output_dir=str(tmp_path), **OF_TRL | settings), rows)

    return make


def loss_of_trl(trainer, tokens, entropy, reference):
    trainer.model.eval()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (tokens.logprobs, entropy, None)
    ids = tokens.mask.long()
    inputs = {
        **dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), ids),
        "advantages": tokens.advantages[:, 0],
        "old_per_token_logps": tokens.old_logprobs,
        "sampling_per_token_logps": tokens.sampler_logprobs,
        "ref_per_token_logps": reference,
        "num_items_in_batch": ids.sum(),
    }
    return trainer._compute_loss(trainer.model, inputs)


@pytest.mark.parametrize("case", CASES)
def test_a_loss_and_its_gradient_are_trls(trls, case):
    ours, theirs = CASES[case]
    settings = PolicySettings(**{"correction": "none"} | ours)
    trainer = trls(trl.GRPOTrainer, trl.GRPOConfig, **{"epsilon_high": 0.28} | theirs)
    # TRL corrects for a gap only beside vLLM, which the loss itself never calls.
    trainer.use_vllm = "correction" in ours
    # A response may be masked whole, as a truncated one is. TRL's mean over responses would count it, unlike ours.
    lengths = torch.tensor([9, 1, 4, 7, 9, 2, 6, 3 if settings.reduction == "response" else 0])
    mask = torch.arange(9) < lengths[:, None]
    logits = torch.randn(8, 9, 5, requires_grad=True)
    distribution = torch.distributions.Categorical(logits=logits)
    logprobs, entropy = distribution.log_prob(distribution.sample()), distribution.entropy()
    # Far enough apart for every clip and cap to act on some tokens.
    old = logprobs.detach() + torch.randn(8, 9)
    sampled, reference = old + torch.randn(8, 9), old + torch.randn(8, 9)
    tokens = Tokens.of(logprobs, sampled, torch.randn(8), mask, old)
    found = policy_loss(tokens, settings, reference_logprobs=reference)
    found += entropy_bonus(entropy, mask, settings.entropy_weight, Totals.of(mask))
    expected = loss_of_trl(trainer, tokens, entropy, reference)
    gradients = [torch.autograd.grad(loss, logits, retain_graph=True)[0] for loss in (found, expected)]
    # Only the order of FP32 sums differs.
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-7)
    assert gradients[0].any()


@pytest.mark.parametrize("baseline", ["mean", "leave-one-out"])
def test_a_baseline_is_trls(trls, baseline):
    rewards = [1.0, 0.0, 0.25, 3.0, 2.0, None, 0.0, 0.5, 1.0, 1.0, 1.0, 1.0, None, None, 4.0, None]
    settings = {"reward": lambda **_: rewards, "beta": 0.0, "max_completion_length": 1}
    if baseline == "mean":
        trainer = trls(trl.GRPOTrainer, trl.GRPOConfig, scale_rewards="none", **settings)
    else:
        trainer = trls(trl.RLOOTrainer, trl.RLOOConfig, **settings)
    expected = trainer._generate_and_score_completions([{"prompt": "What is 1 + 2?"} for _ in rewards])[
        "advantages"
    ]
    ours = torch.tensor([torch.nan if reward is None else reward for reward in rewards]).view(-1, 4)
    torch.testing.assert_close(group_advantages(ours, False, baseline).flatten(), expected)
