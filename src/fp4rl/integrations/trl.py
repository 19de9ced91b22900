"""TRL's GRPO trainer with a precision recipe, and a loss that reads the sampler's log-probs. It is not exact."""

import inspect
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4rl.errors import Fp4rlError, UsageError, require, require_choice
from fp4rl.integrations.rollout_file import append_rollouts, logprob_row
from fp4rl.integrations.trl_sampling import DecodingLogprobs, decoded_weights
from fp4rl.models.files.checkpoint import write_recipe
from fp4rl.nn import convert
from fp4rl.objectives import Correction, GapStatistics, LossSettings, Reduction, Tokens, Totals, policy_loss
from fp4rl.objectives.corrections import reference_kl
from fp4rl.objectives.loss import reduced
from fp4rl.recipes import RecipeLike, get_recipe

try:
    import trl
except ImportError as error:
    raise ImportError("fp4rl.integrations.trl needs TRL: pip install 'fp4rl[trl]'") from error

_REDUCTIONS: dict[str, Reduction] = {"grpo": "response", "dapo": "token"}
_CUT = "a cut or altered distribution would look like a gap"
_OWN_LOSS = "it belongs to TRL's own loss, which the correction replaces"
_HARMLESS_GENERATION_KEYS = (
    "eos_token_id",
    "pad_token_id",
    "stop",
    "stop_strings",
    "seed",
    "disable_compile",
)
_NEUTRAL = {
    **{
        name: (value, _CUT)
        for name, value in {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}.items()
    },
    "importance_sampling_level": ("token", _OWN_LOSS),
    "top_entropy_quantile": (1, _OWN_LOSS),
    **dict.fromkeys(
        ("off_policy_mask_threshold", "delta", "entropy_coef", "use_adaptive_entropy"), (None, _OWN_LOSS)
    ),
    "use_transformers_continuous_batching": (False, "it gives no log-probs"),
}


def _loss_settings(args: Any, correction: Correction) -> LossSettings:
    for name, (neutral, reason) in _NEUTRAL.items():
        value = getattr(args, name, None)
        require(not value or value == neutral, name, value, f"be {neutral!r}: {reason}")
    for name in args.generation_kwargs or ():
        is_harmless = name in _HARMLESS_GENERATION_KEYS
        require(is_harmless, "a key of generation_kwargs", name, f"be left out: {_CUT}")
    require_choice("loss_type", args.loss_type, _REDUCTIONS)
    require(correction != "score-centering", "correction", correction, "be another: TRL keeps no top tokens")
    return LossSettings(
        correction=correction,
        reduction=_REDUCTIONS[args.loss_type],
        clip_low=args.epsilon,
        clip_high=args.epsilon if args.epsilon_high is None else args.epsilon_high,
    )


def _mask(inputs: dict[str, Any]) -> Tensor:
    mask: Tensor = inputs["completion_mask"] * inputs.get("tool_mask", 1)
    return mask.bool()


