"""The settings of how responses go on, end and are rewarded, which training and evaluation share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fp4rl.arguments import PYTHON, Given, TextOrObject, TextsOrObjects, named_code, named_codes
from fp4rl.errors import require, require_at_least, require_setting
from fp4rl.tasks.data.gym import is_gym

AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class DialogueSettings:
    tools: TextsOrObjects = ()
    """file.py, whose typed public functions the model may call, or file.py:function for one of them."""
    environment: TextOrObject | None = None
    """file.py:Class, of which each response gets an object: reset(**row), tools, respond(text) and get_reward().
    Or a mapping of such classes, from which each row's `environment` column chooses."""
    max_turns: int = 8
    """The most turns of the model's in a dialogue. Each has up to max_new_tokens."""
    tool_timeout: float = 30.0
    """Seconds that one call may take."""
    max_result_tokens: int = 1024
    """A tool's result is cut to this length."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tools", named_codes("tools", self.tools or ()))
        if isinstance(self.environment, Mapping):
            object.__setattr__(self, "environment", Given.of(f"{PYTHON}environments", self.environment))
        if self.environment is not None:
            name = named_code("environment", self.environment)
            object.__setattr__(self, "environment", name)
            rule = "be file.py:Class or package.module:Class"
            require_setting(self, "environment", all(name.rpartition(":")), rule)
        require_at_least(self, 1, "max_turns", "max_result_tokens")
        require_setting(self, "tool_timeout", self.tool_timeout > 0, "be above 0")
        for field in ("max_turns", "tool_timeout", "max_result_tokens"):
            is_default = getattr(self, field) == getattr(DialogueSettings, field)
            rule = "come with --tools or --environment"
            require_setting(self, field, self.has_dialogues or is_default, rule)

    @property
    def has_dialogues(self) -> bool:
        return bool(self.tools or self.environment)


@dataclass(frozen=True, kw_only=True)
class RewardSettings(DialogueSettings):
    reward: TextOrObject | TextsOrObjects = AUTO
    """math, dapo (its strict grader), gym, none, package.module:function or file.py:function. Several add up.
    `auto` is the environment's get_reward, gym for its data, or else math."""
    reward_weights: tuple[float, ...] = ()
    """One for each reward. An environment's get_reward comes last, and has 1 if it is left out."""
    reward_timeout: float = 600.0
    """Seconds that one step's rewards may take."""
    reward_process: bool = True
    """Run rewards and tools in processes of their own. Without it, one that hangs may hang the run."""
    stop: tuple[str, ...] = ()
    """Texts that finish a response, which keeps the token that completes one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        names = named_codes("reward", self.reward)
        object.__setattr__(self, "reward", names if isinstance(self.reward, tuple) else names[0])
        are_finite = isinstance(self.reward_weights, tuple) and all(
            isinstance(weight, int | float) and math.isfinite(weight) for weight in self.reward_weights
        )
        require_setting(self, "reward_weights", are_finite, "be a list of finite numbers")
        require_setting(self, "reward_timeout", self.reward_timeout > 0, "be above 0")
        are_texts = all(self.stop) and not isinstance(self.stop, str)
        require_setting(self, "stop", are_texts, "be a list of non-empty texts")

    def choose_reward(self, *sources: str) -> None:
        """For a subclass's checks, which know the data. An environment must be loaded first, so it leaves `auto`."""
        if self.reward not in (AUTO, (AUTO,)):
            return
        are_gyms = [is_gym(source) for source in sources]
        if self.environment:
            reward = AUTO
        elif any(are_gyms):
            require(all(are_gyms), "data", sources, "be gym's tasks alone, or none of them")
            reward = "gym"
        else:
            reward = "math"
        object.__setattr__(self, "reward", reward)

    @property
    def rewards(self) -> tuple[str, ...]:
        return (self.reward,) if isinstance(self.reward, str) else tuple(self.reward)

    def stop_texts(self) -> tuple[str, ...]:
        r"""A shell leaves \n as two characters, so that spelling stands for a line break too."""
        return tuple(dict.fromkeys(form for text in self.stop for form in (text, text.replace(r"\n", "\n"))))
