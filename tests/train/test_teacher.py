import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fp4rl.backends import get_backend
from fp4rl.diagnostics.kl import head_inputs, kl_sums
from fp4rl.errors import UsageError
from fp4rl.learner import Learner, Teacher
from fp4rl.models import load_model
from fp4rl.models.initialization import train_tokenizer
from fp4rl.nn.divergence import TeacherRows
from fp4rl.response import Response
from tests.support.compare import BF16_ROUNDING, relative_error
from tests.support.models import CPU, random_decoder
from tests.support.runs import stored


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_the_divergence_and_its_gradient_are_torchs_in_any_chunks(device, direction):
    head, other = (
        random_decoder("bf16", device=device, seed=seed, vocab_size=272 + 16 * seed).head for seed in (0, 1)
    )
    hidden, theirs = (torch.randn(300, 96, device=device).bfloat16() for _ in range(2))
    tokens, weights = torch.randint(272, (300,), device=device), torch.randn(2, 300, device=device)
    rows = TeacherRows(theirs, other.logits, 1.5, direction)
    logprobs, _, kl = head.logprobs_beside(rows, hidden.requires_grad_(), tokens, 0.7, 128)
    (weights[0] * logprobs + weights[1] * kl).sum().backward()

    logits = head.logits(hidden).double().requires_grad_()
    ours, target = (
        (logits / 0.7).log_softmax(-1),
        (other.logits(theirs)[:, :272].double() / 1.5).log_softmax(-1),
    )
    pair = (ours, target) if direction == "forward" else (target, ours)
    expected = F.kl_div(*pair, reduction="none", log_target=True).sum(-1)
    (weights[0] * ours.gather(1, tokens[:, None])[:, 0] + weights[1] * expected).sum().backward()
    assert relative_error(kl, expected) < 1e-5
    assert relative_error(hidden.grad, logits.grad @ head.weight.double()) < 2 * BF16_ROUNDING
    assert relative_error(head.weight.grad, logits.grad.T @ hidden.double()) < 2 * BF16_ROUNDING


def test_a_teacher_changes_no_log_prob(device):
    student = random_decoder("nvfp4-hopper-fast", device=device)
    teacher = student.twin("bf16", get_backend("auto", device, exact=False), sync=False)
    ids = np.random.default_rng(0).integers(272, size=(6, 70))
    responses = [Response((1, 2, 3), row, np.zeros(70, np.float32)) for row in ids]
    alone, taught = Learner(student).run(responses), Learner(student).run(responses, teacher=Teacher(teacher))
    assert torch.equal(alone.logprobs, taught.logprobs) and alone.divergence is None
    expected = kl_sums(student, *(head_inputs(model, responses) for model in (teacher, student)))
    # The teacher is not exact, so its logits depend on the chunks in their last bits.
    assert taught.divergence.sum(1).tolist() == pytest.approx(expected, rel=1e-2)


def test_without_a_reward_the_student_approaches_its_teacher_and_resumes(make, tiny_model):
    settings = {"teacher": str(tiny_model), "reward": "none", "group_size": 1, "prompts_per_step": 64}
    spoiled = make("spoiled", lr=5e-3)
    spoiled.train()
    settings |= {"model": str(spoiled.folder.model), "lr": 2e-3, "warmup_steps": 0, "decay_steps": 0}
    whole, half = make("whole", steps=16, **settings), make("half", steps=6, **settings)
    rows = whole.train()
    # The path depends on the processor. Over eight seeds, the KL fell to a quarter or less.
    assert rows[-1]["kl_to_teacher"] < rows[0]["kl_to_teacher"] / 2 and math.isnan(rows[0]["reward"])
    assert all(row["gap_max_abs"] == 0 for row in rows)
    half.train()
    make("half", steps=16, resume=True, **settings).train()
    assert stored(half.folder) == stored(whole.folder)


def test_the_teachers_term_adds_to_the_rewards_loss_by_its_weight(make, tiny_model):
    taught = {"teacher": str(tiny_model), "teacher_weight": 0.25}
    plain, both = (
        make(str(i), steps=1, reduction="token", **extra).train()[0] for i, extra in enumerate(({}, taught))
    )
    assert both["loss"] == pytest.approx(plain["loss"] + 0.25 * both["kl_to_teacher"], abs=1e-6)
    assert both["kl_to_teacher"] > 1e-4 and both["grad_norm"] != plain["grad_norm"]


def test_the_first_rollout_measures_the_kl_from_bf16(make, tiny_moe):
    trainer = make(model=str(tiny_moe), recipe="nvfp4", prepare="none")
    first, second = trainer.train()
    rollouts = [row for row in trainer.folder.rows("rollouts.jsonl") if row["step"] == 1]
    responses = [Response(r["prompt_ids"], r["token_ids"]) for r in rollouts]
    models = [load_model(tiny_moe, recipe, CPU) for recipe in ("bf16", "nvfp4")]
    sums = kl_sums(models[0], *(head_inputs(model, responses) for model in models))
    assert first["kl_from_bf16"] == pytest.approx(sum(sums) / sum(map(len, responses)), rel=1e-4)
    assert "kl_from_bf16" not in second and f"{first['kl_from_bf16']:.3g}" in trainer.messages[0]


def test_a_teacher_that_cannot_teach_is_refused_before_any_work(make, tiny_model, tmp_path):
    train_tokenizer(["Quite other words"], 272).save(shutil.copytree(tiny_model, tmp_path / "foreign"))
    cases = {
        "vocabulary": {"teacher": str(tmp_path / "foreign")},
        "teacher is .* no such folder": {"teacher": str(tmp_path / "missing")},
        "come with --teacher": {"teacher_weight": 0.5},
        "nothing to learn from": {"reward": "none"},
    }
    for cause, settings in cases.items():
        with pytest.raises(UsageError, match=cause):
            make(**settings)
    assert not (tmp_path / "run").exists()
