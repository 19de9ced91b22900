"""The GRPO loop."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fp4rl.backends.memory import return_unused_memory
from fp4rl.diagnostics.cards import write_card
from fp4rl.diagnostics.layer_statistics import layer_statistics
from fp4rl.errors import Fp4rlError, require_setting, required
from fp4rl.models import locate
from fp4rl.models.files.kept_bases import kept
from fp4rl.objectives.drift import DriftWatch
from fp4rl.policy import Policy, banner
from fp4rl.policy.checkpoints import add_checkpoint, resync, write_model
from fp4rl.policy.objective import LossError
from fp4rl.policy.ranks.world import World
from fp4rl.preparation import PrepareConfig
from fp4rl.preparation.automatic import describe_plan
from fp4rl.publishing import discard, require_writable
from fp4rl.recipes import get_recipe
from fp4rl.runs import RunFolder
from fp4rl.runs.clock import Clock
from fp4rl.runs.folder import LAYERS, METRICS, ROLLOUTS, SAMPLES
from fp4rl.runs.interrupts import Abandoned, deferred_stop
from fp4rl.runs.progress import Progress
from fp4rl.runs.reproducibility import seeded
from fp4rl.runs.sinks import open_sinks
from fp4rl.tasks import RewardError
from fp4rl.train.best import BestModel, finish_move, held_out_mean, measure_of
from fp4rl.train.callbacks import CallbackLike, as_callbacks
from fp4rl.train.cards import run_stage
from fp4rl.train.config import TrainConfig
from fp4rl.train.inputs import Inputs
from fp4rl.train.kl import describe_kl, kl_from_bf16
from fp4rl.train.length import choose_length
from fp4rl.train.logs import rollout_rows, sample_rows
from fp4rl.train.memory_check import require_enough_memory
from fp4rl.train.preparing import PreparationStoppedError, Watch, exhaust, pending_preparation
from fp4rl.train.resolving import resolved
from fp4rl.train.rollouts import Collector
from fp4rl.train.signal_watch import SignalWatch
from fp4rl.train.step import Sample, Update, run_step

_MOST_SKIPS_IN_A_ROW = 3
_LAYER_STATISTICS_RESPONSES = 2


class Trainer:
    """Construction checks and loads everything. It writes only to prepare the model, which takes the run's folder.

    `notify` receives messages for people, and `watch` a preparation's progress. Under torchrun every rank makes a
    Trainer. Only the first prepares, writes files and gets the messages.
    """

    def __init__(
        self,
        config: TrainConfig,
        notify: Callable[[str], None] = print,
        callbacks: Iterable[CallbackLike] = (),
        watch: Watch = exhaust,
    ) -> None:
        self.callbacks = as_callbacks(callbacks)
        self._is_told_to_stop = False
        self._holds_folder = False
        required("model", config.model or config.adapter)
        self.folder = RunFolder(required("out", config.out))
        config = resolved(config)
        self.world = World(torch.device(config.device), config.rank_timeout)
        self.notify = notify if self.world.is_writer else lambda _: None
        self.stop_signal: int | None = None
        if self.world.is_distributed:
            require_setting(config, "sampler_noise", not config.sampler_noise, "be 0 under torchrun")
        if not config.resume:
            self.folder.require_new()
        self.inputs = inputs = Inputs(config, self.notify)
        self.config = config = inputs.config
        self.tokenizer = inputs.tokenizer
        self.progress = inputs.progress
        self.result = self.folder.result(inputs.has_adapters)
        """Where the trained model, or its adapter, goes."""
        if self.world.is_writer:
            for place in (self.result, self.folder.path / "checkpoints"):
                require_writable(place, "a folder of the run")
        require_enough_memory(config, inputs, self.world)
        try:
            if plan := inputs.preparation_plan():
                self._prepare(plan, watch)
            self.policy = self._load_policy()
            if config.max_new_tokens is None:
                self._choose_length()
        except BaseException:
            self._release_folder()
            raise
        self.best = BestModel(self.folder, measure_of(self.config, inputs)) if config.keep_best else None
        if self.best and inputs.checkpoint:
            self.best.resume(config.allow_changes)
        self.collector = Collector(self.policy, self.config, inputs)
        self._drift = DriftWatch()
        self._signal = SignalWatch(inputs.record)
        earlier = list(itertools.islice(self.folder.rows(METRICS), self.progress.step))
        for row in earlier:
            self._drift.observe(row)
            self._signal.observe(row, is_earlier=True)
        has_scores = not earlier or any(name.startswith("accuracy/") for name in earlier[-1])
        self._lacks_evaluation = self._is_evaluated(self.progress.step) and not has_scores
        """Whether the evaluation of the checkpoint's own step was broken off."""
        self._saved_step = self.progress.step
        self._skips_in_a_row = 0

    def _prepare(self, plan: PrepareConfig, watch: Watch) -> None:
        def on_the_first_rank() -> int | None:
            if not self.world.is_writer:
                return None
            if self.config.resume:
                self._claim_folder()
            preparation = pending_preparation(self.folder, plan, self.inputs.prompts, self.notify)
            if preparation is None:
                return None
            self._claim_folder()
            self.notify(describe_plan(plan))
            watch(preparation.run())
            return preparation.stop_signal

        # No rank may still be checking that the folder is new.
        self.world.wait()
        if stop_signal := self.world.each(on_the_first_rank)[0]:
            raise PreparationStoppedError(stop_signal)
        # The policy sizes itself by free memory, and its weights would strand the preparation's large segments.
        return_unused_memory()

    def _load_policy(self) -> Policy:
        config = self.config
        policy = self.inputs.load_policy(config, self.world)
        if self.inputs.checkpoint or any(recipe.is_stochastic for recipe in config.recipes()):
            resync(policy, config.seed, self.progress.step)
        return policy

    def _choose_length(self) -> None:
        self.notify("Sampling a few responses, to choose --max-new-tokens")
        length, reason = self.world.each(lambda: choose_length(self.policy, self.config, self.inputs))[0]
        self.notify(f"{reason}.")
        self.config = dataclasses.replace(self.config, max_new_tokens=length)
        self.inputs.record["max_new_tokens"] = length
        self.inputs.set_length(length)

    @property
    def no_signal_cause(self) -> str | None:
        """Why no step so far had anything to learn from, or None if one had."""
        return self._signal.cause()

    def describe(self) -> list[str]:
        model = self.policy.model
        sampler_model = self.policy.sampler_model
        lines = [banner.describe_backend(model)]
        if self.world.is_distributed:
            held = "each with all adapters" if model.lora else "with sharded master weights"
            lines.append(f"Ranks: {self.world.size}, {held}")
        lines += banner.describe_model(model)
        if sampler_model is not model:
            lines += banner.describe_recipe(sampler_model, "Sampler's recipe")
        lines.append(
            f"{banner.describe_exactness(model, sampler_model)}; {banner.describe_loss(self.config)}"
        )
        if self.config.loss in ("gspo", "cispo") and self.config.updates_per_rollout == 1:
            lines.append(
                f"With one update a rollout, {self.config.loss} has GRPO's gradient. Raise --updates-per-rollout."
            )
        if self.config.teacher:
            lines.append(banner.describe_teacher(self.policy.settings))
        return [*lines, banner.describe_drafts(self.policy.sampler), *self.inputs.describe()]

    def _claim_folder(self) -> None:
        if not self.world.is_writer:
            return
        if not self._holds_folder:
            if self.config.resume:
                self.folder.lock_at(self.inputs.checkpoint)
            else:
                self.folder.lock()
                self.folder.require_new()
            self._holds_folder = True
        is_older = self.folder.exists() and "fingerprints" not in self.folder.read_config()
        if is_older and (self.folder.model / "config.json").exists():
            # Version 0.1 kept no base for adapters, so there may be some that need this one.
            place = kept(locate(self.folder.model).identified()).folder
            self.notify(f"The model so far is kept in {place}. Delete that if no adapter was trained on it.")
        self.folder.begin(self.inputs.record, self.progress.log_bytes, self.notify)
        finish_move(self.folder)
        if self.inputs.checkpoint and self.progress.step < self.config.steps:
            # It is about to be outdated, and the last checkpoint holds the same weights.
            discard(self.result)

    def _release_folder(self) -> None:
        self.folder.unlock()
        self._holds_folder = False

    def run(self, save_result: bool = True) -> Iterator[dict[str, Any]]:
        """Yields each step's metrics. Ctrl-C, SIGTERM, SIGHUP or SIGUSR1 saves, and sets `stop_signal`.

        Without `save_result`, a run that reaches its end leaves its last weights in memory alone.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(self._release_folder)
            stack.callback(self.inputs.task.close)
            received = self.collector.stop_requests = stack.enter_context(deferred_stop())
            # No rank may still be checking that the folder is new.
            self.world.wait()
            self.world.each(self._claim_folder)
            sinks = self.config.sinks if self.world.is_writer else ()
            send = stack.enter_context(
                open_sinks(sinks, self.folder.path, self.inputs.record, self.progress.step)
            )
            self._call_back("on_start")
            for row in self._steps(received):
                send(row)
                self._call_back("on_step", row)
                yield row
            if self.progress.step < self.config.steps and not self.world.any(self._is_told_to_stop):
                self._save()
                self.stop_signal = max(self.world.each(lambda: max(received, default=0)))
                self.notify(f"Stopped and saved after step {self.progress.step}. Add --resume to continue.")
            elif save_result:
                self._save()
                write_model(self.result, self.policy, replace=True, add_files=self._write_card)
            if self.stop_signal is None and (cause := self.no_signal_cause):
                self.notify(f"No step had anything to learn from. {cause}")
            # The launcher stops every rank as soon as one fails, so none leaves before the files are whole.
            self.world.wait()
            self._call_back("on_end")

    def _write_card(self, folder: Path, scores: Mapping[str, float] | None = None) -> None:
        """The `scores` by which the best weights were chosen may be missing from the log."""
        rows = list(self.folder.rows(METRICS))
        if scores:
            rows = [*rows[:-1], *(row | dict(scores) for row in rows[-1:])]
        stage = run_stage(
            self.config,
            self.inputs.card_origin,
            self.inputs.reward.names,
            self.policy,
            self.progress.step,
            rows,
            is_best=bool(scores),
        )
        write_card(folder, stage)

    def stop(self) -> None:
        """Ends the run after the present step, with a checkpoint and its result, as if that were the last."""
        self._is_told_to_stop = True

    def _call_back(self, event: str, *arguments: Any) -> None:
        try:
            for callback in self.callbacks:
                getattr(callback, event)(self, *arguments)
        except Exception:
            # Other ranks would not join in.
            if not self.world.is_distributed:
                self._save()
            raise

    def train(self) -> list[dict[str, Any]]:
        """Run to the end, and return the metrics."""
        return list(self.run())

    def _steps(self, stop_requests: Sequence[int]) -> Iterator[dict[str, Any]]:
        config = self.config
        if self.best and self._lacks_evaluation:
            try:
                self._offer_best(self._evaluate("", self.progress.step + 1))
            except Abandoned:
                return
        while self.progress.step < config.steps:
            if self.world.any(bool(stop_requests) or self._is_told_to_stop):
                return
            updates = self.policy.optimizer.updates
            try:
                row = self._step(self.progress.step + 1)
            except Abandoned:
                return
            except RewardError as error:
                self._save()
                raise RewardError(f"{error} {self._how_to_resume()}") from error
            except LossError as error:
                # Weights that a part of the step has moved belong to no step. Other ranks would not join in.
                if self.policy.optimizer.updates == updates and not self.world.is_distributed:
                    self._save()
                raise LossError(f"{error} Fix the function. {self._how_to_resume()}") from error
            # Before the caller prints, because after a SIGHUP that can fail.
            is_stopping = bool(stop_requests) and not self.world.is_distributed
            if is_stopping or (config.save_every and self.progress.step % config.save_every == 0):
                self._save()
            yield row
            if self._signal.gives_up and self.progress.step < config.steps:
                self._save()
                raise Fp4rlError(
                    f"none of {self.progress.step} steps had anything to learn from, so the run stops. "
                    f"{self.no_signal_cause} To go on from here, add --resume --allow-changes."
                )
            if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
                self._save()
                raise Fp4rlError(
                    f"{self._skips_in_a_row} steps in a row had a non-finite loss or gradient, so the run stops. Its "
                    f"last good weights are in {self.folder.checkpoint(self.progress.step)}. Lower --lr, or use a "
                    "recipe with more bits, and continue with --resume --allow-changes."
                )

    def _how_to_resume(self) -> str:
        step = self._saved_step
        return f"Then add --resume to continue after step {step}, with --allow-changes if you edit the code."

    def _save(self) -> None:
        if self._saved_step < self.progress.step:
            add_checkpoint(self.folder, self.progress, self.policy, self.config.keep_checkpoints)
            self._saved_step = self.progress.step
            self.world.wait()
            self._call_back("on_save", self.folder.checkpoint(self.progress.step))

    def _step(self, step: int) -> dict[str, Any]:
        config = self.config
        before = self._evaluate("start_", 1) if step == 1 else {}
        samples, update, metrics = run_step(self.policy, config, step, self._collect)
        self._explain_skips(step, update)
        skipped = self.progress.skipped_steps
        if not update.was_finite:
            skipped += 1
        row: dict[str, Any] = {"step": step} | metrics | {"skipped_steps": skipped} | before
        self._signal.observe(row)
        for kind, message in self._drift.observe(row).items():
            row.setdefault("warnings", []).append(kind)
            self.notify(f"Warning at step {step}: {message}")
        interruption = None
        scores = {}
        if self._is_evaluated(step):
            try:
                scores = self._evaluate("", step + 1)
                row |= scores
            except (RewardError, Abandoned) as error:
                # The weights have moved, so the step must be counted before they are saved.
                interruption = error
        self._log(step, row, samples, update)
        drawing = self.collector.drawing
        self.progress = Progress(
            step, drawing.order.position, skipped_steps=skipped, data_mix=drawing.state()
        )
        if interruption:
            raise interruption
        # Before the step's checkpoint, from which a resumed run would not come back to it.
        self._offer_best(scores)
        return row

    def _is_evaluated(self, step: int) -> bool:
        every = self.config.steps_between_evaluations
        return step == self.config.steps or bool(every and step % every == 0)

    def _offer_best(self, scores: Mapping[str, float]) -> None:
        if self.best and scores:
            add_card = functools.partial(self._write_card, scores=scores)
            self.best.offer(self.progress.step, held_out_mean(scores), self.policy, add_card)

    def _collect(self, step: int, clock: Clock) -> tuple[list[Sample], dict[str, Any]]:
        samples, metrics = self.collector.collect(step, clock)
        masters = self.policy.masters
        if step == 1 and masters.sampler_model.recipe != get_recipe("bf16"):
            with seeded(self.config.seed, step, "kl"):
                kl = kl_from_bf16(masters, self.config, [sample.response for sample in samples])
            metrics["kl_from_bf16"] = kl
            self.notify(describe_kl(kl, masters))
        return samples, metrics

    def _log(self, step: int, row: dict[str, Any], samples: Sequence[Sample], update: Update) -> None:
        config = self.config
        masters = self.policy.masters
        logs: dict[str, Iterable[dict[str, Any]]] = {
            SAMPLES: sample_rows(step, samples, config, self.inputs.reward.is_graded)
        }
        if config.layer_stats_every and step % config.layer_stats_every == 0:
            few = [sample.response for sample in samples[:: config.group_size][:_LAYER_STATISTICS_RESPONSES]]
            layers = layer_statistics(
                self.policy.sampler_model, masters.whole(masters.parameters.items()), few
            )
            logs[LAYERS] = ({"step": step} | layer for layer in layers)
        if config.save_rollouts:
            logs[ROLLOUTS] = rollout_rows(step, samples, update)
        if self.world.is_writer:
            for log, rows in (logs | {METRICS: [row]}).items():
                self.folder.append(log, rows)

    def _explain_skips(self, step: int, update: Update) -> None:
        self._skips_in_a_row = 0 if update.was_finite else self._skips_in_a_row + 1
        if not update.was_finite:
            broken = int((~update.tokens.sampler_logprobs.isfinite()).sum())
            cause = f"{broken} of the sampler's log-probs are" if broken else "the loss or its gradient is"
            if update.applied:
                self.notify(
                    f"Step {step} was partly skipped: {cause} not finite. {update.applied} of its "
                    f"{self.config.updates_per_rollout} updates changed the weights."
                )
            else:
                self.notify(f"Step {step} was skipped: {cause} not finite. The weights are unchanged.")

    def _evaluate(self, prefix: str, step: int) -> dict[str, float]:
        by_reward = self.inputs.reward.replaces_grader
        means = {}
        for name, prompts in self.inputs.eval_prompts.items():
            mean = self.collector.held_out_score(prompts, step, by_reward)
            means[f"{prefix}accuracy/{name}"] = mean
            if by_reward:
                means[f"{prefix}reward/{name}"] = mean
        return means
