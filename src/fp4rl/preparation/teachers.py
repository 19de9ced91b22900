"""A preparation's student with its BF16 teacher, which is resident, or streamed if the student has no masters."""

import functools
import gc
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from fp4rl.backends import Backend, get_backend
from fp4rl.backends.memory import free_bytes
from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.learner import Recording
from fp4rl.learner.memory import FIXED_BYTES
from fp4rl.models import Decoder, Source, load_model, locate, save_model
from fp4rl.models.adapters.frozen import bare_base, streamed_bf16
from fp4rl.models.adapters.lora import empty_adapters
from fp4rl.models.files.identity import identify
from fp4rl.models.files.nvfp4 import NVFP4Reader, open_weights
from fp4rl.models.files.parameters import config_of_weights, read_parameters
from fp4rl.policy import banner
from fp4rl.policy.loading import load_teacher
from fp4rl.preparation.compensation import compensate, compensate_frozen, layer_bytes
from fp4rl.preparation.config import PrepareConfig
from fp4rl.preparation.costs import costliest_projections
from fp4rl.preparation.moved_weights import BASE, MasterFiles, fits_a_base, write_base
from fp4rl.preparation.recording import open_recording, record
from fp4rl.preparation.work import MASTERS, RECORDING
from fp4rl.response import Response

# The recipes that the teacher may sample in, best first, with their bytes for each weight.
_SAMPLING_RECIPES = {"bf16": 2, "fp8": 1, "nvfp4-w4a16": 0}


def _sampling_backend(config: PrepareConfig, teacher: Decoder) -> Backend:
    """Outside exact mode, drafts would make the responses depend on timings. The reference then takes no drafts."""
    return teacher.backend if teacher.backend.name == "reference" else config.hardware()[1]


class ResidentTeacher:
    """The BF16 model stays in memory beside a student that holds its master weights."""

    def __init__(self, config: PrepareConfig, start: Source, checkpoint: Path | None) -> None:
        self.config = config
        self.start = start
        self.student = self._load_student(checkpoint or start)
        self.bf16 = load_teacher(start, config)

    def _load_student(self, source: Source | Path) -> Decoder:
        config = self.config
        return load_model(source, config.with_cache(), *config.hardware(), storage=config.weights)

    def reload_student(self) -> None:
        """As it was given."""
        del self.student
        gc.collect()
        self.student = self._load_student(self.start)

    def describe(self) -> list[str]:
        return [banner.describe_backend(self.student), *banner.describe_model(self.student)]

    def sampling_model(self) -> Decoder:
        return bare_base(self.bf16, _sampling_backend(self.config, self.bf16))

    def record(self, responses: Sequence[Response]) -> Iterator[int]:
        return iter(())

    def teacher(self, responses: Sequence[Response]) -> Decoder | Recording:
        return self.bf16

    def quantize_by(self, moments: Mapping[str, Tensor]) -> None:
        self.student.set_input_moments(moments)
        self.student.sync()

    def costs(self, held_out: Sequence[Response]) -> dict[str, Any]:
        recipes = [layer.recipe for layer in self.student.projections().values()]
        if all(recipe.weight.format == recipe.activation.format == "bf16" for recipe in recipes):
            return {}
        return costliest_projections(self.bf16, self.student, held_out)

    def obstacle_to_compensation(self) -> str | None:
        return None

    def compensate(self, responses: Sequence[Response]) -> Iterator[int]:
        return compensate(self.student, responses, self.bf16.backend)

    def undo_compensation(self, moments: Mapping[str, Tensor]) -> None:
        for name, master in read_parameters(open_weights(self.start.base), self.student):
            self.student.get_parameter(name).detach().copy_(master)
        self.quantize_by(moments)

    def end_compensation(self, tokenizer: Tokenizer) -> None:
        """The masters hold all of it."""

    def save(self, folder: Path, out: Path, tokenizer: Tokenizer) -> None:
        save_model(self.student, tokenizer, folder)


