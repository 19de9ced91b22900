"""A preparation's student with its BF16 teacher, which is resident, or streamed if the student trains adapters."""

import functools
import gc
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import get_backend
from fp4rl.backends.memory import free_bytes
from fp4rl.errors import UsageError
from fp4rl.learner import Recording
from fp4rl.learner.memory import FIXED_BYTES
from fp4rl.models import Decoder, Source, load_model, locate
from fp4rl.models.adapters.frozen import streamed_bf16
from fp4rl.models.adapters.lora import empty_adapters
from fp4rl.models.files.nvfp4 import NVFP4Reader, open_weights
from fp4rl.models.files.parameters import config_of_weights, read_parameter
from fp4rl.policy import banner
from fp4rl.policy.loading import load_teacher
from fp4rl.preparation.config import PrepareConfig
from fp4rl.preparation.costs import costliest_projections
from fp4rl.preparation.recording import open_recording, record
from fp4rl.response import Response

# The recipes that the teacher may sample in, best first, with their bytes for each weight.
_SAMPLING_RECIPES = {"bf16": 2, "fp8": 1, "nvfp4-w4a16": 0}


class ResidentTeacher:
    """The BF16 model stays in memory beside a student that trains all of its weights."""

    def __init__(self, config: PrepareConfig, start: Source, checkpoint: Path | None) -> None:
        self.student = load_model(
            checkpoint or start, config.with_cache(), *config.hardware(), storage=config.weights
        )
        self.bf16 = load_teacher(start, config)

    def describe(self) -> list[str]:
        return [banner.describe_backend(self.student), *banner.describe_model(self.student)]

    def sampling_model(self) -> Decoder:
        return self.bf16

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
            return {"projections": []}
        return costliest_projections(self.bf16, self.student, held_out)


class StreamedTeacher:
    """The BF16 model is whole only while it samples, before the student is loaded. Later it is read by layer."""

    def __init__(
        self, config: PrepareConfig, start: Source, checkpoint: Path | None, recording: Path
    ) -> None:
        if isinstance(open_weights(start.base), NVFP4Reader):
            raise UsageError(
                f"model is {config.model!r}, but that is stored in NVFP4 already, so no BF16 model is left to "
                "learn from. Train adapters on it as it is, or prepare its BF16 original."
            )
        self.config = config
        self.start = start
        self._recording = recording
        self._source = locate(None, checkpoint) if checkpoint else start
        self._teacher: Recording | None = None
        self._empty = Decoder(config_of_weights(start.base), config.with_cache(), *config.hardware())
        device = self._empty.device
        lora = config.lora()
        assert lora is not None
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
            True,
            config.weights,
            lora=config.lora(),
            seed=config.seed,
        )

    def describe(self) -> list[str]:
        plan = f"Adapters: rank {self.config.lora_rank}. The BF16 model is read a layer at a time"
        models = [banner.describe_backend(self._empty), *banner.describe_model(self._empty)]
        return [*models, plan]

    def sampling_model(self) -> Decoder:
        device = self.bf16.device
        weights = sum(parameter.numel() for parameter in self.bf16.parameters())
        room = free_bytes(device)
        if device.type == "cuda":
            room -= 2 * FIXED_BYTES
        recipe = next(name for name, size in _SAMPLING_RECIPES.items() if size * weights <= max(room, 0))
        return load_model(self.start, recipe, device, self.bf16.backend, False, trained_scales=False)

    def record(self, responses: Sequence[Response]) -> Iterator[int]:
        gc.collect()
        return record(self._recording, self.bf16, responses)

    def teacher(self, responses: Sequence[Response]) -> Decoder | Recording:
        self._teacher = self._teacher or open_recording(self._recording, self.bf16, responses)
        return self._teacher

    @torch.no_grad()
    def quantize_by(self, moments: Mapping[str, Tensor]) -> None:
        reader = open_weights(self.start.base)
        self.student.set_input_moments(moments)
        for name, layer in self.student.projections().items():
            layer.sync(master=read_parameter(reader, self.student, f"{name}.weight"))

    def costs(self, held_out: Sequence[Response]) -> dict[str, Any]:
        """None are listed: that takes a backward pass through the whole BF16 model."""
        return {"projections": []}
