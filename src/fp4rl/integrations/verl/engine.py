"""A Policy as a verl engine."""

import contextlib
import dataclasses
import gc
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
from fp4rl.errors import UsageError
from fp4rl.integrations.verl.job import ACTOR, MODEL, NAME, Job
from fp4rl.integrations.verl.scoring import Scoring
from fp4rl.integrations.verl.state import rate_schedule, source_of_checkpoint
from fp4rl.integrations.verl.updates import WholeUpdates
from fp4rl.learner import Learner
from fp4rl.models import Decoder
from fp4rl.models.adapters.frozen import bare_base
from fp4rl.models.adapters.tokenizer import with_template
from fp4rl.models.files.source import Source, locate
from fp4rl.models.files.static_scales import SCALES_FILE, read_static_scales, static_amax
from fp4rl.policy import NotFiniteError, Policy, banner
from fp4rl.policy.checkpoints import write_checkpoint
from fp4rl.policy.loading import load_models, load_reference
from fp4rl.policy.ranks.world import RANK_TIMEOUT, World
from fp4rl.publishing import discard
from fp4rl.runs.progress import Progress, read_progress
from fp4rl.runs.reproducibility import seeded


class _Engine(BaseEngine):
    is_param_offload_enabled = is_optimizer_offload_enabled = False

    def __init__(self, engine_config: Any, optimizer_config: Any, **_: Any) -> None:
        self.engine_config = engine_config
        self.optimizer_config = optimizer_config
        self.job: Job = engine_config.job
        device = f"cuda:{torch.cuda.current_device()}" if get_device_name() == "cuda" else "cpu"
        self.settings = dataclasses.replace(self.job.policy_settings(), device=device).chosen()
        # One rank needs no shards.
        self.world = World(torch.device(device), RANK_TIMEOUT if dist.get_world_size() > 1 else None)
        self._saved: list[Path] = []

    def initialize(self) -> None:
        source = self.settings.origin()
        if self.engine_config.forward_only:
            reference = load_reference(self.settings)
            if self.settings.static_scales:
                read_static_scales(source.files, reference)
            self.scorer = self._frozen_scorer(reference)
            return
        self._schedule = rate_schedule(self.optimizer_config)
        self._steps = 0
        self._tokenizer = self._tokenizer_in_use(source)
        self._load(source)
        if (source.files / SCALES_FILE).exists() and self.policy.scales is None:
            warnings.warn(
                f"this run drops the model's static scales, which do not suit {NAME}.recipe and {NAME}.kv_cache. "
                "To keep them, set those as the model was trained",
                stacklevel=2,
            )
        if self.world.is_writer:
            model = self.policy.model
            lines = [*banner.describe_model(model), banner.describe_backend(model)]
            print(*lines, banner.describe_exactness(model, model), sep="\n")
            if model.device.type == "cuda":
                warnings.warn(
                    "fp4rl's verl engine has run on one GPU, but never there under Ray", stacklevel=2
                )

    def _tokenizer_in_use(self, source: Source) -> Tokenizer:
        """The one that verl writes the prompts with, which is the one that checkpoints must hold."""
        tokenizer = locate(self.settings.model, weights=False).load_tokenizer()
        if template := self.job[f"{MODEL}.custom_chat_template"]:
            return with_template(tokenizer, template)
        if source.adapter and source.load_tokenizer().inner.chat_template != tokenizer.inner.chat_template:
            raise UsageError(
                f"the adapter in {source.adapter} has a chat template of its own, but verl reads the model's. "
                f"Give the one to use as {MODEL}.custom_chat_template."
            )
        return tokenizer

    def _load(self, source: Source, checkpoint: Path | None = None) -> None:
        models = load_models(self.settings, source, self._tokenizer, self.world)
        # Scales are kept and moved, but never made: no rank has the same prompts as the others to take them from.
        has_scales = bool(static_amax(models.masters.model))
        settings = dataclasses.replace(self.settings, static_scales=has_scales)
        self.policy = Policy(models, settings, resume=checkpoint)
        if self.policy.scales is not None:
            self.policy.scales.start(())
        self.scorer = self.policy.learner
        self.scorer.temperature = self.job.temperature

    def _frozen_scorer(self, model: Decoder) -> Learner:
        return Learner(model, self.job.temperature, self.settings.micro_batch_tokens)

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
        self.scorer = self._frozen_scorer(bare_base(self.policy.model))
        try:
            yield
        finally:
            self.scorer = self.policy.learner

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        scoring = Scoring(data)
        if forward_only:
            return {"model_output": scoring.score(self.scorer), "loss": [0.0], "metrics": {}}
        rows = list(range(len(data)))
        if self.job.loss and not self.job[f"{ACTOR}.use_kl_loss"]:
            # Without an advantage there is no gradient, and verl has the log-probs already.
            rows = [row for row, advantages in enumerate(data["advantages"].unbind()) if advantages.any()]
        with seeded(self.settings.seed, self.policy.optimizer.updates, "update"):
            loss, metrics = scoring.learn(self.policy, loss_function, rows, self.job.temperature)
        return {"model_output": {}, "loss": [loss], "metrics": metrics}

    def optimizer_zero_grad(self) -> None:
        self.policy.discard_gradients()

    def optimizer_step(self) -> float:
        """Weights move only if the gradient is finite, and are then quantized for sampler and learner alike."""
        optimizer = self.policy.optimizer
        updates_before = optimizer.updates
        try:
            grad_norm: float = self.policy.optim_step(self._rate(), sync=False)["grad_norm"]
        except NotFiniteError as error:
            warnings.warn("the gradient is not finite, so this update is skipped", stacklevel=2)
            return error.grad_norm
        if optimizer.updates > updates_before:
            with seeded(self.settings.seed, optimizer.updates, "sync"):
                self.policy.sync()
        return grad_norm

    def _rate(self) -> float:
        return float(self.job[f"{ACTOR}.optim.lr"]) * self._schedule(self._steps)

    def lr_scheduler_step(self) -> float:
        self._steps += 1
        return self._rate()

    def get_per_tensor_param(self, **_: Any) -> tuple[Any, None]:
        """Our rollout lives in this process, and takes the sampler that reads the learner's own buffers."""
        return self.policy, None

    def save_checkpoint(
        self,
        local_path: str,
        hdfs_path: None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        write_checkpoint(Path(local_path), Progress(self._steps), self.policy, replace=True)
        self._saved.append(Path(local_path))
        while max_ckpt_to_keep and len(self._saved) > max_ckpt_to_keep:
            oldest = self._saved.pop(0)
            if self.world.is_writer:
                discard(oldest)
        self.world.wait()

    def load_checkpoint(
        self, local_path: str, hdfs_path: None = None, del_local_after_load: bool = False
    ) -> None:
        """As in verl's own engines, a local folder is never deleted."""
        folder = Path(local_path)
        source = source_of_checkpoint(folder, self.settings)
        self._steps = read_progress(folder).step
        # Two sets of weights would not fit.
        del self.policy, self.scorer
        gc.collect()
        self._load(source, folder)


@EngineRegistry.register("language_model", NAME, ["cuda", "cpu"])
class Engine(WholeUpdates, _Engine):
    pass
