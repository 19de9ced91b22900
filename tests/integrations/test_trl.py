import json
import math
from unittest.mock import Mock

import pytest
import torch

from fp4rl import Linear, convert
from fp4rl.errors import UsageError
from fp4rl.models.files.checkpoint import stored_recipe
from tests.support.commands import results
from tests.support.rewards import varied

trl = pytest.importorskip("trl")
PROMPTS = [f"What is {a} + {a * 7 % 10}?\n" for a in range(8)]


@pytest.fixture
def new_trainer(tiny_model, tmp_path):
    from datasets import Dataset

    from fp4rl.integrations.trl import GRPOTrainer

    def new_trainer(model=tiny_model, settings=None, kind=GRPOTrainer, **options):
        defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4}
        defaults |= {
            "max_steps": 1,
            "max_completion_length": 6,
            "use_cpu": True,
            "bf16": False,
            "max_grad_norm": 0,
        }
        defaults |= {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
        args = trl.GRPOConfig(output_dir=str(tmp_path), **defaults | (settings or {}))
        return kind(str(model), varied, args, Dataset.from_dict({"prompt": PROMPTS}), **options)

    return new_trainer


def gradient_of_a_step(trainer):
    from transformers import TrainerCallback

    seen = []

    class Look(TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, **options):
            seen.append(torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()]))

    trainer.add_callback(Look())
    trainer.train()
    return seen[0]


def token_logprobs(model, prompt, completion):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, torch.tensor(completion)[:, None])[:, 0]


def shifted_rollout(shift):
    """Fixed completions of several lengths. Every other token's log-prob is raised by `shift`."""

    def rollout(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        completions = [
            [20 + (index * 5 + at * at) % 9 for at in range(2 + index % 4)] for index in range(len(ids))
        ]
        with torch.no_grad():
            scored = [
                token_logprobs(trainer.model, *pair).tolist() for pair in zip(ids, completions, strict=True)
            ]
        raised = [[value + shift * (at % 2 == 0) for at, value in enumerate(row)] for row in scored]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": raised}

    return rollout


def triage_by_loop(model, rows):
    """Each response is one segment, for both the gate and the repair."""
    total = 0
    for row in rows:
        live, advantage = token_logprobs(model, row["prompt_ids"], row["token_ids"]), row["advantage"]
        gap = live - torch.tensor(row["sampler_logprobs"])
        d = [p - q for p, q in zip(row["learner_logprobs"], row["sampler_logprobs"], strict=True)]
        mean = sum(d) / len(d)
        by_mean = 0.1 if mean < -1.5 else 0.3 if mean < -0.5 else 1
        gate = [by_mean if advantage < 0 and value < 0 else 1 for value in d]
        losses = [
            min(math.exp(value), 2) * -advantage * (p - p.detach()).exp()
            for value, p in zip(d, live, strict=True)
        ]
        total += sum(weight * loss for weight, loss in zip(gate, losses, strict=True)) / sum(gate)
        if advantage > 0:
            total += 0.015 * 0.0005 * ((1 + (-0.03 - gap.mean()).clamp(min=0) ** 2 / 0.0005).sqrt() - 1)
    return total / len(rows)


def test_shifting_the_samplers_logprobs_changes_the_gradient_as_triage_says(new_trainer, tmp_path):
    gradients = {}
    for shift in (0.0, 2.0, -1.0):
        trainer = new_trainer(
            settings={"loss_type": "grpo", "learning_rate": 0.0}, rollout_func=shifted_rollout(shift)
        )
        gradients[shift] = gradient_of_a_step(trainer)
        rows = list(map(json.loads, (tmp_path / "rollouts.jsonl").read_text().splitlines()))[-8:]
        assert all(
            row["sampler_logprobs"][0] - row["learner_logprobs"][0] == pytest.approx(shift, abs=1e-3)
            for row in rows
        )
        trainer.model.zero_grad()
        triage_by_loop(trainer.model, rows).backward()
        wanted = torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])
        # The backward pass rounds to BF16, and TRL batches what the loop takes one by one.
        assert (gradients[shift] - wanted).norm() < 0.01 * wanted.norm()
    assert all(
        (gradients[shift] - gradients[0.0]).norm() > 0.2 * gradients[0.0].norm() for shift in (2.0, -1.0)
    )


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_without_a_gap_the_gradient_is_trls_own(new_trainer, loss_type):
    options = {"settings": {"loss_type": loss_type, "beta": 0.1}, "rollout_func": shifted_rollout(0.0)}
    ours = gradient_of_a_step(new_trainer(recipe="bf16", correction="none", **options))
    plain = new_trainer(kind=trl.GRPOTrainer, **options)
    for model in (plain.model, plain.ref_model):
        convert(model, "bf16")
    theirs = gradient_of_a_step(plain)
    # Factors are applied in another order, which can flip a BF16 rounding in the backward pass.
    assert (ours - theirs).norm() < 0.002 * theirs.norm()


