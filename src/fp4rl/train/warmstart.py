"""Supervised training on worked solutions or whole conversations, of a given model or of a fresh small one."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fp4rl.chat import Tokenizer
from fp4rl.errors import Fp4rlError, UsageError, require_at_least, require_setting, required
from fp4rl.evaluation import evaluate
from fp4rl.learner import Learner
from fp4rl.models import Decoder, load_model, save_model
from fp4rl.models.initialization import small_qwen3, train_tokenizer
from fp4rl.models.settings import LoRASettings, ModelSettings
from fp4rl.policy import banner
from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.optimizer import Optimizer, OptimizerSettings
from fp4rl.response import Response
from fp4rl.runs.atomic import building_folder, require_unused
from fp4rl.runs.folder import json_line
from fp4rl.sampler import Sampler, Sampling
from fp4rl.tasks import DataSet, Problem, Prompt, PromptSettings, load_prompts
from fp4rl.tasks.data.columns import UNMARKED_COLUMN
from fp4rl.tasks.data.order import DataOrder
from fp4rl.tasks.data.transcripts import Transcript, load_supervised
from fp4rl.train.loop.engine import seeded
from fp4rl.train.transcript_tokens import (
    TranscriptEncoder,
    before_last_turn,
    describe_dialogues,
    texts_for_a_tokenizer,
)

_CHECKED_SAMPLES = 256
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


@dataclass(frozen=True, kw_only=True)
class WarmStartConfig(OptimizerSettings, PromptSettings, LoRASettings, ModelSettings):
    """Train on solutions or conversations, and write a Hugging Face folder. Without --model, start a small Qwen3."""

    data: str | None = None
    """A file of problems or conversations, or `arithmetic`. A problem without a solution is answered with its label.
    Of a conversation, every turn of the assistant's is learned."""
    out: str | None = None
    """The new model's folder. It also gets problems.jsonl, the problems that were used."""
    steps: int = 1000
    batch_size: int = 64
    lr: float = 0.0
    """The learning rate. 0 chooses 1.5e-3 for a fresh model, 2e-5 for a given one and 2e-4 for adapters."""
    warmup_steps: int = 20
    seed: int = 0
    target_accuracy: float | None = None
    """Stop once this share of sampled answers to the training problems is right."""
    check_every: int = 20
    """Steps between checks of the accuracy."""
    max_problems: int | None = None
    """Use only the first so many problems that meet the length limits."""
    min_solution_tokens: int = 1
    max_solution_tokens: int = 1024
    """Rows whose solution, EOS included, is outside these limits are skipped. All of the assistant's turns count."""
    micro_batch_tokens: int | None = None
    layers: int = 4
    """A fresh model's depth."""
    width: int = 256
    """A fresh model's width."""
    vocab_size: int = 2048
    """The most tokens in a fresh model's tokenizer."""
    experts: int = 0
    """Make the fresh model a mixture of this many experts."""
    experts_per_token: int = 2

    def __post_init__(self) -> None:
        for part in (ModelSettings, LoRASettings, PromptSettings, OptimizerSettings):
            part.__post_init__(self)
        require_at_least(self, 1, "steps", "batch_size", "check_every", "max_problems", "max_solution_tokens")
        require_at_least(self, 1, "micro_batch_tokens", "layers", "experts_per_token")
        require_at_least(self, 0, "seed", "experts")
        require_setting(self, "target_accuracy", 0 <= (self.target_accuracy or 0) <= 1, "be from 0 to 1")
        is_given = self.model or self.adapter
        require_setting(self, "lora_rank", is_given or not self.lora_rank, "come with --model, to adapt")
        for field in ("layers", "width", "vocab_size", "experts", "experts_per_token"):
            if is_given and getattr(self, field) != getattr(WarmStartConfig, field):
                raise UsageError(f"{field} shapes a fresh model, but model is set too. Remove one of them.")


def _target(problem: Problem) -> str:
    """GSM8K's solutions hold notes for a calculator, which the model does not have."""
    return _CALCULATOR_NOTE.sub("", problem.solution) if problem.solution else f"\\boxed{{{problem.label}}}"


