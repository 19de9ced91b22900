"""A verl job's settings as ours. Those that would spoil the result are refused by their full names."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from fp4rl.errors import UsageError, require, require_choice
from fp4rl.objectives import Correction, LossSettings, Reduction
from fp4rl.objectives.settings import CORRECTION_OPTIONS
from fp4rl.policy import PolicySettings

NAME = "fp4rl"
"""Of our engine and our rollout in verl's registries."""
LOSS_MODES: dict[str, Correction] = {
    name if name == "triage" else f"{NAME}-{name}": name
    for name in get_args(Correction)
    if name != "score-centering"  # verl keeps no top tokens.
}
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))

_ENGINE_KEYS = (
    *("recipe", "kv_cache", "exact", "weights", "backend", "lora_experts"),
    *("micro_batch_tokens", "recompute", "cache_tokens", "speculate"),
)
_REDUCTIONS: dict[str, Reduction] = {"token-mean": "token", "seq-mean-token-mean": "response"}
_ADVANTAGES_BY_TOKEN = ("gae", "reinforce_plus_plus", "optimal_token_baseline", "tir_optimal_token_baseline")

_Fixed = dict[str, tuple[object, str]]
_CUT = "a cut distribution would look like a gap"
_SECOND_CORRECTION = "our loss reads the sampler's log-probs, and corrects for the gap itself"
_OWN_FILES = "our engine reads the model's own folder"
_NO_OFFLOAD = "our engine does not offload"
_WHOLE_REPLICAS = "each rank runs a whole replica"
_FIXED_ALWAYS: _Fixed = {
    "trainer.use_v1": (True, "the older trainer has not been tested"),
    "distillation.enabled": (False, "verl's distillation has not been tested"),
    "algorithm.rollout_correction.bypass_mode": (
        False,
        "it hides the gap, by taking the sampler for the learner",
    ),
    f"{ROLLOUT}.calculate_log_probs": (True, "the gap needs the sampler's log-probs"),
    f"{ROLLOUT}.logprobs_mode": ("processed_logprobs", "the learner's log-probs follow the temperature"),
    f"{ROLLOUT}.top_p": (1, _CUT),
    f"{ROLLOUT}.top_k": (-1, _CUT),
}
_FIXED_FOR_OUR_LOSS: _Fixed = {
    "algorithm.rollout_correction.rollout_is": (None, _SECOND_CORRECTION),
    "algorithm.rollout_correction.rollout_rs": (None, _SECOND_CORRECTION),
    "algorithm.rollout_correction.rollout_is_batch_normalize": (False, _SECOND_CORRECTION),
}
_FIXED_FOR_OUR_ENGINE: _Fixed = {
    f"{ROLLOUT}.name": (NAME, "another rollout would not sample in the recipe. For that, use +fp4rl=loss"),
    "trainer.v1.trainer_mode": ("sync", "sampler and learner share their weights, so they take turns"),
    "trainer.default_hdfs_dir": (None, "checkpoints are written to a local or mounted folder"),
    **{
        f"{ROLLOUT}.{kind}_parallel_size": (1, _WHOLE_REPLICAS) for kind in ("tensor_model", "pipeline_model")
    },
    **{f"{ROLLOUT}.{kind}_parallel_size": (1, _WHOLE_REPLICAS) for kind in ("data", "expert")},
    f"{ACTOR}.ulysses_sequence_parallel_size": (1, _WHOLE_REPLICAS),
    f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": (1, _WHOLE_REPLICAS),
    f"{ROLLOUT}.checkpoint_engine.backend": ("naive", "no weights are sent to the rollout"),
    f"{ROLLOUT}.quantization": (None, "fp4rl.recipe sets the precision"),
    f"{ACTOR}.fsdp_config.qat.enable": (False, "fp4rl.recipe sets the precision"),
    f"{ROLLOUT}.enable_rollout_routing_replay": (False, "in exact mode both sides choose the same experts"),
    **{
        f"{ACTOR}.fsdp_config.{key}": (False, _NO_OFFLOAD)
        for key in ("param_offload", "optimizer_offload", "offload_policy")
    },
    "actor_rollout_ref.ref.fsdp_config.param_offload": (False, _NO_OFFLOAD),
    f"{ACTOR}.entropy_coeff": (0, "our learner's entropy has no gradient"),
    f"{ACTOR}.calculate_sum_pi_squared": (False, "our learner does not compute it"),
    f"{ACTOR}.optim.optimizer_impl": ("torch.optim", "our engine has its own optimizer"),
    f"{ACTOR}.optim.override_optimizer_config": (None, "our engine has its own optimizer"),
    f"{ACTOR}.checkpoint.async_save": (False, "our engine writes a checkpoint before it goes on"),
    f"{MODEL}.hf_config_path": (None, _OWN_FILES),
    f"{MODEL}.tokenizer_path": (None, _OWN_FILES),
    f"{MODEL}.mtp.enable": (False, "our decoder predicts one token"),
    f"{MODEL}.lora.rank": (0, f"that is Megatron's. Set {MODEL}.lora_rank"),
    f"{MODEL}.exclude_modules": (None, "name the adapted projections in target_modules"),
}