class StreamedTeacher:
    """The BF16 model is whole only while it samples, before the student is loaded. Later it is read by layer.

    The student is frozen. With adapters, its compensated weights become a new base in NVFP4. Without, it cannot
    be distilled, and its masters wait on disk if it `will_be_saved`.
    """

    def __init__(
        self, config: PrepareConfig, start: Source, checkpoint: Path | None, work: Path, will_be_saved: bool
    ) -> None:
        if isinstance(open_weights(start.base), NVFP4Reader):
            raise UsageError(
                f"model is {config.model!r}, but that is stored in NVFP4 already, so no BF16 model is left to "
                "learn from. Train adapters on it as it is, or prepare its BF16 original."
            )
        self.config = config
        self.start = start
        self._recording = work / RECORDING
        self._base = work / BASE
        self._masters = MasterFiles(work / MASTERS)
        self._keeps_masters = will_be_saved and not config.lora_rank
        self._source = start
        if checkpoint:
            base = locate(self._base) if self._base.exists() else start
            self._source = base._replace(adapter=checkpoint, needs_own_base=True)
        self._teacher: Recording | None = None
        self._empty = Decoder(config_of_weights(start.base), config.with_cache(), *config.hardware())
        device = self._empty.device
        if lora := config.lora():
            # Refuses unknown targets before any work.
            empty_adapters(self._empty.config, self._empty.projections(), lora, "meta")
        backend = get_backend(config.backend, device, exact=False)
        self.bf16 = streamed_bf16(start.base, Decoder(self._empty.config, "bf16", device, backend))

    @functools.cached_property
    def student(self) -> Decoder:
        config = self.config
        gc.collect()
        return load_model(
            self._source,
            config.with_cache(),
            *config.hardware(),
            trainable=bool(config.lora_rank),
            storage="packed",
            lora=config.lora(),
            seed=config.seed,
            trained_scales=False,
        )

    def describe(self) -> list[str]:
        lines = [banner.describe_backend(self._empty), *banner.describe_model(self._empty)]
        if self.config.lora_rank:
            lines.append(f"Adapters: rank {self.config.lora_rank}")
        return [*lines, "The BF16 model is read a layer at a time"]

    def sampling_model(self) -> Decoder:
        device = self.bf16.device
        weights = sum(parameter.numel() for parameter in self.bf16.parameters())
        room = free_bytes(device)
        if device.type == "cuda":
            room -= 2 * FIXED_BYTES
        recipe = next(name for name, size in _SAMPLING_RECIPES.items() if size * weights <= max(room, 0))
        backend = _sampling_backend(self.config, self.bf16)
        return load_model(self.start, recipe, device, backend, False, trained_scales=False)

    def record(self, responses: Sequence[Response]) -> Iterator[int]:
        gc.collect()
        return record(self._recording, self.bf16, responses)

    def teacher(self, responses: Sequence[Response]) -> Decoder | Recording:
        self._teacher = self._teacher or open_recording(self._recording, self.bf16, responses)
        return self._teacher

    def quantize_by(self, moments: Mapping[str, Tensor]) -> None:
        """From the weights as they are in the model's files."""
        self.student.set_input_moments(moments)
        for name, master in read_parameters(open_weights(self.start.base), self.student):
            self.student.overwrite_frozen(name, master)

    def costs(self, held_out: Sequence[Response]) -> dict[str, Any]:
        """None are listed: that takes a backward pass through the whole BF16 model."""
        return {}

    def obstacle_to_compensation(self) -> str | None:
        if self.config.lora_rank and not fits_a_base(self.student):
            return "an NVFP4 checkpoint cannot hold this recipe's weights"
        # The rest is for the responses' states and for rounding.
        needed = 2 * layer_bytes(self.student, holds_masters=False)
        if self.bf16.device.type == "cuda" and needed > free_bytes(self.bf16.device):
            return f"one layer needs {needed / 2**30:.1f} GiB beside the model, which this card lacks"
        return None

    def compensate(self, responses: Sequence[Response]) -> Iterator[int]:
        self._masters.clear()
        keep = self._masters.write if self._keeps_masters else lambda *_: None
        return compensate_frozen(self.student, self.start.base, responses, self.bf16.backend, keep)

    def undo_compensation(self, moments: Mapping[str, Tensor]) -> None:
        self._masters.clear()
        self.quantize_by(moments)

    def end_compensation(self, tokenizer: Tokenizer) -> None:
        """Adapters go on over the base as it is read back, since that is what their checkpoints name."""
        if self.config.lora_rank:
            write_base(self._base, self.student, tokenizer, self.start)
            self._source = locate(self._base)
            del self.student

    def clear_adapters(self) -> None:
        """They then change nothing, like new ones."""
        for layer in self.student.projections().values():
            if adapter := layer.low_rank:
                adapter.b.detach().zero_()
                adapter.sync()

    def save(self, folder: Path, out: Path, tokenizer: Tokenizer) -> None:
        """Into `folder`, which will become `out`."""
        student = self.student
        if student.base is None:
            save_model(student, tokenizer, folder, self._masters.over(self.start.base, student))
            return
        if student.base.folder.resolve() == self._base:
            # A distillation's checkpoints still need it there, should this process die.
            transfer = shutil.copytree if self.config.distill_steps else shutil.move
            transfer(self._base, folder / BASE)
            student.base = identify(f"./{BASE}", folder / BASE)._replace(folder=out / BASE)
        save_model(student, tokenizer, folder)
