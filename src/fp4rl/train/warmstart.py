"""Supervised training on worked solutions or whole conversations, of a given model or of a fresh small one."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fp4rl.chat import Tokenizer
from fp4rl.errors import Fp4rlError, UsageError, require_at_least, require_setting, required
from fp4rl.evaluation import evaluate
from fp4rl.models import Decoder, load_model
from fp4rl.models.files.static_scales import read_static_scales
from fp4rl.models.initialization import small_qwen3, train_tokenizer
from fp4rl.models.settings import LoRASettings, TrainableModelSettings
from fp4rl.policy import Models, NotFiniteError, Policy, PolicySettings, banner
from fp4rl.policy.checkpoints import write_model_files
from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.optimizer import OptimizerSettings, Schedule
from fp4rl.policy.settings import settings_from
from fp4rl.publishing import publishing, require_unused
from fp4rl.response import Response
from fp4rl.runs.folder import json_line
from fp4rl.runs.reproducibility import seeded
from fp4rl.sampler import Sampling
from fp4rl.tasks import DataSet, Problem, Prompt, PromptSettings, load_prompts
from fp4rl.tasks.data.columns import UNMARKED_COLUMN
from fp4rl.tasks.data.conversations import OPTIONS_COLUMN
from fp4rl.tasks.data.order import DataOrder
from fp4rl.tasks.data.transcript_tokens import (
    TranscriptEncoder,
    before_last_turn,
    describe_dialogues,
    solution_ids,
    texts_for_a_tokenizer,
)
from fp4rl.tasks.data.transcripts import Transcript, load_supervised

_CHECKED_SAMPLES = 256
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


@dataclass(frozen=True, kw_only=True)
class WarmStartConfig(OptimizerSettings, PromptSettings, LoRASettings, TrainableModelSettings):
    """Train on solutions or conversations, and write a Hugging Face folder. Without --model, start a small Qwen3."""

    data: str | None = None
    """A file of problems or conversations, or `arithmetic`. A problem without a solution is answered with its label.
    Of a conversation, the assistant's turns are learned, except those in its prompt or marked as context."""
    out: str | None = None
    """The new model's folder. It also gets problems.jsonl, the problems that were used."""
    steps: int = 1000
    batch_size: int = 64
    lr: float = 0.0
    """The learning rate. 0 chooses 1.5e-3 for a fresh model, 2e-5 for a given one and 2e-4 for adapters."""
    warmup_steps: int = 20
    """Steps over which the learning rate rises linearly."""
    decay_steps: int = 0
    """The last steps, over which the learning rate falls linearly towards 0."""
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
        for part in (TrainableModelSettings, LoRASettings, PromptSettings, OptimizerSettings):
            part.__post_init__(self)
        require_at_least(self, 1, "steps", "batch_size", "check_every", "max_problems", "max_solution_tokens")
        require_at_least(self, 1, "micro_batch_tokens", "layers", "experts_per_token")
        require_at_least(self, 0, "lr", "warmup_steps", "decay_steps", "seed", "experts")
        require_setting(self, "target_accuracy", 0 <= (self.target_accuracy or 0) <= 1, "be from 0 to 1")
        is_given = self.model or self.adapter
        require_setting(self, "lora_rank", is_given or not self.lora_rank, "come with --model, to adapt")
        for field in ("layers", "width", "vocab_size", "experts", "experts_per_token"):
            if is_given and getattr(self, field) != getattr(WarmStartConfig, field):
                raise UsageError(f"{field} shapes a fresh model, but model is set too. Remove one of them.")

    def policy_settings(self) -> PolicySettings:
        return settings_from(self, max_batch=_CHECKED_SAMPLES, speculate="off")

    def schedule(self, has_adapters: bool) -> Schedule:
        if has_adapters:
            default = 2e-4
        elif self.model:
            default = 2e-5
        else:
            default = 1.5e-3
        return Schedule(self.lr or default, self.steps, self.warmup_steps, self.decay_steps)


def _target(problem: Problem) -> str:
    """GSM8K's solutions hold notes for a calculator, which the model does not have."""
    return _CALCULATOR_NOTE.sub("", problem.solution) if problem.solution else f"\\boxed{{{problem.label}}}"


def _problem_row(problem: Problem) -> dict[str, Any]:
    prompt = problem.messages if problem.is_chat else problem.messages[0]["content"]
    row: dict[str, Any] = {"prompt": prompt, "label": problem.label, "solution": problem.solution}
    if problem.tools:
        row["tools"] = problem.tools
    if problem.template_options:
        row[OPTIONS_COLUMN] = problem.template_options
    if problem.answer_is_last_number:
        row[UNMARKED_COLUMN] = True
    return row


