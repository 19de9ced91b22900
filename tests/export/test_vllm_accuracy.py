"""Trained models are exported, served by a real vLLM, and answer as well there as in fp4rl."""

import os

import numpy as np
import pytest

from fp4rl.cli.inherited import settings_of_run
from fp4rl.evaluation import EvalConfig, Suite, evaluate
from fp4rl.evaluation.accuracy import Z_95
from fp4rl.models.automatic import W4A8
from tests.support.commands import status
from tests.support.vllm_scores import skip_without_vllm
from tests.support.vllm_server import served_by_vllm

pytestmark = pytest.mark.gpu
SUMS = "arithmetic:0-9"
# Each learns all the sums from a base that knows few, so a part that vLLM ignores would show.
TRAINING = {
    "w4a8": ("--recipe", W4A8),
    "mixed": ("--recipe", "nvfp4-mixed", "--static-scales"),
    "adapter": ("--recipe", W4A8, "--lora-rank", 16),
}


@pytest.fixture(autouse=True)
def _needs_vllm():
    skip_without_vllm()


def accuracies(config, export, cache_bytes):
    """Ours and vLLM's, which must be equal up to their noise."""
    assert status("export", config.model, "--out", export) == 0
    suite = Suite(config)
    ((name, ours),) = suite.run()
    prompts = suite.prompts[name]
    longest = max(len(prompt.ids) for prompt in prompts) + config.max_new_tokens
    with served_by_vllm(export, longest, cache_bytes) as server:
        theirs = evaluate(server, suite.tokenizer, prompts, config.sampling(), config.samples)
    differences = np.subtract(theirs.right_by_problem(), ours.right_by_problem()) / config.samples
    error = differences.std(ddof=1) / len(differences) ** 0.5
    print(
        f"{config.model}: {ours.accuracy:.1%} in fp4rl, {theirs.accuracy:.1%} in vLLM, "
        f"a difference of {100 * differences.mean():+.1f} ± {100 * Z_95 * error:.1f} points"
    )
    # Three standard errors, and two points since Hopper serves four bits with BF16 activations.
    assert abs(differences.mean()) <= 3 * error + 0.02
    return ours.accuracy, theirs.accuracy


@pytest.mark.parametrize("kind", TRAINING)
def test_vllm_knows_the_sums_that_a_small_model_has_learned(tmp_path, kind):
    base, run = tmp_path / "base", tmp_path / "run"
    learn = ("warmstart", "--data", SUMS, "--save-every", 0)
    assert status(*learn, "--out", base, "--recipe", "bf16", "--layers", 2, "--steps", 12, "--lr", 1e-3) == 0
    assert status(*learn, "--out", run, "--model", base, *TRAINING[kind], "--steps", 300, "--lr", 1e-3) == 0
    greedy = {"data": SUMS, "temperature": 0, "max_new_tokens": 4}
    ((_, before),) = Suite(EvalConfig(model=str(base), **greedy)).run()
    after = accuracies(EvalConfig(model=str(run), **greedy), tmp_path / "export", 1 << 30)
    assert before.accuracy < 0.5 < 0.8 < min(after)


@pytest.mark.skipif(
    "FP4RL_SERVED_RUN" not in os.environ, reason="needs FP4RL_SERVED_RUN and FP4RL_SERVED_DATA"
)
def test_vllm_answers_as_well_as_a_real_run(tmp_path):
    run = os.environ["FP4RL_SERVED_RUN"]
    prompting = settings_of_run(run, ("max_new_tokens", "instruction", "template_options", "last_number"))
    config = EvalConfig(model=run, data=os.environ["FP4RL_SERVED_DATA"], samples=2, **prompting)
    assert min(accuracies(config, tmp_path / "export", 16 << 30)) > 0