class WarmStart:
    """Construction checks and loads everything, and writes nothing."""

    def __init__(self, config: WarmStartConfig, notify: Callable[[str], None] = print) -> None:
        self.config, self.notify = config, notify
        self.out = Path(required("out", config.out)).expanduser().resolve()
        require_unused(self.out)
        data = load_supervised(required("data", config.data), config, notify)
        if config.target_accuracy is not None and isinstance(data, list):
            rule = "come with problems, or with conversations that have labels and no tools"
            require_setting(config, "target_accuracy", any(transcript.problem for transcript in data), rule)
        with seeded(config.seed, "start"):
            self.tokenizer, self.model = (
                self._given_model() if config.model or config.adapter else self._fresh_model(data)
            )
        if not self.tokenizer.stop_ids:
            raise UsageError(
                "the model has no EOS token, so it cannot be taught to stop. Set eos_token_id in its config."
            )
        self.prompts, self.examples = (
            self._dialogues(data) if isinstance(data, list) else self._examples(data)
        )
        lr = config.lr or (2e-4 if self.model.lora else 2e-5 if config.model else 1.5e-3)
        self.masters = MasterWeights(self.model)
        self.optimizer = Optimizer(self.model, replace(config, lr=lr), steps=config.steps)
        self.learner = Learner(self.model, micro_batch_tokens=config.micro_batch_tokens)
        self.sampler = Sampler(self.model, _CHECKED_SAMPLES)

    def _given_model(self) -> tuple[Tokenizer, Decoder]:
        config, source = self.config, self.config.origin()
        return Tokenizer.load(source.files), load_model(
            source,
            config.with_cache(),
            *config.hardware(),
            True,
            config.weights,
            lora=config.lora(),
            seed=config.seed,
        )

    def _texts(self, data: DataSet | list[Transcript]) -> Iterable[str]:
        if isinstance(data, list):
            return list(texts_for_a_tokenizer(data, self.config.vocab_size))
        prompts = (
            message["content"] for problem in data.problems for message in self.config.messages(problem)
        )
        return [*prompts, *map(_target, data.problems)]

    def _fresh_model(self, data: DataSet | list[Transcript]) -> tuple[Tokenizer, Decoder]:
        config = self.config
        tokenizer = train_tokenizer(self._texts(data), config.vocab_size)
        shape = small_qwen3(tokenizer, config.layers, config.width, config.experts, config.experts_per_token)
        return tokenizer, Decoder(shape, config.with_cache(), *config.hardware()).randomize(
            config.seed, deviation=0.03, storage=config.weights
        )

    def _examples(self, data: DataSet) -> tuple[list[Prompt], list[Response]]:
        config, positions = self.config, self.model.config.max_positions
        prompts = load_prompts(data, self.tokenizer, config, positions - 1, self.notify)
        solutions = self.tokenizer.encode([_target(prompt.problem) for prompt in prompts])
        targets = [(*ids, self.tokenizer.stop_ids[0]) for ids in solutions]
        least, most = config.min_solution_tokens, config.max_solution_tokens
        pairs = [
            (p, t)
            for p, t in zip(prompts, targets, strict=True)
            if least <= len(t) <= min(most, positions - len(p.ids))
        ]
        limits = f"{config.min_solution_tokens} to {config.max_solution_tokens} tokens within the model's positions"
        if not pairs:
            raise UsageError(
                f"no solution has {limits}. Change --min-solution-tokens or --max-solution-tokens."
            )
        if len(pairs) < len(prompts):
            self.notify(
                f"Skipped {len(prompts) - len(pairs)} of {len(prompts)} problems whose solution does not have {limits}."
            )
        pairs = pairs[: config.max_problems]
        examples = [
            Response(p.ids, np.array(t, dtype=np.int64), np.zeros(len(t), dtype=np.float32)) for p, t in pairs
        ]
        return [prompt for prompt, _ in pairs], examples

    def _dialogues(self, transcripts: list[Transcript]) -> tuple[list[Prompt], list[Response]]:
        """The prompts are those of the labelled ones, and lead up to their last turns."""
        config = self.config
        lengths = range(config.min_solution_tokens, config.max_solution_tokens + 1)
        encoder = TranscriptEncoder(self.tokenizer, config, self.model.config.max_positions, lengths)
        pairs = list(itertools.islice(encoder.usable(transcripts, str(config.data)), config.max_problems))
        prompts = [Prompt(t.problem, before_last_turn(example)) for t, example in pairs if t.problem]
        notices = [
            f"Skipped {len(rows):,} of {len(transcripts):,} conversations that {fault}, the first being row {rows[0]}."
            for fault, rows in encoder.skipped.items()
        ]
        if not pairs or (config.target_accuracy is not None and not prompts):
            raise UsageError(f"no {'labelled ' * bool(pairs)}conversation is left. {' '.join(notices)}")
        for notice in notices:
            self.notify(notice)
        return prompts, [example for _, example in pairs]

    def describe(self) -> list[str]:
        data = [f"Data: {len(self.examples):,} problems"]
        if self.examples[0].loss_mask is not None:
            data = describe_dialogues(self.examples, self.tokenizer)
        return [banner.describe_backend(self.model), *banner.describe_model(self.model), *data]

    def run(self) -> Iterator[dict[str, Any]]:
        """Yields each step's metrics, then writes the folder."""
        config, rows = self.config, []
        order = DataOrder(len(self.examples), config.seed)
        for step in range(1, config.steps + 1):
            with seeded(config.seed, step):
                row = self._step(step, [self.examples[index] for index in order.take(config.batch_size)])
            if config.target_accuracy is not None and (
                step % config.check_every == 0 or step == config.steps
            ):
                row["accuracy"] = self._accuracy(step)
            rows.append(row)
            yield row
            if config.target_accuracy is not None and row.get("accuracy", -1) >= config.target_accuracy:
                break
        if config.target_accuracy and rows[-1]["accuracy"] < config.target_accuracy:
            self.notify(
                f"The accuracy is {rows[-1]['accuracy']:.2f}, short of the target. More --steps may reach it."
            )
        self._write(rows)

    def _step(self, step: int, batch: list[Response]) -> dict[str, Any]:
        tokens = sum(example.sampled_count for example in batch)
        loss = self.learner.run(batch, lambda _, logprobs: -logprobs.sum() / tokens).loss
        norm = self.masters.gradient_norm()
        assert norm is not None
        row = {"step": step, "loss": float(loss), "grad_norm": float(norm)}
        if not math.isfinite(row["loss"] + row["grad_norm"]):
            raise Fp4rlError(f"the loss or its gradient is not finite at step {step}. Lower --lr.")
        self.optimizer.step(norm, step)
        self.masters.sync()
        return row

    def _accuracy(self, step: int) -> float:
        seed = self.config.seed + step
        prompts = [self.prompts[index] for index in DataOrder(len(self.prompts), seed).take(_CHECKED_SAMPLES)]
        room = self.model.config.max_positions - max(len(prompt.ids) for prompt in prompts)
        sampling = Sampling(min(max(map(len, self.examples)) * 9 // 8 + 1, room), self.tokenizer.stop_ids)
        return evaluate(self.sampler, self.tokenizer, prompts, sampling, seed=seed).accuracy

    def _write(self, rows: list[dict[str, Any]]) -> None:
        problems = [
            {
                "prompt": p.messages if p.is_chat else p.messages[0]["content"],
                "label": p.label,
                "solution": p.solution,
            }
            | ({UNMARKED_COLUMN: True} if p.answer_is_last_number else {})
            for p, _ in self.prompts
        ]
        require_unused(self.out)
        with building_folder(self.out) as folder:
            save_model(self.model, self.tokenizer, folder)
            for name, lines in (("problems.jsonl", problems), ("warmstart.jsonl", rows)):
                if lines:
                    (folder / name).write_text("".join(map(json_line, lines)), encoding="utf-8")
