"""A preparation from start to end: sample, calibrate, compensate, distil and save."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp4rl.diagnostics.cards import write_card
from fp4rl.diagnostics.kl import mean_kl
from fp4rl.errors import Fp4rlError, UsageError, require
from fp4rl.json_files import read_json, write_json
from fp4rl.models import Decoder, read_config
from fp4rl.models.files.identity import contents_of, digest_of
from fp4rl.models.files.lineage import write_lineage
from fp4rl.models.files.static_scales import read_static_scales
from fp4rl.policy import Models, NotFiniteError, Policy
from fp4rl.policy.checkpoints import add_checkpoint, resync
from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.ranks.world import World, is_launched_by_torchrun
from fp4rl.policy.static_scales import SCALING_PROMPTS, StaticScales
from fp4rl.preparation.card import preparation_stage
from fp4rl.preparation.compensation import COMPENSATION_PROBLEMS
from fp4rl.preparation.config import PrepareConfig
from fp4rl.preparation.inputs import Inputs
from fp4rl.preparation.memory import card_gib, holds_masters
from fp4rl.preparation.moments import CALIBRATION_PROBLEMS, measure_moments
from fp4rl.preparation.moved_weights import BASE
from fp4rl.preparation.samples import (
    groups_per_step,
    store_samples,
    stored_samples,
)
from fp4rl.preparation.teachers import ResidentTeacher, StreamedTeacher
from fp4rl.publishing import publishing
from fp4rl.response import Response
from fp4rl.runs.clock import Clock
from fp4rl.runs.folder import METRICS
from fp4rl.runs.interrupts import deferred_stop
from fp4rl.runs.progress import Progress, read_progress
from fp4rl.runs.reproducibility import hardware_name, seeded, versions
from fp4rl.sampler import Sampler, Sampling
from fp4rl.tasks import Prompt
from fp4rl.tasks.data.order import DataOrder

REPORT_FILE = "fp4rl_preparation.json"
_REPORT_VERSION = 1
_PLACES = ("model", "adapter", "data", "out")
"""The report gets published with the model, so it leaves these settings empty. Its fingerprints stand for them."""
KL_BY_STAGE = ("kl_rounded", "kl_calibrated", "kl_compensated", "kl_distilled")


class Tick(NamedTuple):
    stage: str
    done: int
    total: int
    row: dict[str, Any] | None = None
    """A distillation step's metrics."""


def read_report(folder: Path) -> dict[str, Any]:
    report = read_json(folder / REPORT_FILE)
    version = report.get("format_version")
    field = f"the format_version of {folder / REPORT_FILE}"
    require(version == _REPORT_VERSION, field, version, f"be {_REPORT_VERSION}. Upgrade fp4rl")
    return report


def _fingerprint(folder: Path) -> str:
    return digest_of([contents_of(part) for part in (folder, folder / BASE) if part.is_dir()])


def is_as_prepared(folder: Path) -> bool:
    """Whether its files are those that its report describes. An older report does not say."""
    stated = read_report(folder).get("fingerprint")
    return stated is None or stated == _fingerprint(folder)


