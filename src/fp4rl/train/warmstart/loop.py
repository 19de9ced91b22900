"""A warm start's steps, from its model or its last checkpoint to its result."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from fp4rl.chat import Tokenizer
from fp4rl.diagnostics.cards import Origin, Stage, write_card
from fp4rl.errors import Fp4rlError, UsageError, required
from fp4rl.evaluation import evaluate
from fp4rl.models import Decoder, load_model
from fp4rl.models.files.identity import deciding_files, identify
from fp4rl.models.files.kept_bases import WARM_START_RUN, keep
from fp4rl.models.files.static_scales import read_static_scales
from fp4rl.models.initialization import small_qwen3, train_tokenizer
from fp4rl.policy import Models, NotFiniteError, Policy, banner
from fp4rl.policy.checkpoints import add_checkpoint, model_as_it_began, resync, write_model_files
from fp4rl.policy.loading import checkpoint_source
from fp4rl.policy.masters import MasterWeights
from fp4rl.publishing import publishing
from fp4rl.response import Response
from fp4rl.runs.clock import Clock
from fp4rl.runs.folder import METRICS, json_line
from fp4rl.runs.interrupts import deferred_stop
from fp4rl.runs.progress import Progress, last_checkpoint, progress_towards
from fp4rl.runs.reproducibility import seeded
from fp4rl.sampler import Sampling
from fp4rl.tasks.data.fingerprints import set_names
from fp4rl.tasks.data.order import DataOrder
from fp4rl.tasks.data.sources import source_list
from fp4rl.train.cards import describe_adapters, held_out_scores, trend
from fp4rl.train.epochs import steps_of_epochs
from fp4rl.train.record import start_time
from fp4rl.train.warmstart.config import CHECKED_SAMPLES, WarmStartConfig
from fp4rl.train.warmstart.examples import Examples, Rows, read_sources, texts_of
from fp4rl.train.warmstart.record import (
    require_new,
    require_same_kind,
    require_same_run,
    resolved,
    run_within,
    warm_start_record,
)

_PROBLEMS = "problems.jsonl"
_SCORED_AT_ONCE = 1024


class WarmStart:
    """Construction checks and loads everything, and writes nothing."""

    def __init__(self, config: WarmStartConfig, notify: Callable[[str], None] = print) -> None:
        self.notify = notify
        self.folder = run_within(required("out", config.out))
        self.out = self.folder.path.parent
        self.config = config = resolved(config, self.folder)
        self.stop_signal: int | None = None
        if not config.resume:
            require_new(self.folder)
        self.checkpoint = last_checkpoint(self.folder) if config.resume else None
        if self.checkpoint:
            require_same_kind(self.folder, config)
        rows = read_sources(source_list(config.data), config, notify)
        whole = dataclasses.replace(config, max_problems=None, target_accuracy=None)
        held_out = {
            name: read_sources([source], whole, notify)
            for source, name in set_names(config.eval_data).items()
        }
        with seeded(config.seed, "start"):
            if self.checkpoint or config.model or config.adapter:
                self.tokenizer, self.model = self._given_model()
            else:
                self.tokenizer, self.model = self._fresh_model(rows)
        if not self.tokenizer.stop_ids:
            raise UsageError(
                "the model has no EOS token, so it cannot be taught to stop. Set eos_token_id in its config."
            )
        # A template may write the date into each prompt.
        self.tokenizer.now = started = start_time(self.folder) if config.resume else datetime.now()
        positions = self.model.config.max_positions
        self._data = Examples(rows, self.tokenizer, positions, config, notify)
        self.prompts = self._data.prompts
        self.examples = self._data.responses
        self.held_out = {
            name: Examples(own, self.tokenizer, positions, whole, notify).responses
            for name, own in held_out.items()
        }
        if config.epochs is not None:
            steps = steps_of_epochs(config.epochs, len(self.examples), config.batch_size, notify)
            self.config = config = dataclasses.replace(config, steps=steps, epochs=None)
        self.progress = progress_towards(config.steps, self.checkpoint)
        self.record = warm_start_record(config, self.folder, self._data.fingerprint())
        self.record["started"] = started.isoformat()
        if self.checkpoint:
            require_same_run(self.folder, config, self.record)
        self.schedule = config.schedule()
        models = Models(MasterWeights(self.model), self.tokenizer)
        self.policy = Policy(models, config.policy_settings(), resume=self.checkpoint)
        if self.checkpoint:
            resync(self.policy, config.seed, self.progress.step)

    def _given_model(self) -> tuple[Tokenizer, Decoder]:
        config = self.config
        if self.checkpoint:
            start = dataclasses.replace(config, model=model_as_it_began(config.model, self.checkpoint))
            source = checkpoint_source(start, self.checkpoint)
        else:
            source = config.origin()
        tokenizer = source.load_tokenizer()
        device, backend = config.hardware()
        model = load_model(
            source,
            config.with_cache(),
            device,
            backend,
            storage=config.weights,
            lora=config.lora(),
            seed=config.seed,
        )
        if config.static_scales:
            read_static_scales(source.files, model)
        return tokenizer, model

    def _fresh_model(self, rows: Rows) -> tuple[Tokenizer, Decoder]:
        config = self.config
        tokenizer = train_tokenizer(list(texts_of(rows, config)), config.vocab_size)
        shape = small_qwen3(tokenizer, config.layers, config.width, config.experts, config.experts_per_token)
        model = Decoder(shape, config.with_cache(), *config.hardware())
        return tokenizer, model.randomize(config.seed, deviation=0.03, storage=config.weights)

    def describe(self) -> list[str]:
        lines = [banner.describe_backend(self.model), *banner.describe_model(self.model)]
        lines += self._data.describe()
        if self.checkpoint:
            lines.append(f"Resuming after step {self.progress.step}")
        return lines

    def run(self) -> Iterator[dict[str, Any]]:
        """Yields each step's metrics, then writes the model.

        Ctrl-C, SIGTERM, SIGHUP or SIGUSR1 saves a checkpoint instead, and sets `stop_signal`.
        """
        config = self.config
        with contextlib.ExitStack() as stack:
            stack.callback(self.folder.unlock)
            received = stack.enter_context(deferred_stop())
            self.folder.lock_at(self.checkpoint)
            if not config.resume:
                require_new(self.folder)
            self.folder.begin(self.record, self.progress.log_bytes, self.notify)
            order = DataOrder(len(self.examples), config.seed, self.progress.data_position)
            rows = list(self.folder.rows(METRICS))
            has_ended = self.progress.step == config.steps or any(map(self._meets_target, rows[-1:]))
            while not has_ended:
                step = self.progress.step + 1
                row = self._step(step, [self.examples[index] for index in order.take(config.batch_size)])
                rows.append(row)
                self.folder.append(METRICS, [row])
                self.progress = Progress(step, order.position)
                has_ended = step == config.steps or self._meets_target(row)
                is_stopping = bool(received) and not has_ended
                # Before the caller prints, because after a SIGHUP that can fail.
                if has_ended or is_stopping or (config.save_every and step % config.save_every == 0):
                    add_checkpoint(self.folder, self.progress, self.policy, config.keep_checkpoints)
                yield row
                if is_stopping:
                    self.stop_signal = max(received)
                    self.notify(f"Stopped and saved after step {step}. Add --resume to continue.")
                    return
            self._write_result(rows)

    def _meets_target(self, row: dict[str, Any]) -> bool:
        target = self.config.target_accuracy
        return target is not None and row.get("accuracy", -1) >= target

    def _step(self, step: int, batch: list[Response]) -> dict[str, Any]:
        config = self.config
        if self.policy.scales:
            # Or the held-out rows would give the first scales.
            self.policy.scales.start([example.prompt_ids for example in batch])
        before = self._held_out_losses("start_", 0) if step == 1 else {}
        row = {"step": step} | self._update(step, batch) | before
        if config.target_accuracy is not None and (step % config.check_every == 0 or step == config.steps):
            row["accuracy"] = self._accuracy(step)
        is_last = step == config.steps or self._meets_target(row)
        if is_last or (config.eval_every and step % config.eval_every == 0):
            row |= self._held_out_losses("", step)
        return row

    def _update(self, step: int, batch: list[Response]) -> dict[str, Any]:
        clock = Clock(self.model.device)
        with seeded(self.config.seed, step):
            loss = self.policy.forward_backward(batch, loss="cross_entropy")["loss"]
        with seeded(self.config.seed, step, "sync"):
            try:
                grad_norm = self.policy.optim_step(self.schedule.rate(step))["grad_norm"]
            except NotFiniteError:
                then = ", and add --resume --allow-changes" if self.folder.checkpoints() else ""
                raise Fp4rlError(
                    f"the loss or its gradient is not finite at step {step}. Lower --lr{then}."
                ) from None
        return {"loss": loss, "grad_norm": grad_norm, "time_step": clock.elapsed()}

    def _held_out_losses(self, prefix: str, step: int) -> dict[str, float]:
        """Means over the learned tokens, as the training loss is."""
        losses = {}
        with seeded(self.config.seed, step, "held out"):
            for name, examples in self.held_out.items():
                total = 0.0
                for at in range(0, len(examples), _SCORED_AT_ONCE):
                    scored = self.policy.score(examples[at : at + _SCORED_AT_ONCE])
                    total -= sum(float(logprobs.sum()) for logprobs in scored)
                losses[f"{prefix}loss/{name}"] = total / sum(example.sampled_count for example in examples)
        return losses

    def _accuracy(self, step: int) -> float:
        seed = self.config.seed + step
        prompts = [self.prompts[index] for index in DataOrder(len(self.prompts), seed).take(CHECKED_SAMPLES)]
        room = self.model.config.max_positions - max(len(prompt.ids) for prompt in prompts)
        # An eighth more than the longest solution.
        length = max(map(len, self.examples)) * 9 // 8 + 1
        sampling = Sampling(min(length, room), self.tokenizer.stop_ids)
        with seeded(self.config.seed, step, "accuracy"):
            return evaluate(self.policy.sampler, self.tokenizer, prompts, sampling, seed=seed).accuracy

    def _write_result(self, rows: Sequence[dict[str, Any]]) -> None:
        with publishing(self.out, replace=True) as folder:
            write_model_files(folder, self.policy)
            for name, lines in ((_PROBLEMS, self._data.problem_rows()), ("warmstart.jsonl", rows)):
                if lines:
                    (folder / name).write_text("".join(map(json_line, lines)), encoding="utf-8")
            if not (self.out / ".gitignore").exists():
                # `hf upload` leaves out what this lists.
                (folder / ".gitignore").write_text(f"/{WARM_START_RUN}/\n/{_PROBLEMS}\n")
            write_card(folder, self._stage(rows))
            self._keep_earlier_model(folder)
        accuracy = rows[-1].get("accuracy") if rows else None
        if accuracy is not None and accuracy < (self.config.target_accuracy or 0):
            self.notify(
                f"The accuracy is {accuracy:.2f}, short of the target. --resume with more --steps may reach it."
            )

    def _stage(self, rows: Sequence[dict[str, Any]]) -> Stage:
        config = self.config
        facts = {
            "Adapters": describe_adapters(self.policy),
            "Steps": f"{self.progress.step:,}, at a batch size of {config.batch_size}",
            "Learning rate": f"{config.lr:g}",
            "Training loss": trend(rows, "loss"),
            "Held-out loss": held_out_scores(rows, config.eval_data, "loss"),
        }
        return Stage(
            "Supervised training", Origin(**self.record["origin"]), self.model.recipe, config.data, facts
        )

    def _keep_earlier_model(self, new: Path) -> None:
        """Adapters that were trained on it find it by its contents."""
        if (self.out / "config.json").exists() and deciding_files(self.out) != deciding_files(new):
            place = keep(identify(str(self.out), self.out)).folder
            self.notify(f"The model so far is kept in {place}. Delete that if no adapter was trained on it.")