@pytest.mark.parametrize("has_experts", [False, True])
def test_a_plain_run_trains_the_converted_model_and_logs_for_diagnose(
    new_trainer, tiny_model, tiny_moe, tmp_path, has_experts, device
):
    settings = {"max_steps": 2, "temperature": 0.8, "learning_rate": 1e-3, "num_iterations": 2}
    settings["use_cpu"] = device.type == "cpu"
    trainer = new_trainer(tiny_moe if has_experts else tiny_model, settings, recipe="nvfp4", correction="tis")
    layer = trainer.model.model.layers[0].self_attn.q_proj
    before = layer.weight.detach().clone()
    trainer.train()
    assert (
        isinstance(layer, Linear) and layer.recipe.name == "nvfp4" and not torch.equal(layer.weight, before)
    )
    result = results(tmp_path, "diagnose", tmp_path / "rollouts.jsonl")
    assert result["responses"] == 8 and result["gap_mean_abs"] == pytest.approx(
        trainer.state.log_history[0]["gap_mean_abs"]
    )
    # A wrong temperature or a shift would give far more.
    assert result["gap_mean_abs"] < 0.02 and result["findings"] == []


@pytest.mark.parametrize(
    "settings", [{"top_p": 0.9}, {"loss_type": "cispo"}, {"generation_kwargs": {"top_k": 5}}]
)
def test_what_the_loss_cannot_honour_is_refused(new_trainer, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        new_trainer(settings=settings)


def test_checkpoints_and_the_saved_model_name_their_recipe(new_trainer, tmp_path):
    trainer = new_trainer(settings={"save_strategy": "steps", "save_steps": 1}, recipe="nvfp4-hopper")
    trainer.train()
    trainer.save_model()
    assert stored_recipe(tmp_path) == stored_recipe(tmp_path / "checkpoint-1") == trainer.recipe


@pytest.mark.parametrize("has_experts", [False, True])
def test_vllm_is_sent_the_weights_that_the_learner_computes_with(
    new_trainer, tiny_model, tiny_moe, monkeypatch, has_experts
):
    """TRL's own sync runs. Only the client of the server, which needs a GPU, is played."""
    from trl.generation.vllm_generation import VLLMGeneration

    client = Mock()
    sent = {}
    client.update_named_params = lambda _, tensors: sent.update(tensors)
    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda self: setattr(self, "vllm_client", client))
    folder, settings = tiny_moe if has_experts else tiny_model, {"use_vllm": True, "vllm_mode": "server"}
    with pytest.warns(UserWarning, match="never run with vLLM"):
        trainer = new_trainer(
            folder, settings | {"vllm_importance_sampling_correction": False}, recipe="nvfp4-w4a16"
        )
    optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.01)
    ids = torch.arange(5, 25)[None]
    trainer.model(ids, labels=ids).loss.backward()
    optimizer.step()
    trainer.vllm_generation.sync_weights()

    def error(weights):
        # As a checkpoint is loaded, since TRL 1.21 sends experts one by one.
        copies = {name: weight.detach().clone() for name, weight in weights.items()}
        sampler = type(trainer.model).from_pretrained(None, config=trainer.model.config, state_dict=copies)
        with torch.no_grad():
            return (convert(sampler, "bf16", quiet=True)(ids).logits - trainer.model(ids).logits).abs().mean()

    # Decoding rounds each weight to BF16, where the learner applies the outer scale to the product.
    assert error(sent) < 0.15 * error(dict(trainer.model.named_parameters()))