class Preparation:
    """Construction checks and loads everything, and writes nothing.

    A command that prepares for itself gives its own `prompts`, and gets no list of the costliest projections.
    Unless it `saves`, the result is `student` alone.
    """

    def __init__(
        self,
        config: PrepareConfig,
        notify: Callable[[str], None] = print,
        prompts: Sequence[Prompt] | None = None,
        saves: bool = True,
    ) -> None:
        self._stands_alone = prompts is None
        if self._stands_alone and is_launched_by_torchrun():
            raise UsageError("prepare runs in one process. Start it without torchrun.")
        clock = Clock(torch.device("cpu"))
        self.notify = notify
        self._saves = saves
        self.inputs = inputs = Inputs(config, notify, prompts)
        self.config = inputs.config
        self.work = inputs.work
        self.checkpoint = inputs.checkpoint
        self.split = inputs.split
        self.progress = Progress()
        self.responses: list[Response] = []
        self.report: dict[str, Any] = dict.fromkeys(KL_BY_STAGE) | {
            "is_compensated": False,
            "is_distilled": False,
            "seconds": {},
        }
        """What is known so far. In the end, what fp4rl_preparation.json holds."""
        shape = read_config(inputs.start.base)
        if self.checkpoint:
            self.progress = read_progress(self.checkpoint)
            self.responses = stored_samples(self.work, len(inputs.requests), shape.vocabulary)
            self.report = self.work.stored_report()
        self.models: ResidentTeacher | StreamedTeacher
        with seeded(config.seed, "start"):
            if holds_masters(shape, self.config, card_gib(self.config), saves):
                self.models = ResidentTeacher(self.config, inputs.start, self.checkpoint)
            else:
                self.models = StreamedTeacher(
                    self.config, inputs.start, self.checkpoint, self.work.path, saves
                )
        self._add_seconds("load", clock)
        self.stop_signal: int | None = None

    @property
    def student(self) -> Decoder:
        return self.models.student

    def describe(self) -> list[str]:
        resumed = [f"Resuming after step {self.progress.step}"] if self.checkpoint else []
        return [*self.models.describe(), *self.inputs.describe(), *resumed]

    def run(self) -> Iterator[Tick]:
        """Ctrl-C or SIGTERM during distillation finishes the step, saves, and sets `stop_signal`."""
        # A command that prepares for itself owns the folder, and may have prepared there before.
        replace = not self._stands_alone
        with self.work.claimed(self.progress), publishing(self.inputs.out, replace) as folder:
            if not self.checkpoint:
                yield from self._sample()
                with self._timed("record"):
                    for done in self.models.record(self._taught()):
                        yield Tick("Recording the BF16 model", done, len(self._taught()))
                yield from self._improve_rounding()
                with self._clocked("checksum"):
                    self.work.store_report(self.report)
            elif self.config.static_scales:
                read_static_scales(self.checkpoint, self.student)
            self._start_static_scales()
            if self.config.distill_steps:
                yield from self._distil()
                if self.stop_signal is not None:
                    return
                yield from self._keep_or_undo_distillation()
            if self._saves:
                yield Tick("Saving", 0, 1)
                self._save(folder)
        self.work.discard()

    def _taught(self) -> Sequence[Response]:
        """The responses on which the student is compared with the BF16 model."""
        return self.responses if self.config.distill_steps else self.responses[: self.split.held_out]

    def _start_static_scales(self) -> None:
        if not self.config.static_scales:
            return
        prompts = [response.prompt_ids for response in self.split.firsts(self.responses, SCALING_PROMPTS)]
        StaticScales(self.student, World(self.student.device)).start(prompts)

    def prepare(self) -> dict[str, Any]:
        """Run to the end, and return the report."""
        for _ in self.run():
            pass
        return self.report

    def _add_seconds(self, stage: str, clock: Clock) -> None:
        self.report["seconds"][stage] = self.report["seconds"].get(stage, 0) + clock.elapsed()

    @contextlib.contextmanager
    def _clocked(self, stage: str) -> Iterator[None]:
        clock = Clock(self.models.bf16.device)
        yield
        self._add_seconds(stage, clock)

    @contextlib.contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        """For a stage that has random numbers of its own."""
        with self._clocked(stage), seeded(self.config.seed, stage):
            yield

    def _load_student(self) -> Decoder:
        """A frozen student is loaded at its first use, and again over a new base."""
        with self._clocked("load"):
            return self.student

    def _sample(self) -> Iterator[Tick]:
        config = self.config
        ended: dict[int, Response] = {}
        with self._clocked("load"):
            model = self.models.sampling_model()
            sampler = Sampler(
                model,
                min(config.max_batch, len(self.inputs.requests)),
                config.cache_tokens,
                speculate=config.speculate,
            )
        if (recipe := model.recipe.name) != "bf16":
            self.notify(f"The BF16 model does not fit here, so its responses are sampled in {recipe}.")
        self.report["sampled_in"] = recipe
        sampling = Sampling(config.max_new_tokens, self.inputs.tokenizer.stop_ids)
        with self._timed("sample"):
            tickets = [sampler.add(request, sampling) for request in self.inputs.requests]
            while sampler.busy:
                yield Tick(f"Sampling in {recipe.upper()}", len(ended), len(tickets))
                ended |= sampler.step()
        # Distillation does not read the sampler's log-probs, so they are neither kept nor stored.
        self.responses = [Response(ended[at].prompt_ids, ended[at].token_ids) for at in tickets]
        store_samples(self.work, self.responses)

    def _measure(self, name: str) -> None:
        with self._timed("measure"):
            held_out = self.responses[: self.split.held_out]
            kl = self.report[f"kl_{name}"] = mean_kl(
                self.models.teacher(self._taught()), self.student, held_out, self.config.micro_batch_tokens
            )
        self.notify(f"KL from BF16 on held-out prompts, {name}: {kl:.4g}")

    def _improve_rounding(self) -> Iterator[Tick]:
        """The stages that need no training."""
        yield from self._calibrate()
        if self.config.compensates and self.student.has_nvfp4_weights:
            yield from self._compensate()

    def _calibrate(self) -> Iterator[Tick]:
        student = self._load_student()
        split = self.split
        yield Tick("Calibrating", 0, 3)
        if student.input_moments():
            self.models.quantize_by({})
        student.set_key_means(None)
        self._measure("rounded")
        yield Tick("Calibrating", 1, 3)
        with self._timed("calibrate"):
            moments = measure_moments(self.models.bf16, split.firsts(self.responses, CALIBRATION_PROBLEMS))
            self.models.quantize_by(moments.by_projection)
            student.set_key_means(moments.key_means)
        self._measure("calibrated")
        yield Tick("Calibrating", 2, 3)
        self.report["projections"] = []
        if self._stands_alone:
            with self._timed("measure"):
                self.report |= self.models.costs(self.responses[: split.held_out])
        self.report |= {
            "calibration_tokens": moments.tokens,
            "pooled_experts": moments.pooled_experts,
        }

    def _compensate(self) -> Iterator[Tick]:
        if obstacle := self.models.obstacle_to_compensation():
            self.notify(f"The model is calibrated but not compensated: {obstacle}.")
            return
        calibrated = self.student.input_moments()
        with self._timed("compensate"):
            for done in self.models.compensate(self.split.firsts(self.responses, COMPENSATION_PROBLEMS)):
                yield Tick("Compensating", done, len(self.student.layers))
        self._measure("compensated")
        self.report["is_compensated"] = self.report["kl_compensated"] < self.report["kl_calibrated"]
        if not self.report["is_compensated"]:
            self.notify("Compensation did not lower the KL, so it is undone. It needs hundreds of responses.")
            with self._clocked("compensate"):
                self.models.undo_compensation(calibrated)
        with self._clocked("save"):
            self.models.end_compensation(self.inputs.tokenizer)
        self._load_student()

    def _student_policy(self) -> Policy:
        teacher = self.models.teacher(self._taught())
        models = Models(MasterWeights(self.student), self.inputs.tokenizer, teacher=teacher)
        policy = Policy(models, self.config.distillation(), resume=self.checkpoint)
        if self.checkpoint:
            resync(policy, self.config.seed, self.progress.step)
        return policy

    def _distillation_step(self, policy: Policy, step: int, responses: list[Response]) -> dict[str, Any]:
        clock = Clock(policy.model.device)
        with seeded(self.config.seed, step, "update"):
            # Without advantages, the teacher's KL is the whole loss.
            kl = policy.forward_backward(responses, torch.zeros(len(responses)))["kl_to_teacher"]
        with seeded(self.config.seed, step, "sync"):
            try:
                grad_norm = policy.optim_step(self.config.schedule().rate(step))["grad_norm"]
            except NotFiniteError:
                raise Fp4rlError(
                    f"the loss is not finite at step {step}. Start again with a lower --lr."
                ) from None
        tokens = sum(map(len, responses))
        return {
            "step": step,
            "kl_to_teacher": kl,
            "grad_norm": grad_norm,
            "tokens": tokens,
            "time_step": clock.elapsed(),
        }

    def _distil(self) -> Iterator[Tick]:
        config = self.config
        split = self.split
        policy = self._student_policy()
        order = DataOrder(split.groups, config.seed, self.progress.data_position)
        with deferred_stop() as received:
            for step in range(self.progress.step + 1, config.distill_steps + 1):
                groups = order.take(min(groups_per_step(config), split.groups))
                responses = [response for group in groups for response in split.group(self.responses, group)]
                row = self._distillation_step(policy, step, responses)
                self.work.append(METRICS, [row])
                self.progress = Progress(step, order.position)
                is_due = received or (config.save_every and step % config.save_every == 0)
                if is_due and step < config.distill_steps:
                    if not self._saves:
                        raise KeyboardInterrupt
                    add_checkpoint(self.work, self.progress, policy, keep=1)
                    self.stop_signal = max(received, default=None)
                yield Tick("Distilling", step, config.distill_steps, row)
                if self.stop_signal is not None:
                    self.notify(f"Stopped and saved after step {step}. Add --resume to continue.")
                    return

    def _keep_or_undo_distillation(self) -> Iterator[Tick]:
        self._measure("distilled")
        before = self.report["kl_compensated" if self.report["is_compensated"] else "kl_calibrated"]
        self.report["is_distilled"] = self.report["kl_distilled"] <= before
        if self.report["is_distilled"]:
            return
        self.notify(
            "Distillation raised the held-out KL, so it is undone. "
            "`fp4rl prepare` may gain from it with a lower --lr or more --problems."
        )
        if isinstance(self.models, StreamedTeacher):
            self.models.clear_adapters()
            return
        # Making the earlier masters again takes seconds, where a copy would take as much room as the model.
        with self._clocked("load"):
            self.models.reload_student()
        yield from self._improve_rounding()
        self._start_static_scales()

    def _save(self, folder: Path) -> None:
        rows = list(self.work.rows(METRICS))
        self.report["seconds"]["distil"] = sum(row["time_step"] for row in rows)
        self.report = {
            "format_version": _REPORT_VERSION,
            **self.report,
            "held_out_tokens": sum(map(len, self.responses[: self.split.held_out])),
            "distilled_tokens": sum(row["tokens"] for row in rows),
            "kl_by_step": [row["kl_to_teacher"] for row in rows],
            "settings": dataclasses.asdict(self.config) | dict.fromkeys(_PLACES),
            "data_fingerprint": self.inputs.data_fingerprint,
            "hardware": hardware_name(self.student.device),
            "versions": versions(),
        }
        with self._clocked("save"):
            self.models.save(folder, self.inputs.out, self.inputs.tokenizer)
        with self._clocked("checksum"):
            if self.student.lora is None:
                write_lineage(folder, self.inputs.start.base)
            assert self.inputs.model_fingerprint is not None
            self.report["model_fingerprint"] = self.inputs.model_fingerprint.result()
            self.report["fingerprint"] = _fingerprint(folder)
        write_json(folder / REPORT_FILE, self.report)
        write_card(folder, preparation_stage(self.config, self.inputs.start, self.report))
