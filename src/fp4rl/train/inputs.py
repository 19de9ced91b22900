"""Everything that a run reads before its weights, checked."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from datetime import datetime

from fp4rl.diagnostics.cards import Origin
from fp4rl.dialogues.runner import Dialogues
from fp4rl.errors import UsageError, require_setting, required
from fp4rl.models import prompt_room, read_config
from fp4rl.models.files.calibration import CALIBRATION_FILE
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.hub import holds_adapter
from fp4rl.models.files.identity import digest_of
from fp4rl.models.files.source import names_adapter
from fp4rl.models.files.static_scales import SCALES_FILE
from fp4rl.policy import Policy
from fp4rl.policy.checkpoints import model_as_it_began
from fp4rl.policy.loading import checkpoint_source, find_teacher, load_models
from fp4rl.policy.ranks.world import World
from fp4rl.policy.static_scales import SCALING_PROMPTS
from fp4rl.preparation import PrepareConfig
from fp4rl.runs import RunFolder
from fp4rl.runs.progress import last_checkpoint, progress_towards
from fp4rl.runs.sinks import require_installed
from fp4rl.tasks import DataSet, Prompt, RewardSum, load_prompts
from fp4rl.tasks.data.fingerprints import set_names
from fp4rl.tasks.data.order import DataOrder
from fp4rl.tasks.data.sources import source_list
from fp4rl.tasks.prompts import describe_prompts
from fp4rl.tasks.rewards.built_in import NO_REWARD
from fp4rl.tasks.task import Task
from fp4rl.train.cards import stored_origin
from fp4rl.train.config import TrainConfig
from fp4rl.train.epochs import steps_of_epochs
from fp4rl.train.preparing import planned
from fp4rl.train.record import require_same_run, run_record, start_time, stored_fingerprints, stored_settings
from fp4rl.train.resolving import resolved


def _source_sizes(config: TrainConfig, data: DataSet, prompts: Sequence[Prompt]) -> dict[str, int]:
    """Without the problems that were too long."""
    if not data.source_sizes:
        return {"": len(prompts)}
    kept = {id(prompt.problem) for prompt in prompts}
    problems = iter(data.problems)
    sizes = {}
    for name, size in zip(set_names(source_list(config.data)).values(), data.source_sizes, strict=True):
        sizes[name] = sum(id(problem) in kept for problem in itertools.islice(problems, size))
        if config.data_weights and not sizes[name]:
            raise UsageError(
                f"{name} has a weight, but no prompt: all are too long, or came in an earlier source. Remove it."
            )
    return sizes


class Inputs:
    def __init__(self, config: TrainConfig, notify: Callable[[str], None], weights: bool = True) -> None:
        """Without `weights`, a hub model's are not downloaded."""
        require_installed(config.sinks)
        run = RunFolder(required("out", config.out)) if config.resume else None
        if run and not run.exists():
            raise UsageError(f"resume is true, but {run.path} holds no run. Remove --resume to start one.")
        if run and "other_columns" not in run.read_config():
            config = dataclasses.replace(config, other_columns=False)
        self.task = task = Task(config, notify)
        self.reward = reward = task.reward
        if NO_REWARD in reward.names:
            config.check_without_reward()
        data = task.load(config, config.data)
        # Without a reward, evaluation is the math grader's.
        judge = reward if reward.replaces_grader else RewardSum("math")
        eval_data = {
            short: task.load(config, name, judge) for name, short in set_names(config.eval_data).items()
        }
        self.duplicates = data.duplicates
        self.config = config
        """In the end it has steps in place of any epochs."""
        self.is_prepared_here = config.prepare != "none"
        self.checkpoint = last_checkpoint(run) if run else None

        if self.checkpoint:
            self.origin = checkpoint_source(self._start(), self.checkpoint, weights)
        else:
            self.origin = config.origin(weights)
            if weights and self.origin.adapter and self.is_prepared_here:
                # A base that does not suit the adapter is refused before it is prepared.
                self.origin.identified()
        self.tokenizer = self.origin.load_tokenizer()
        # A template may write the date into each prompt, and prompts seed the random streams.
        self.tokenizer.now = started = start_time(run) if run else datetime.now()
        self.card_origin = stored_origin(run, config) if run and self.checkpoint else Origin.of(self.origin)
        self.has_adapters = bool(config.lora_rank or self.origin.adapter)
        if self.has_adapters:
            require_setting(config, "sampler_noise", not config.sampler_noise, "be 0 with adapters")
        self._compare_recipes(config, notify)
        self.teacher = find_teacher(config.teacher, self.tokenizer, weights) if config.teacher else None
        models = [source.base for source in (self.origin, self.teacher) if source]
        self.positions = min(read_config(folder).max_positions for folder in models)
        reserved = config.max_new_tokens or min(config.length_limit, self.positions // 2)
        room = min(prompt_room(folder, reserved) for folder in models)
        self.prompts = load_prompts(
            data, self.tokenizer, config, room, notify, reward.is_graded, task.schemas
        )
        self.eval_prompts = {
            name: load_prompts(sets, self.tokenizer, config, room, notify, judge.is_graded, task.schemas)
            for name, sets in eval_data.items()
        }
        self.source_sizes = _source_sizes(config, data, self.prompts)
        """How many of the prompts each source gave, in turn, under its short name."""
        if config.epochs is not None:
            steps = steps_of_epochs(config.epochs, len(self.prompts), config.prompts_per_step, notify)
            self.config = config = resolved(dataclasses.replace(config, steps=steps, epochs=None), weights)
        self.progress = progress_towards(config.steps, self.checkpoint)
        self.record = run_record(config, data.problems)
        self.record |= {"started": started.isoformat(), "origin": dataclasses.asdict(self.card_origin)}
        if config.data_weights:
            self.record["fingerprints"]["sources"] = digest_of(data.source_sizes)
        if weights:
            self.record["fingerprints"] |= self._model_fingerprints(run)
        if run:
            self._require_resumable(run, notify)
        self.set_length(reserved)

    def set_length(self, max_new_tokens: int) -> None:
        """It must leave room for all prompts."""
        room = self.positions - max_new_tokens
        self.dialogues = Dialogues(self.task, self.tokenizer, self.config, room) if self.task.host else None

    def prompts_and_held_out(self) -> list[Prompt]:
        return list(itertools.chain(self.prompts, *self.eval_prompts.values()))

    def _start(self) -> TrainConfig:
        """The settings whose model is the one that training starts from."""
        config = self.config
        if not self.is_prepared_here:
            return dataclasses.replace(config, model=model_as_it_began(config.model, self.checkpoint))
        # A model that is itself an adapter lies over the prepared base, as one that --adapter names does.
        adapter = config.model if names_adapter(config.model) and not config.adapter else config.adapter
        prepared = RunFolder(required("out", config.out)).prepared.resolve()
        return dataclasses.replace(config, model=str(prepared), adapter=adapter)

    def _start_fingerprint(self) -> dict[str, str]:
        """A KL penalty and the sampler's noise read the start again when the run resumes."""
        if self.config.kl_weight or self.config.sampler_noise:
            return {"start": self._start().origin().fingerprint()}
        return {}

    def _model_fingerprints(self, run: RunFolder | None) -> dict[str, str]:
        """After a checkpoint, only of what is still read or has a new name. Adapters check their own base."""
        config = self.config
        found = {}
        if self.teacher:
            found["teacher"] = self.teacher.fingerprint()
        if run is None or self.checkpoint is None:
            return found | {"model": config.origin().fingerprint()}
        if config.model != stored_settings(run)["model"] and not holds_adapter(self.checkpoint):
            found["model"] = config.origin().fingerprint()
        return found | self._start_fingerprint()

    def preparation_plan(self) -> PrepareConfig | None:
        """None if the run does not prepare its model, or has trained it since."""
        if not self.is_prepared_here or self.checkpoint:
            return None
        room = self.positions - max(len(prompt.ids) for prompt in self.prompts)
        return planned(self.config, self.origin, self.prompts, room)

    def _compare_recipes(self, config: TrainConfig, notify: Callable[[str], None]) -> None:
        if self.checkpoint or self.is_prepared_here:
            return
        if (self.origin.files / SCALES_FILE).exists() and not config.static_scales:
            notify("The model was trained with static scales, which these settings drop.")
        if not (self.origin.files / CALIBRATION_FILE).exists():
            return
        theirs = stored_recipe(self.origin.files)
        _, ours = config.recipes()
        if theirs and (theirs.weight, theirs.activation) != (ours.weight, ours.activation):
            notify(
                f"The model was prepared for {theirs.name}, but samples in {ours.name} here. What a preparation "
                "gains may not carry over to another recipe."
            )

    def _require_resumable(self, run: RunFolder, notify: Callable[[str], None]) -> None:
        require_same_run(run, self.config, self.record)
        if self.checkpoint is None:
            notify("The run has no checkpoint yet, so it starts again from step 1.")
        elif model := stored_fingerprints(run).get("model"):
            self.record["fingerprints"].setdefault("model", model)

    def describe(self) -> list[str]:
        dropped = f" ({self.duplicates:,} duplicates dropped)" if self.duplicates else ""
        lines = [f"Data: {len(self.prompts):,} prompts{dropped}"]
        lines += self._describe_drawing()
        lines += self.task.describe()
        lines += describe_prompts(self.prompts, self.tokenizer, self.config)
        if self.progress.step:
            lines.append(f"Resuming after step {self.progress.step}")
        return lines

    def _describe_drawing(self) -> list[str]:
        config = self.config
        draws = config.steps * config.prompts_per_step
        passes = draws / len(self.prompts)
        lines = []
        if config.data_weights:
            shares = [weight / sum(config.data_weights) for weight in config.data_weights]
            passes = 0
            for (name, size), share in zip(self.source_sizes.items(), shares, strict=True):
                passes = max(passes, draws * share / size)
                lines.append(
                    f"  {name}: {size:,} prompts, {share:.1%} of the draws, {draws * share / size:.3g} passes"
                )
        if config.skip_solved and passes <= 1 and not config.resample_rounds:
            lines.append(f"No prompt comes twice in {config.steps:,} steps, so --skip-solved will skip none.")
        return lines

    def load_policy(self, config: TrainConfig, world: World) -> Policy:
        """After the preparation, if the run makes one."""
        start = self._start()
        if not self.checkpoint:
            self.record["fingerprints"] |= self._start_fingerprint()
        settings = dataclasses.replace(config, model=start.model, adapter=start.adapter).policy_settings()
        source = settings.origin() if self.is_prepared_here and not self.checkpoint else self.origin
        models = load_models(settings, source, self.tokenizer, world, self.teacher)
        policy = Policy(models, settings, resume=self.checkpoint)
        if policy.scales:
            first = DataOrder(len(self.prompts), config.seed).take(min(len(self.prompts), SCALING_PROMPTS))
            policy.scales.start([self.prompts[index].ids for index in first])
        return policy
