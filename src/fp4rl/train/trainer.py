"""The GRPO loop."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fp4rl.errors import Fp4rlError, UsageError, require, required
from fp4rl.evaluation import evaluate
from fp4rl.models import Tokenizer, find_model, load_model, save_model
from fp4rl.models.checkpoint import read_config
from fp4rl.runs import RunFolder
from fp4rl.runs.atomic import building_folder
from fp4rl.runs.folder import METRICS, ROLLOUTS
from fp4rl.tasks import RewardError, load_prompts, load_reward
from fp4rl.train import banner
from fp4rl.train.checkpoints import Progress, read_progress, restore_optimizer, save_checkpoint
from fp4rl.train.clock import Clock, peak_memory_gib
from fp4rl.train.config import TrainConfig
from fp4rl.train.engine import Engine, Update
from fp4rl.train.experience import Collector, Sample
from fp4rl.train.interrupts import deferred_stop
from fp4rl.train.record import require_same_run, resolved, run_record

_MOST_SKIPS_IN_A_ROW = 3


class Trainer:
    """Construction checks and loads everything, and writes nothing. `notify` receives messages for people."""

    def __init__(self, config: TrainConfig, notify: Callable[[str], None] = print) -> None:
        required("model", config.model)
        self.config = config = resolved(config)
        self.notify, self.folder = notify, RunFolder(required("out", config.out))
        self.stop_signal: int | None = None
        if not config.resume:
            self.folder.require_new()
        reward = load_reward(config.reward)
        data = config.load(required("data", config.data), needs_labels=config.reward == "math")
        eval_data = {name: config.load(name) for name in config.eval_data}
        self._record = run_record(config, data.problems)
        checkpoint = self._checkpoint_to_resume() if config.resume else None
        self.progress = read_progress(checkpoint) if checkpoint else Progress()
        rule = f"be at least {self.progress.step}, the step of the run's last checkpoint"
        require(config.steps >= self.progress.step, "steps", config.steps, rule)

        source = checkpoint or find_model(required("model", config.model))
        positions = read_config(source).max_positions
        rule = f"be below the model's {positions} positions"
        require(config.max_new_tokens < positions, "max_new_tokens", config.max_new_tokens, rule)
        self.tokenizer = Tokenizer.load(source)
        room = positions - config.max_new_tokens
        prompts = load_prompts(data, self.tokenizer, config, room, notify, for_math=config.reward == "math")
        self._eval_prompts = {
            name: load_prompts(sets, self.tokenizer, config, room, notify) for name, sets in eval_data.items()
        }

        model = load_model(source, config.recipes()[0], *config.hardware(), storage=config.weights)
        self.engine = Engine(model, config, self.tokenizer.stop_ids)
        self.collector = Collector(self.engine, self.tokenizer, prompts, reward)
        if checkpoint:
            restore_optimizer(checkpoint, self.progress, self.engine.optimizer)
            self.collector.order.position = self.progress.data_position
        if checkpoint or any(recipe.is_stochastic for recipe in config.recipes()):
            self.engine.sync(self.progress.step)
        self._saved_step, self._skips_in_a_row = self.progress.step, 0
        self._duplicates = data.rows - len(data.problems)

    def _checkpoint_to_resume(self) -> Path | None:
        if not self.folder.exists():
            raise UsageError(
                f"resume is true, but {self.folder.path} holds no run. Remove --resume to start one."
            )
        require_same_run(self.folder, self.config, self._record)
        checkpoints = self.folder.checkpoints()
        if not checkpoints:
            self.notify("The run has no checkpoint yet, so it starts again from step 1.")
        return checkpoints[-1] if checkpoints else None

    def describe(self) -> list[str]:
        model, sampler = self.engine.model, self.engine.sampler_model
        dropped = f" ({self._duplicates:,} duplicates dropped)" if self._duplicates else ""
        return [
            banner.describe_backend(model),
            *banner.describe_model(model),
            *(banner.describe_model(sampler, "Sampler's recipe") if sampler is not model else []),
            f"{banner.describe_exactness(model, sampler)}; correction {self.config.correction}",
            f"Data: {len(self.collector.prompts):,} prompts{dropped}",
            f"First prompt: {self.tokenizer.decode([self.collector.prompts[0].ids], special_tokens=True)[0]!r}",
            *([f"Resuming after step {self.progress.step}"] if self.progress.step else []),
        ]

    def run(self) -> Iterator[dict[str, Any]]:
        """Yields each step's metrics. Ctrl-C or SIGTERM finishes the step, saves, and sets `stop_signal`."""
        self.folder.lock()
        try:
            if not self.config.resume:
                self.folder.require_new()
            self.folder.write_config(self._record)
            self.folder.rewind_logs(self.progress.log_bytes)
            with deferred_stop() as received:
                yield from self._steps(received)
                self._save()
                if self.progress.step < self.config.steps:
                    self.stop_signal = received[0]
                    self.notify(
                        f"Stopped and saved after step {self.progress.step}. Add --resume to continue."
                    )
                    return
                with building_folder(self.folder.model) as folder:
                    save_model(self.engine.model, self.tokenizer, folder)
        finally:
            self.folder.unlock()

    def train(self) -> list[dict[str, Any]]:
        """Run to the end, and return the metrics."""
        return list(self.run())

    def _steps(self, stop_requests: Sequence[int]) -> Iterator[dict[str, Any]]:
        config = self.config
        while self.progress.step < config.steps and not stop_requests:
            try:
                row = self._step(self.progress.step + 1)
            except RewardError as error:
                self._save()
                raise RewardError(
                    f"{error} Then add --resume to continue after step {self.progress.step}."
                ) from error
            if config.save_every and self.progress.step % config.save_every == 0:
                self._save()
            yield row
            if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
                self._save()
                raise Fp4rlError(
                    f"{self._skips_in_a_row} steps in a row had a non-finite loss or gradient, so the run stops. Its "
                    f"last good weights are in {self.folder.checkpoint(self.progress.step)}. Lower --lr, or use a "
                    "recipe with more bits, and continue with --resume --allow-changes."
                )

    def _save(self) -> None:
        if self._saved_step < self.progress.step:
            save_checkpoint(
                self.folder,
                self.progress,
                self.engine.optimizer,
                self.tokenizer,
                self.config.keep_checkpoints,
            )
            self._saved_step = self.progress.step

    def _step(self, step: int) -> dict[str, Any]:
        config, engine = self.config, self.engine
        before = self._evaluate("start_accuracy") if step == 1 else {}
        clock = Clock(engine.model.device)
        samples, row = self.collector.collect(step, clock)
        with clock.phase("update"):
            advantages = torch.tensor([sample.advantage for sample in samples])
            update = engine.update([sample.response for sample in samples], advantages, step)
        with clock.phase("sync"):
            changed = engine.sync(step)
        self._explain(step, update, row)
        skipped = self.progress.skipped_steps + (not update.was_finite)
        row = (
            {"step": step} | row | update.metrics | {"codes_changed_share": changed, "skipped_steps": skipped}
        )
        row |= clock.times() | {"peak_memory_gib": peak_memory_gib(engine.model.device)} | before
        if step == config.steps or (config.eval_every and step % config.eval_every == 0):
            row |= self._evaluate("accuracy")
        if config.save_rollouts:
            self.folder.append(ROLLOUTS, _rollout_rows(step, samples, update))
        self.folder.append(METRICS, [row])
        self.progress = Progress(step, self.collector.order.position, skipped_steps=skipped)
        return row

    def _explain(self, step: int, update: Update, row: dict[str, Any]) -> None:
        self._skips_in_a_row = 0 if update.was_finite else self._skips_in_a_row + 1
        if not update.was_finite:
            broken = int((~update.tokens.sampler_logprobs.isfinite()).sum())
            cause = f"{broken} of the sampler's log-probs are" if broken else "the loss or its gradient is"
            self.notify(f"Step {step} was skipped: {cause} not finite. The weights are unchanged.")
        elif not update.had_signal:
            masked = self.config.mask_truncated and row["groups_with_signal"]
            cause = (
                "the responses that differ in reward were truncated and masked"
                if masked
                else "within each group, all rewards are equal"
            )
            self.notify(f"Step {step} has nothing to learn from: {cause}. The weights are unchanged.")
        elif self.engine.optimizer.updates == 1 and abs(update.metrics["loss"]) < 1e-4:
            self.notify(
                "A loss near zero is normal: advantages add up to zero in each group. Watch grad_norm instead."
            )

    def _evaluate(self, label: str) -> dict[str, float]:
        config = self.config
        sampling = dataclasses.replace(self.engine.sampling, temperature=config.eval_temperature)
        return {
            f"{label}/{name}": evaluate(
                self.engine.sampler, self.tokenizer, prompts, sampling, config.eval_samples, config.seed
            ).accuracy
            for name, prompts in self._eval_prompts.items()
        }


def _rollout_rows(step: int, samples: Sequence[Sample], update: Update) -> Iterator[dict[str, Any]]:
    for sample, learner_logprobs in zip(samples, update.tokens.logprobs.cpu().numpy(), strict=True):
        response = sample.response
        yield {
            "step": step,
            "prompt_ids": response.prompt_ids,
            "token_ids": response.token_ids.tolist(),
            "sampler_logprobs": response.sampler_logprobs.tolist(),
            "learner_logprobs": learner_logprobs[: len(response)].tolist(),
            "advantage": sample.advantage,
            "reward": sample.reward,
            "text": sample.text,
            "finished": response.finished,
            "weight_version": response.weight_version,
        } | ({"extras": sample.extras} if sample.extras else {})
