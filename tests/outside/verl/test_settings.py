import re
import subprocess
import sys

import pytest
import torch
from hydra.errors import InstantiationException
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import FSDPActorConfig

from fp4rl.errors import UsageError
from tests.outside.verl.jobs import ACTOR, MODEL, ROLLOUT, composed

WITH_VLLM = {f"{ROLLOUT}.name": "vllm", f"{ACTOR}.use_dynamic_bsz": True}
_REGISTRIES = """
import sys
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.workers.engine import EngineRegistry
from verl.workers.rollout import base, replica

def entries():
    engines = {(kind, name, key): engine for kind, names in EngineRegistry._engines.items()
               for name, keys in names.items() for key, engine in keys.items()}
    tables = engines, POLICY_LOSS_REGISTRY, base._ROLLOUT_REGISTRY, replica.RolloutReplicaRegistry._registry
    return {(place, key): value for place, table in enumerate(tables) for key, value in table.items()}

assert "fp4rl" not in sys.modules
stock = entries()
import fp4rl.integrations.verl
now = entries()
assert stock.items() < now.items()
assert all("fp4rl" in str(key) or key[1] == "triage" for key in now.keys() - stock.keys())
"""


def test_installing_changes_nothing_and_importing_only_adds_our_own_names():
    subprocess.run([sys.executable, "-c", _REGISTRIES], check=True)


@pytest.mark.parametrize(
    ("preset", "key", "value"),
    [
        ("loss", "algorithm.rollout_correction.bypass_mode", True),
        ("loss", "algorithm.rollout_correction.rollout_is", "token"),
        ("loss", "algorithm.rollout_correction.rollout_is_batch_normalize", True),
        ("loss", "algorithm.rollout_correction.rollout_rs", "token_k1"),
        ("loss", "algorithm.adv_estimator", "gae"),
        ("loss", f"{ACTOR}.loss_agg_mode", "token-sum"),
        ("loss", f"{ROLLOUT}.calculate_log_probs", False),
        ("loss", f"{ROLLOUT}.logprobs_mode", "raw_logprobs"),
        ("loss", f"{ROLLOUT}.top_p", 0.9),
        ("loss", f"{ROLLOUT}.name", "fp4rl"),
        ("loss", "+fp4rl.recipe", "nvfp4"),
        ("engine", f"{ROLLOUT}.top_k", 20),
        ("engine", f"{ROLLOUT}.name", "vllm"),
        ("engine", f"{ROLLOUT}.tensor_model_parallel_size", 2),
        ("engine", f"{ACTOR}.entropy_coeff", 0.01),
        ("engine", f"{ACTOR}.fsdp_config.optimizer_offload", True),
        ("engine", "actor_rollout_ref.ref.fsdp_config.param_offload", True),
        ("engine", f"{ACTOR}.fsdp_config.qat.enable", True),
        ("engine", f"{ACTOR}.optim.optimizer", "Adafactor"),
        ("engine", f"{ACTOR}.checkpoint.save_contents", "[model]"),
        ("engine", f"{ACTOR}.checkpoint.save_contents", "[model,optimizer,extra,hf_model]"),
        ("engine", f"+{MODEL}.target_parameters", "[experts.down_proj]"),
        ("engine", f"{MODEL}.external_lib", "mine"),
        ("engine", "trainer.v1.trainer_mode", "colocate_async"),
    ],
)
def test_a_setting_that_would_spoil_the_result_is_refused_by_name(preset, key, value):
    with pytest.raises(InstantiationException, match=re.escape(key.lstrip("+") + " is ")):
        composed(preset, (WITH_VLLM if preset == "loss" else {}) | {key: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"+fp4rl.repair_wieght": 0}, "Did you mean 'repair_weight'"),
        ({"fp4rl.recipe": "nvpf4"}, "Did you mean 'nvfp4'"),
        ({f"+{MODEL}.override_config.rope_theta": 5}, "sets rope_theta"),
        ({"+fp4rl.gate": False, f"{ACTOR}.policy_loss.loss_mode": "gspo"}, "fp4rl.gate is set"),
    ],
)
def test_what_would_be_ignored_is_refused(settings, message):
    with pytest.raises(InstantiationException, match=message):
        composed("engine", settings)


def test_verls_settings_become_ours():
    settings = {f"{ACTOR}.policy_loss.loss_mode": "fp4rl-icepop", f"{ACTOR}.clip_ratio_high": 0.3}
    settings |= {
        f"{ACTOR}.loss_agg_mode": "seq-mean-token-mean",
        "+fp4rl.icepop_high": 3,
        "fp4rl.kv_cache": "fp8",
    }
    settings |= {
        f"{MODEL}.lora_rank": 8,
        f"{MODEL}.target_modules": "[q_proj,mlp]",
        f"{ACTOR}.optim.betas": "[0.8,0.9]",
    }
    job = omega_conf_to_dataclass(composed("engine", settings).actor_rollout_ref.actor).engine.job
    loss, training = job.loss, job.policy_settings()
    assert (loss.correction, loss.reduction, loss.clip_high, loss.icepop_high) == (
        "icepop",
        "response",
        0.3,
        3,
    )
    assert (training.lora().rank, training.lora().scale, training.lora().targets) == (8, 2, ("q_proj", "mlp"))
    assert (training.beta1, training.beta2, training.recipes()[1].kv_cache) == (0.8, 0.9, "fp8")


def test_with_megatron_the_loss_says_that_it_has_never_run_there():
    with pytest.warns(UserWarning, match="never run in verl's Megatron"):
        composed("loss", WITH_VLLM | {"model_engine": "megatron"})


def test_our_loss_without_a_preset_names_the_preset():
    import fp4rl.integrations.verl  # noqa: F401

    config = FSDPActorConfig(use_dynamic_bsz=True, rollout_n=2)
    with pytest.raises(UsageError, match=r"\+fp4rl=loss"):
        get_policy_loss_fn("triage")(log_prob=torch.zeros(1, 1), config=config)
