"""A run's rewards together with its tools and environment."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fp4rl.errors import UsageError, require_setting, suggestion
from fp4rl.tasks.data.loading import DataSet
from fp4rl.tasks.data.sources import DataSources, listed
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.prompts import PromptSettings
from fp4rl.tasks.rewards.built_in import NO_REWARD
from fp4rl.tasks.rewards.settings import AUTO, RewardSettings
from fp4rl.tasks.rewards.weighted_sum import RewardSum
from fp4rl.tasks.tools.host import ToolHost
from fp4rl.tasks.tools.toolbox import ENVIRONMENT_COLUMN, SOLE, Sources
from fp4rl.tasks.user_code import Importer, can_run_in_worker


class Task:
    def __init__(self, settings: RewardSettings, notify: Callable[[str], None] = print) -> None:
        self.settings = settings
        self.notify = notify
        importer = Importer()
        names = ("math",) if settings.reward == AUTO else settings.rewards
        self.reward = RewardSum(names, settings.reward_process, settings.reward_timeout, notify, importer)
        self.host = self._start_host(importer) if settings.has_dialogues else None
        environment_reward = self.host.reward_name if self.host else None
        if settings.environment:
            replaces_others = settings.reward == AUTO or NO_REWARD in names
            if environment_reward and settings.reward == AUTO:
                self._require_own_rewards()
            self.reward.use_environment(environment_reward, replaces_others)
        allowed_counts = {0, len(self.reward.names)}
        if environment_reward:
            # Its weight may be left out.
            allowed_counts.add(len(self.reward.names) - 1)
        rule = f"be one for each reward: {', '.join(self.reward.names)}"
        require_setting(settings, "reward_weights", len(settings.reward_weights) in allowed_counts, rule)
        self.reward.weights = settings.reward_weights

    def _require_own_rewards(self) -> None:
        assert self.host is not None
        for name, environment in self.host.environments.items():
            if not environment.reward:
                raise UsageError(
                    f"the environment {name} has no get_reward, though others have. Add one, or give a --reward."
                )

    def _start_host(self, importer: Importer) -> ToolHost:
        settings = self.settings
        readers = self.reward.environment_readers if settings.environment else ()
        rewards = tuple(map(str, self.reward.functions))
        sources = Sources(tuple(settings.tools), settings.environment, rewards, readers)
        code = list(sources.tools)
        if sources.environment:
            code += [sources.environment, *readers]
        in_worker = settings.reward_process and can_run_in_worker(code, self.notify)
        host = ToolHost(sources, None if in_worker else importer, settings.reward_timeout)
        if host.left_out:
            self.notify(
                f"These functions have no type hints, so they are no tools: {', '.join(host.left_out)}."
            )
        return host

    @property
    def schemas(self) -> Sequence[dict[str, Any]]:
        return self.host.schemas if self.host else ()

    def load(
        self, settings: PromptSettings, source: DataSources | None, judge: RewardSum | None = None
    ) -> DataSet:
        """Without a `source`, the environment's reset writes each whole prompt."""
        judge = judge or self.reward
        if source:
            data = judge.load(settings, source, self.notify)
        elif self.settings.environment and not judge.is_graded:
            data = DataSet([Problem([{"role": "user", "content": ""}], "", is_chat=True)], 1, [1])
        else:
            raise UsageError("data is not set, but this command needs it. Add --data.")
        if not self.settings.environment:
            return data
        name = listed(source) if source else None
        return replace(data, problems=[self._in_environment(problem, name) for problem in data.problems])

    def _in_environment(self, problem: Problem, source: str | None) -> Problem:
        """One of several environments offers its tools to its own problems alone."""
        assert self.host is not None
        environments = self.host.environments
        name = SOLE if SOLE in environments else problem.columns.get(ENVIRONMENT_COLUMN)
        if not isinstance(name, str) or name not in environments:
            cause = f"a row of {source} has {name!r:.60}" if source else "there is no --data"
            raise UsageError(
                f"the column {ENVIRONMENT_COLUMN} must name one of {', '.join(environments)}, but {cause}."
            )
        for column in environments[name].columns:
            if column not in problem.columns:
                cause = f"a row of {source} has no such column" if source else "there is no --data"
                raise UsageError(
                    f"the environment's reset needs {column}, but {cause}.{suggestion(column, problem.columns)}"
                )
        if name == SOLE:
            return problem
        offered = environments[name].schemas
        names = {schema["function"]["name"] for schema in offered}
        others = [schema for schema in problem.tools if schema["function"]["name"] not in names]
        return replace(problem, tools=[*offered, *others])

    def describe(self) -> list[str]:
        if not self.host:
            return []
        line = f"Dialogues of up to {self.settings.max_turns} turns"
        if self.schemas:
            line += ", with the tools " + ", ".join(schema["function"]["name"] for schema in self.schemas)
        if self.settings.environment:
            line += "; the environment's reset may add to each prompt"
        return [line]

    def close(self) -> None:
        self.reward.close()
        if self.host:
            self.host.close()
