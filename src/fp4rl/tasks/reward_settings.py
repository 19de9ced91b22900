"""The settings of how responses end and are rewarded, which training and evaluation share."""

from dataclasses import dataclass

from fp4rl.errors import require_setting


@dataclass(frozen=True, kw_only=True)
class RewardSettings:
    reward_timeout: float = 600.0
    """Seconds that one step's rewards may take."""
    reward_process: bool = True
    """Run reward functions in a process of their own. Without it, one that hangs may hang the run."""
    stop: tuple[str, ...] = ()
    """Texts that finish a response, which keeps the token that completes one."""

    def __post_init__(self) -> None:
        require_setting(self, "reward_timeout", self.reward_timeout > 0, "be above 0")
        require_setting(
            self, "stop", all(self.stop) and not isinstance(self.stop, str), "be a list of non-empty texts"
        )

    def stop_texts(self) -> tuple[str, ...]:
        r"""A shell leaves \n as two characters, so that spelling stands for a line break too."""
        return tuple(dict.fromkeys(form for text in self.stop for form in (text, text.replace(r"\n", "\n"))))