class WarmStart:
    """Construction checks and loads everything, and writes nothing."""

    def __init__(self, config: WarmStartConfig, notify: Callable[[str], None] = print) -> None:
        self.notify = notify
        self.out = Path(required("out", config.out)).expanduser().resolve()
        require_unused(self.out)
        data = load_supervised(required("data", config.data), config, notify)
        self.config = config = config.chosen()
        if config.target_accuracy is not None and isinstance(data, list):
            rule = "come with problems, or with conversations that have labels and no tools"
            require_setting(config, "target_accuracy", any(transcript.problem for transcript in data), rule)
        with seeded(config.seed, "start"):
            if config.model or config.adapter:
                self.tokenizer, self.model = self._given_model()
            else:
                self.tokenizer, self.model = self._fresh_model(data)
        if not self.tokenizer.stop_ids:
            raise UsageError(
                "the model has no EOS token, so it cannot be taught to stop. Set eos_token_id in its config."
            )
        if isinstance(data, list):
            self.prompts, self.examples = self._dialogues(data)
        else:
            self.prompts, self.examples = self._examples(data)
        self.schedule = config.schedule(has_adapters=self.model.lora is not None)
        self.policy = Policy(Models(MasterWeights(self.model), self.tokenizer), config.policy_settings())

    def _given_model(self) -> tuple[Tokenizer, Decoder]:
        config = self.config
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

    def _texts(self, data: DataSet | list[Transcript]) -> Iterable[str]:
        if isinstance(data, list):
            return list(texts_for_a_tokenizer(data, train_tokenizer([], self.config.vocab_size)))
        prompts = (
            message["content"] for problem in data.problems for message in self.config.messages(problem)
        )
        return [*prompts, *map(_target, data.problems)]

    def _fresh_model(self, data: DataSet | list[Transcript]) -> tuple[Tokenizer, Decoder]:
        config = self.config
        tokenizer = train_tokenizer(self._texts(data), config.vocab_size)
        shape = small_qwen3(tokenizer, config.layers, config.width, config.experts, config.experts_per_token)
        model = Decoder(shape, config.with_cache(), *config.hardware())
        return tokenizer, model.randomize(config.seed, deviation=0.03, storage=config.weights)

    def _examples(self, data: DataSet) -> tuple[list[Prompt], list[Response]]:
        config = self.config
        positions = self.model.config.max_positions
        prompts = load_prompts(data, self.tokenizer, config, positions - 1, self.notify)
        solutions = [_target(prompt.problem) for prompt in prompts]
        targets, notices = solution_ids(prompts, solutions, config.chat_format(self.tokenizer), config)
        for notice in notices:
            self.notify(notice)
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
        examples = [Response(prompt.ids, np.array(target)) for prompt, target in pairs]
        return [prompt for prompt, _ in pairs], examples

    def _dialogues(self, transcripts: list[Transcript]) -> tuple[list[Prompt], list[Response]]:
        """The prompts are those of the labelled ones, and lead up to their last turns."""
        config = self.config
        lengths = range(config.min_solution_tokens, config.max_solution_tokens + 1)
        encoder = TranscriptEncoder(self.tokenizer, config, self.model.config.max_positions, lengths)
        pairs = list(itertools.islice(encoder.usable(transcripts, str(config.data)), config.max_problems))
        prompts = [Prompt(t.problem, before_last_turn(example)) for t, example in pairs if t.problem]
        notices = encoder.notices(transcripts)
        if not pairs or (config.target_accuracy is not None and not prompts):
            wanted = "labelled conversation" if pairs else "conversation"
            raise UsageError(f"no {wanted} is left. {' '.join(notices)}")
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
        rows = []
        with publishing(self.out) as folder:
            for row in self._steps():
                rows.append(row)
                yield row
            self._write(folder, rows)

    def _steps(self) -> Iterator[dict[str, Any]]:
        config = self.config
        order = DataOrder(len(self.examples), config.seed)
        for step in range(1, config.steps + 1):
            with seeded(config.seed, step):
                row = self._step(step, [self.examples[index] for index in order.take(config.batch_size)])
            is_checked = step % config.check_every == 0 or step == config.steps
            if config.target_accuracy is not None and is_checked:
                row["accuracy"] = self._accuracy(step)
            yield row
            if config.target_accuracy is not None and row.get("accuracy", -1) >= config.target_accuracy:
                break
        if config.target_accuracy and row["accuracy"] < config.target_accuracy:
            self.notify(
                f"The accuracy is {row['accuracy']:.2f}, short of the target. More --steps may reach it."
            )

    def _step(self, step: int, batch: list[Response]) -> dict[str, Any]:
        loss = self.policy.forward_backward(batch, loss="cross_entropy")["loss"]
        try:
            grad_norm = self.policy.optim_step(self.schedule.rate(step))["grad_norm"]
        except NotFiniteError:
            raise Fp4rlError(f"the loss or its gradient is not finite at step {step}. Lower --lr.") from None
        return {"step": step, "loss": loss, "grad_norm": grad_norm}

    def _accuracy(self, step: int) -> float:
        seed = self.config.seed + step
        prompts = [self.prompts[index] for index in DataOrder(len(self.prompts), seed).take(_CHECKED_SAMPLES)]
        room = self.model.config.max_positions - max(len(prompt.ids) for prompt in prompts)
        # An eighth more than the longest solution.
        length = max(map(len, self.examples)) * 9 // 8 + 1
        sampling = Sampling(min(length, room), self.tokenizer.stop_ids)
        return evaluate(self.policy.sampler, self.tokenizer, prompts, sampling, seed=seed).accuracy

    def _write(self, folder: Path, rows: list[dict[str, Any]]) -> None:
        problems = [_problem_row(prompt.problem) for prompt in self.prompts]
        write_model_files(folder, self.policy)
        for name, lines in (("problems.jsonl", problems), ("warmstart.jsonl", rows)):
            if lines:
                (folder / name).write_text("".join(map(json_line, lines)), encoding="utf-8")
