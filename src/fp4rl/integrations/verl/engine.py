"""Our decoder, learner and sharded state as a verl engine."""

import contextlib
import dataclasses
import gc
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from verl.utils.device import get_device_name
from verl.workers.engine import BaseEngine, EngineRegistry
from verl.workers.engine.base import BaseEngineCtx

from fp4rl.chat import Tokenizer
from fp4rl.integrations.verl.job import ACTOR, NAME, Job
from fp4rl.integrations.verl.scoring import Scoring
from fp4rl.integrations.verl.state import rate_schedule, source_of_checkpoint
from fp4rl.integrations.verl.updates import WholeUpdates
from fp4rl.learner import Learner
from fp4rl.models import load_model
from fp4rl.models.adapters.frozen import bare_base
from fp4rl.models.files.source import Source
from fp4rl.models.files.static_scales import SCALES_FILE
from fp4rl.policy import banner
from fp4rl.policy.checkpoints import Progress, read_progress, restore_engine, write_checkpoint
from fp4rl.policy.ranks.world import World
from fp4rl.runs.atomic import remove_folder
from fp4rl.train.loop.engine import Engine as StepEngine
from fp4rl.train.loop.engine import seeded
from fp4rl.train.loop.loading import masters_from


class _Engine(BaseEngine):
    is_param_offload_enabled = is_optimizer_offload_enabled = False

    def __init__(self, engine_config: Any, optimizer_config: Any, **_: Any) -> None:
        self.engine_config, self.optimizer_config = engine_config, optimizer_config
        self.job: Job = engine_config.job
        device = f"cuda:{torch.cuda.current_device()}" if get_device_name() == "cuda" else "cpu"
        self.config = dataclasses.replace(self.job.training(), device=device)
        # One rank needs no shards.
        self.world = World(
            torch.device(device), self.config.rank_timeout if dist.get_world_size() > 1 else None
        )
        self._saved: list[Path] = []

    def initialize(self) -> None:
        config, source = self.config, self.config.origin()
        if self.engine_config.forward_only:
            device, backend = config.hardware()
            frozen = load_model(
                source, config.recipes()[0], device, backend, False, config.weights, trained_scales=False
            )
            self.learner = Learner(frozen, config.temperature, config.micro_batch_tokens)
            return
        self._schedule = rate_schedule(self.optimizer_config)
        self._load(source, 0)
        if (source.files / SCALES_FILE).exists():
            warnings.warn("the model was trained with static scales, which this run drops", stacklevel=2)
        if self.world.is_writer:
            model = self.inner.model
            lines = [*banner.describe_model(model), banner.describe_backend(model)]
            print(*lines, banner.describe_exactness(model, model), sep="\n")
            if model.device.type == "cuda":
                warnings.warn(
                    "fp4rl's verl engine has run on one GPU, but never there under Ray", stacklevel=2
                )

    def _load(self, source: Source, steps: int) -> None:
        self.tokenizer = Tokenizer.load(source.files)
        masters = masters_from(source, self.config, self.world)
        self.inner = StepEngine(masters, self.config, self.tokenizer.stop_ids, self.world)
        self.learner, self._steps = self.inner.learner, steps

    def train_mode(self, **options: Any) -> Any:
        return BaseEngineCtx(self, "train", **options)

    def eval_mode(self, **options: Any) -> Any:
        return BaseEngineCtx(self, "eval", **options)

    def get_data_parallel_size(self) -> int:
        return self.world.size

    def get_data_parallel_rank(self) -> int:
        return self.world.rank

    def get_data_parallel_group(self) -> Any:
        return dist.group.WORLD

    def is_mp_src_rank_with_outputs(self) -> bool:
        return True

    @contextlib.contextmanager
    def disable_adapter(self) -> Iterator[None]:
        self.learner = Learner(
            bare_base(self.inner.model), self.config.temperature, self.config.micro_batch_tokens
        )
        try:
            yield
        finally:
            self.learner = self.inner.learner

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        scoring = Scoring(data)
        if forward_only:
            return {"model_output": scoring.score(self.learner), "loss": [0.0], "metrics": {}}
        rows = list(range(len(data)))
        if self.job.loss and not self.job[f"{ACTOR}.use_kl_loss"]:
            # Without an advantage there is no gradient, and verl has the log-probs already.
            rows = [row for row, advantages in enumerate(data["advantages"].unbind()) if advantages.any()]
        with (
            seeded(self.config.seed, self.inner.optimizer.updates, "update"),
            self.inner.masters.accumulating(),
        ):
            loss, metrics = scoring.learn(self.learner, loss_function, rows, self.world)
        return {"model_output": {}, "loss": [loss], "metrics": metrics}

    def optimizer_zero_grad(self) -> None:
        self.inner.optimizer.discard_gradients()

    def optimizer_step(self) -> float:
        """Weights move only if the gradient is finite, and are then quantized for sampler and learner alike."""
        optimizer, norm = self.inner.optimizer, self.inner.masters.gradient_norm()
        if norm is None:
            return 0.0
        if math.isfinite(norm):
            optimizer.lr = self._rate()
            optimizer.step(norm, 1)
            self.inner.sync(optimizer.updates)
        else:
            warnings.warn("the gradient is not finite, so this update is skipped", stacklevel=2)
        optimizer.discard_gradients()
        return float(norm)

    def _rate(self) -> float:
        return self.config.lr * self._schedule(self._steps)

    def lr_scheduler_step(self) -> float:
        self._steps += 1
        return self._rate()

    def get_per_tensor_param(self, **_: Any) -> tuple[Any, None]:
        """Our rollout lives in this process, and takes the sampler that reads the learner's own buffers."""
        return self.inner, None

    def save_checkpoint(
        self,
        local_path: str,
        hdfs_path: None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        write_checkpoint(Path(local_path), Progress(self._steps), self.inner, self.tokenizer)
        self._saved.append(Path(local_path))
        while max_ckpt_to_keep and len(self._saved) > max_ckpt_to_keep:
            oldest = self._saved.pop(0)
            if self.world.is_writer:
                remove_folder(oldest)
        self.world.wait()

    def load_checkpoint(
        self, local_path: str, hdfs_path: None = None, del_local_after_load: bool = False
    ) -> None:
        """As in verl's own engines, a local folder is never deleted."""
        folder = Path(local_path)
        source, progress = source_of_checkpoint(folder, self.config), read_progress(folder)
        # Two sets of weights would not fit.
        del self.inner, self.learner
        gc.collect()
        self._load(source, progress.step)
        restore_engine(folder, progress, self.inner)


@EngineRegistry.register("language_model", NAME, ["cuda", "cpu"])
class Engine(WholeUpdates, _Engine):
    pass
