"""A run's rewards together with its tools and environment."""

from collections.abc import Callable, Sequence
from typing import Any

from fp4rl.errors import UsageError, require_setting, suggestion
from fp4rl.tasks.data.loading import DataSet
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.prompts import PromptSettings
from fp4rl.tasks.rewards.settings import AUTO, RewardSettings
from fp4rl.tasks.rewards.sums import NO_REWARD, RewardSum
from fp4rl.tasks.tools.host import ToolHost
from fp4rl.tasks.tools.toolbox import Sources
from fp4rl.tasks.user_code import Importer, can_leave


class Task:
    def __init__(self, settings: RewardSettings, notify: Callable[[str], None] = print) -> None:
        self.settings, self.notify, importer = settings, notify, Importer()
        names = ("math",) if settings.reward == AUTO else settings.rewards
        self.reward = reward = RewardSum(
            names, settings.reward_process, settings.reward_timeout, notify, importer
        )
        self.host = host = self._host(importer) if settings.has_dialogues else None
        own = host.reward_name if host else None
        if settings.environment:
            reward.use_environment(own, settings.reward == AUTO or NO_REWARD in names)
        counts = {0, len(reward.names), len(reward.names) - bool(own)}
        rule = f"be one for each reward: {', '.join(reward.names)}"
        require_setting(settings, "reward_weights", len(settings.reward_weights) in counts, rule)
        reward.weights = settings.reward_weights

    def _host(self, importer: Importer) -> ToolHost:
        settings = self.settings
        readers = self.reward.environment_readers if settings.environment else ()
        sources = Sources(
            tuple(settings.tools), settings.environment, tuple(map(str, self.reward.functions)), readers
        )
        code = [*sources.tools, *filter(None, [sources.environment]), *readers]
        is_apart = settings.reward_process and can_leave(code, self.notify)
        host = ToolHost(sources, None if is_apart else importer, settings.reward_timeout)
        if host.left_out:
            self.notify(
                f"These functions have no type hints, so they are no tools: {', '.join(host.left_out)}."
            )
        return host

    @property
    def schemas(self) -> Sequence[dict[str, Any]]:
        return self.host.schemas if self.host else ()

    def load(self, settings: PromptSettings, source: str | None, judge: RewardSum | None = None) -> DataSet:
        """Without a `source`, the environment's reset writes each whole prompt."""
        judge = judge or self.reward
        if source:
            data = judge.load(settings, source, self.notify)
        elif self.settings.environment and not judge.is_graded:
            data = DataSet([Problem([{"role": "user", "content": ""}], "", is_chat=True)], 1, [1])
        else:
            raise UsageError("data is not set, but this command needs it. Add --data.")
        for column in self.host.columns if self.host else ():
            if lacking := next((problem for problem in data.problems if column not in problem.columns), None):
                cause = f"a row of {source} has no such column" if source else "there is no --data"
                raise UsageError(
                    f"the environment's reset needs {column}, but {cause}.{suggestion(column, lacking.columns)}"
                )
        return data

    def describe(self) -> list[str]:
        names = ", ".join(schema["function"]["name"] for schema in self.schemas)
        turns = f"Dialogues of up to {self.settings.max_turns} turns" + f", with the tools {names}" * bool(
            names
        )
        reset = "; the environment's reset may add to each prompt" * bool(self.settings.environment)
        return [turns + reset] if self.host else []

    def close(self) -> None:
        self.reward.close()
        if self.host:
            self.host.close()
