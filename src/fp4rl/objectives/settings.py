"""The loss's settings."""

from dataclasses import dataclass
from typing import Literal, get_args

from fp4rl.arguments import TextOrObject, named_code
from fp4rl.errors import UsageError, require_at_least, require_choice, require_setting, suggestion

LOSSES = ("grpo", "gspo", "cispo")
Correction = Literal[
    "triage", "tis", "none", "icepop", "sequence-mask", "score-centering", "sequence-tis", "geometric-tis"
]
TokenWeight = Literal["none", "tis", "icepop"]
Reduction = Literal["response", "token", "constant"]
CORRECTION_OPTIONS = ("tis_cap", "gate", "repair_weight", "icepop_low", "icepop_high", "mask_threshold")
"""The settings that need no state and no further tensors, so that other trainers can offer them."""
# TRL's loss_type also says how tokens are averaged, and the nearest of our names would train otherwise.
_OTHER_NAMES = {
    "dapo": "DAPO's loss is the default.",
    "dr_grpo": "For Dr. GRPO, give --reduction constant --no-scale-advantages.",
    "rloo": "For RLOO's advantages, give --baseline leave-one-out --no-scale-advantages.",
    **dict.fromkeys(get_args(Correction), "Give that as --correction."),
}


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    loss: TextOrObject = "grpo"
    """grpo, gspo, cispo, or file.py:function for your own. The three differ with several updates a rollout."""
    correction: Correction = "triage"
    """How the loss treats the gap between learner and sampler."""
    reduction: Reduction = "response"
    """`response` averages each response's tokens and then the responses; `token` is DAPO's mean over all tokens;
    `constant` is Dr. GRPO's sum over reduction_length tokens a response."""
    reduction_length: int | None = None
    """The tokens that `constant` counts for each response. In a run, by default the longest that one may be."""
    clip_low: float = 0.2
    """The PPO ratio is clipped below 1 - clip_low."""
    clip_high: float = 0.28
    """The PPO ratio is clipped above 1 + clip_high."""
    cispo_cap: float = 5.0
    """In place of the clips, `cispo` weighs each token by its PPO ratio, up to this."""
    tis_cap: float = 2.0
    """The largest weight that `triage` and the three kinds of `tis` give."""
    gate: bool = True
    """TRIAGE's gate, which damps risky segments of bad responses."""
    repair_weight: float = 0.015
    """The weight of TRIAGE's repair term. 0 switches it off."""
    calibrate_gate: int = 0
    """Fit the gate's thresholds on this many first steps (its authors use 20). 0 keeps the paper's."""
    icepop_low: float = 0.5
    icepop_high: float = 5.0
    """`icepop` drops tokens whose ratio of learner to sampler is outside this band."""
    mask_threshold: float = 0.5
    """`sequence-mask` drops a bad response whose mean gap is further below 0 than this."""
    centering_tokens: int = 128
    """How many of the sampler's likeliest tokens `score-centering` uses."""
    centering_weight: TokenWeight = "none"
    """The token weight inside `score-centering`."""
    kl_weight: float = 0.0
    """The weight of a KL penalty to the starting model, under the learner's recipe."""

    def __post_init__(self) -> None:
        require_choice("correction", self.correction, get_args(Correction))
        self._check_loss()
        require_choice("reduction", self.reduction, get_args(Reduction))
        is_used = self.reduction == "constant" or self.reduction_length is None
        require_setting(self, "reduction_length", is_used, "come with --reduction constant")
        require_at_least(self, 1, "reduction_length", "cispo_cap")
        require_setting(self, "clip_low", 0 <= self.clip_low <= 1, "be from 0 to 1")
        require_at_least(
            self, 0, "clip_high", "repair_weight", "calibrate_gate", "mask_threshold", "kl_weight"
        )
        require_at_least(self, 1, "tis_cap", "icepop_high", "centering_tokens")
        require_setting(self, "icepop_low", 0 <= self.icepop_low <= 1, "be from 0 to 1")
        require_choice("centering_weight", self.centering_weight, get_args(TokenWeight))
        has_gate = self.correction == "triage" and self.gate
        require_setting(
            self, "calibrate_gate", has_gate or not self.calibrate_gate, "come with TRIAGE's gate"
        )

    def _check_loss(self) -> None:
        object.__setattr__(self, "loss", named_code("loss", self.loss))
        if self.loss not in LOSSES and not all(self.loss.rpartition(":")):
            hint = (
                f" {_OTHER_NAMES[self.loss]}" if self.loss in _OTHER_NAMES else suggestion(self.loss, LOSSES)
            )
            raise UsageError(
                f"loss is {self.loss!r}, but must be {', '.join(LOSSES)}, file.py:function or "
                f"package.module:function.{hint}"
            )
        if self.loss_is_function:
            rule = "be left out with a loss function, which gets the sampler's log-probs to correct by itself"
            require_setting(self, "correction", self.correction in (LossSettings.correction, "none"), rule)
        elif self.loss != "grpo":
            rule = (
                f"be another with --loss {self.loss}: score centering is a loss of its own, with no PPO ratio"
            )
            require_setting(self, "correction", self.correction != "score-centering", rule)

    @property
    def loss_is_function(self) -> bool:
        return self.loss not in LOSSES