class GRPOTrainer(trl.GRPOTrainer):
    """Takes TRL's arguments, and three more. With `save_rollouts`, it writes a file for `fp4rl diagnose`."""

    def __init__(
        self,
        *arguments: Any,
        recipe: RecipeLike = "nvfp4",
        correction: Correction = "triage",
        save_rollouts: bool = True,
        **options: Any,
    ) -> None:
        given = inspect.signature(trl.GRPOTrainer).bind(*arguments, **options).arguments
        for name in ("peft_config", "quantization_config"):
            if given.get(name) is not None:
                raise UsageError(
                    f"{name} is set, but a recipe trains all of a model's own weights. Remove it."
                )
        self.recipe = get_recipe(recipe)
        _loss_settings(given.get("args") or trl.GRPOConfig, correction)
        super().__init__(*arguments, **options)
        if parallelism := self.accelerator.parallelism_config:
            require(
                parallelism.tp_size == 1,
                "tp_size",
                parallelism.tp_size,
                "be 1: a recipe needs whole matrices",
            )
        self.loss_settings = _loss_settings(self.args, correction)
        self.save_rollouts = save_rollouts
        if self.use_vllm or self.accelerator.num_processes > 1:
            warnings.warn(
                "fp4rl's TRL trainer has never run with vLLM or with several processes", stacklevel=2
            )
        convert(self.model, self.recipe, quiet=not self.accelerator.is_main_process)
        if self.ref_model is not None:
            convert(self.accelerator.unwrap_model(self.ref_model), self.recipe, quiet=True)
        self._gaps = {"train": GapStatistics(), "eval": GapStatistics()}
        if self.use_vllm and self.recipe.weight.format != "bf16":
            self._send_decoded_weights(self.vllm_generation)

    def _send_decoded_weights(self, generation: Any) -> None:
        """TRL would send the masters, and vLLM would sample from a model that is not quantized at all."""
        if generation._dist.is_fsdp or generation._dist.is_zero3:
            raise UsageError(
                "use_vllm is true, but sharded weights cannot be decoded for vLLM, which would sample from the "
                "master weights. Use plain data parallelism, or fp4rl's engine in verl."
            )
        # From 1.21 on, TRL cuts stacked experts apart after this method, and the pieces could not be recognized.
        method = "_iter_model_params" if hasattr(generation, "_iter_model_params") else "_iter_named_params"
        masters = getattr(generation, method)
        setattr(generation, method, lambda: decoded_weights(self.model, masters()))

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        """With the recipe, which `fp4rl export` and `fp4rl eval` then use. Checkpoints come this way too."""
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save:
            # First, since saving may push the folder to the hub.
            folder.mkdir(parents=True, exist_ok=True)
            write_recipe(folder, self.recipe)
        super().save_model(output_dir, *arguments, **options)

    def _generate_single_turn(self, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        if self.use_vllm:
            return tuple(super()._generate_single_turn(*arguments, **options))
        decoding = DecodingLogprobs(self.temperature)
        with decoding.watching(self.model):
            completions, _, sampling_mask = super()._generate_single_turn(*arguments, **options)
        return completions, decoding.of(completions), sampling_mask

    def _update_totals(self, inputs: dict[str, Any]) -> Totals:
        """The denominators of the whole optimizer step, over the number of ranks, whose gradients are averaged."""
        batches = [inputs]
        scale = 1.0
        if self.model.training:
            accumulated = self.current_gradient_accumulation_steps
            held = self.args.steps_per_generation
            batches = self._buffered_inputs
            scale = accumulated / held
            # Otherwise a step spans rollouts, some not yet sampled, and this one's counts stand for them.
            if held % accumulated == 0:
                first = self._step % held // accumulated * accumulated
                batches = batches[first : first + accumulated]
                scale = 1.0
        own = torch.stack([torch.stack(Totals.of(_mask(batch))) for batch in batches]).sum(0)
        return Totals(*self.accelerator.reduce(own.float(), "mean") * scale)

    def _compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any]) -> Tensor:
        if inputs.get("sampling_per_token_logps") is None:
            raise Fp4rlError(
                "the rollout gave no log-probs, but the correction needs them. Return `logprobs`."
            )
        ids, mask = (
            torch.cat([inputs[f"prompt_{k}"], inputs[f"completion_{k}"]], dim=1) for k in ("ids", "mask")
        )
        require("pixel_values" not in inputs, "the batch", "images", "be text alone")
        length = inputs["completion_ids"].size(1)
        logprobs, entropies, balancing = self._get_per_token_logps_and_entropies(
            model, ids, mask, length, compute_entropy=True, compute_aux_loss=self.aux_loss_enabled
        )
        sampled = inputs["sampling_per_token_logps"]
        old = inputs.get("old_per_token_logps")
        tokens = Tokens.of(logprobs, sampled, inputs["advantages"], _mask(inputs), old)
        tokens.require_finite()
        totals = self._update_totals(inputs)
        mode = "train" if self.model.training else "eval"
        loss = policy_loss(tokens, self.loss_settings, totals)
        means = {"entropy": entropies}
        if self.beta:
            means["kl"] = kl = reference_kl(tokens, inputs["ref_per_token_logps"])
            if self.args.use_bias_correction_kl:
                kl = kl * (tokens.logprobs - tokens.old_logprobs).exp()
            loss = loss + self.beta * reduced(
                kl, tokens.mask.to(kl.dtype), tokens.mask, self.loss_settings, totals
            )
        if self.aux_loss_enabled:
            accumulated = self.current_gradient_accumulation_steps if mode == "train" else 1
            loss = loss + self.router_aux_loss_coef * balancing / accumulated
        for name, values in means.items():
            self._metrics[mode][name].append(
                float((values.detach() * tokens.mask).sum() / tokens.mask.sum().clamp(min=1))
            )
        self._record(tokens, inputs, mode)
        return loss

    def _record(self, tokens: Tokens, inputs: dict[str, Any], mode: str) -> None:
        self._gaps[mode].add(tokens)
        held = self.args.steps_per_generation
        is_first_use = self._step % (held * self.num_iterations) < held
        if not (self.save_rollouts and mode == "train" and is_first_use):
            return
        rows = []
        for row, kept in enumerate(tokens.mask):
            prompt = inputs["prompt_ids"][row][inputs["prompt_mask"][row].bool()].tolist()
            ids = inputs["completion_ids"][row][kept].tolist()
            text = self.processing_class.decode(ids, skip_special_tokens=True)
            named = {"step": self.state.global_step + 1, "prompt_ids": prompt, "token_ids": ids}
            rows.append(named | logprob_row(tokens, row) | {"text": text})
        append_rollouts(Path(self.args.output_dir), self.accelerator.process_index, rows)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        mode = "train" if self.model.training else "eval"
        if self._gaps[mode].sums["tokens"]:
            for name, value in self._gaps[mode].summary().items():
                if math.isfinite(value):
                    self._metrics[mode][name].append(value)
        self._gaps[mode] = GapStatistics()
        super().log(logs, start_time)
