"""Everything that a run reads before its weights, checked."""

from collections.abc import Callable
from pathlib import Path

from fp4rl.errors import UsageError, require_setting, required
from fp4rl.models import Source, Tokenizer, locate, prompt_room
from fp4rl.models.calibration_file import CALIBRATION_FILE
from fp4rl.models.checkpoint import stored_recipe
from fp4rl.models.finding import holds_adapter
from fp4rl.models.source import names_adapter
from fp4rl.runs import RunFolder
from fp4rl.runs.sinks import require_installed
from fp4rl.tasks import load_prompts, load_reward
from fp4rl.tasks.rewards import GRADERS
from fp4rl.train.config import OWN_MASTERS, TrainConfig
from fp4rl.train.loop.teacher import find_teacher
from fp4rl.train.record import require_same_run, run_record
from fp4rl.train.state.checkpoints import Progress, read_progress


class Inputs:
    def __init__(self, config: TrainConfig, notify: Callable[[str], None], weights: bool = True) -> None:
        """Without `weights`, a hub model's are not downloaded."""
        require_installed(config.sinks)
        self.reward, is_math = load_reward(config.reward), config.reward in GRADERS
        data = config.load(required("data", config.data), is_math, notify)
        eval_data = {name: config.load(name, notify=notify) for name in config.eval_data}
        self.record, self.duplicates = run_record(config, data.problems), data.rows - len(data.problems)
        self.checkpoint = self._checkpoint_to_resume(config, notify) if config.resume else None
        self.progress = read_progress(self.checkpoint) if self.checkpoint else Progress()
        rule = f"be at least {self.progress.step}, the step of the run's last checkpoint"
        require_setting(config, "steps", config.steps >= self.progress.step, rule)

        self.origin = self._origin(config, weights)
        self.source, self.tokenizer = self.origin.files, Tokenizer.load(self.origin.files)
        self.has_adapters = bool(config.lora_rank or self.origin.adapter)
        if self.has_adapters:
            require_setting(config, "sampler_noise", not config.sampler_noise, "be 0 with adapters")
            require_setting(
                config, "teacher", config.teacher != OWN_MASTERS, "be another model with adapters"
            )
        room = prompt_room(self.origin.base, config.max_new_tokens)
        self._compare_recipes(config, notify)
        self.teacher = None
        if config.teacher and config.teacher != OWN_MASTERS:
            self.teacher = find_teacher(config.teacher, self.tokenizer, weights)
            room = min(room, prompt_room(self.teacher.base, config.max_new_tokens))
        self.prompts = load_prompts(data, self.tokenizer, config, room, notify, for_math=is_math)
        self.eval_prompts = {
            name: load_prompts(sets, self.tokenizer, config, room, notify) for name, sets in eval_data.items()
        }

    def _origin(self, config: TrainConfig, weights: bool) -> Source:
        if self.checkpoint is None:
            return config.origin(weights)
        if not holds_adapter(self.checkpoint):
            return locate(self.checkpoint)
        # A base that has moved is given as the model.
        is_here = (
            config.model and Path(config.model).expanduser().is_dir() and not names_adapter(config.model)
        )
        return locate(config.model if is_here else None, self.checkpoint, weights)._replace(
            needs_own_base=True
        )

    def _compare_recipes(self, config: TrainConfig, notify: Callable[[str], None]) -> None:
        if self.checkpoint or not (self.source / CALIBRATION_FILE).exists():
            return
        theirs, ours = stored_recipe(self.source), config.recipes()[1]
        if theirs and (theirs.weight, theirs.activation) != (ours.weight, ours.activation):
            notify(
                f"The model was prepared for {theirs.name}, but samples in {ours.name} here. What a preparation "
                "gains may not carry over to another recipe."
            )

    def _checkpoint_to_resume(self, config: TrainConfig, notify: Callable[[str], None]) -> Path | None:
        folder = RunFolder(required("out", config.out))
        if not folder.exists():
            raise UsageError(f"resume is true, but {folder.path} holds no run. Remove --resume to start one.")
        require_same_run(folder, config, self.record)
        checkpoints = folder.checkpoints()
        if not checkpoints:
            notify("The run has no checkpoint yet, so it starts again from step 1.")
        return checkpoints[-1] if checkpoints else None

    def describe(self) -> list[str]:
        dropped = f" ({self.duplicates:,} duplicates dropped)" if self.duplicates else ""
        return [
            f"Data: {len(self.prompts):,} prompts{dropped}",
            f"First prompt: {self.tokenizer.decode([self.prompts[0].ids], special_tokens=True)[0]!r}",
            *([f"Resuming after step {self.progress.step}"] if self.progress.step else []),
        ]