@dataclass(frozen=True)
class Job:
    settings: Mapping[str, Any]
    """The parts of verl's configuration that the presets pass on, in their usual places."""

    def __getitem__(self, key: str) -> Any:
        return functools.reduce(lambda part, name: part[name], key.split("."), self.settings)

    @property
    def has_our_engine(self) -> bool:
        return "backend" in self[NAME]

    @property
    def rollouts_dir(self) -> Path | None:
        return Path(folder).expanduser() if (folder := self[f"{NAME}.rollouts_dir"]) else None

    @functools.cached_property
    def loss(self) -> LossSettings | None:
        """None if the loss is one of verl's."""
        correction = LOSS_MODES.get(self[f"{ACTOR}.policy_loss.loss_mode"])
        if correction is None:
            return None
        require_choice(f"{ACTOR}.loss_agg_mode", self[f"{ACTOR}.loss_agg_mode"], _REDUCTIONS)
        low, high = (self[f"{ACTOR}.clip_ratio_{side}"] for side in ("low", "high"))
        return LossSettings(
            correction=correction,
            reduction=_REDUCTIONS[self[f"{ACTOR}.loss_agg_mode"]],
            clip_low=self[f"{ACTOR}.clip_ratio"] if low is None else low,
            clip_high=self[f"{ACTOR}.clip_ratio"] if high is None else high,
            **self._ours(CORRECTION_OPTIONS),
        )

    @property
    def temperature(self) -> float:
        return float(self[f"{ROLLOUT}.temperature"])

    def policy_settings(self) -> PolicySettings:
        """For our engine."""
        optim = self[f"{ACTOR}.optim"]
        targets = self[f"{MODEL}.target_modules"]
        require_choice(f"{ACTOR}.optim.optimizer", optim["optimizer"], ("AdamW", "SGD"))
        require_choice(f"{ACTOR}.optim.lr_scheduler_type", optim["lr_scheduler_type"], ("constant", "cosine"))
        adapters = {}
        if self[f"{MODEL}.lora_rank"] and not self[f"{MODEL}.lora_adapter_path"]:
            adapters = {
                "lora_rank": self[f"{MODEL}.lora_rank"],
                "lora_alpha": self[f"{MODEL}.lora_alpha"],
                "lora_targets": (targets,) if isinstance(targets, str) else tuple(targets),
            }
        return PolicySettings(
            model=self[f"{MODEL}.path"],
            adapter=self[f"{MODEL}.lora_adapter_path"],
            seed=self[f"{ROLLOUT}.seed"],
            max_batch=self[f"{ROLLOUT}.max_num_seqs"],
            optimizer=optim["optimizer"].lower(),
            beta1=optim["betas"][0],
            beta2=optim["betas"][1],
            weight_decay=optim["weight_decay"],
            max_grad_norm=optim["clip_grad"] if optim.get("grad_clip") is None else optim["grad_clip"],
            **adapters,
            **self._ours(_ENGINE_KEYS),
        )

    def _ours(self, keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: value for key, value in self[NAME].items() if key in keys}

    def check(self) -> None:
        known = ["rollouts_dir", *CORRECTION_OPTIONS]
        if self.has_our_engine:
            known += _ENGINE_KEYS
        for key in self[NAME]:
            require(
                key in known or key not in _ENGINE_KEYS,
                f"{NAME}.{key}",
                self[NAME][key],
                "come with +fp4rl=engine",
            )
            require_choice(f"a key under {NAME}", key, known)
        self._require(_FIXED_ALWAYS)
        if self.loss:
            self._require(_FIXED_FOR_OUR_LOSS)
            estimator = self["algorithm.adv_estimator"]
            rule = "give each response one advantage, as grpo does: our losses judge whole responses"
            require(estimator not in _ADVANTAGES_BY_TOKEN, "algorithm.adv_estimator", estimator, rule)
        elif unused := self._ours(CORRECTION_OPTIONS):
            raise UsageError(
                f"{NAME}.{next(iter(unused))} is set, but the loss_mode is one of verl's. Remove it."
            )
        if self.has_our_engine:
            self._check_for_our_engine()
        else:
            rule = "be another: our rollout reads our engine's weights. For both, use +fp4rl=engine"
            require(self[f"{ROLLOUT}.name"] != NAME, f"{ROLLOUT}.name", NAME, rule)

    def _require(self, fixed: _Fixed) -> None:
        for key, (value, reason) in fixed.items():
            require(
                self[key] == value, key, self[key], f"be {'null' if value is None else repr(value)}: {reason}"
            )

    def _check_for_our_engine(self) -> None:
        require_choice(f"{ACTOR}.strategy", self[f"{ACTOR}.strategy"], ("fsdp", "fsdp2"))
        self._require(_FIXED_FOR_OUR_ENGINE)
        libraries = self[f"{MODEL}.external_lib"]
        is_listed = __package__ in (libraries if isinstance(libraries, list) else [libraries])
        require(is_listed, f"{MODEL}.external_lib", libraries, f"include {__package__}")
        for key in self[f"{MODEL}.override_config"].keys() - {"attn_implementation"}:
            raise UsageError(f"{MODEL}.override_config sets {key}, but {_OWN_FILES}. Edit its config.json.")
        parameters = self[MODEL].get("target_parameters")
        rule = "be null: to adapt experts, name `experts` in target_modules"
        require(not parameters, f"{MODEL}.target_parameters", parameters, rule)
        for key in (f"{ACTOR}.checkpoint.{verb}_contents" for verb in ("save", "load")):
            is_whole = {"model", "optimizer", "extra"} <= set(self[key])
            require(is_whole, key, self[key], "have model, optimizer and extra: our checkpoints are whole")
            rule = "leave out hf_model: `fp4rl export` writes a checkpoint for other programs"
            require("hf_model" not in self[key], key, self[key], rule)
        rule = "be above 0: greedy responses are all the same and have no gradient"
        require(0 < self.temperature < math.inf, f"{ROLLOUT}.temperature", self.temperature, rule)
        lr = self[f"{ACTOR}.optim.lr"]
        require(0 <= lr < math.inf, f"{ACTOR}.optim.lr", lr, "be at least 0")
        self.policy_settings()
