"""What the sampler hands to the learner."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp4rl.errors import UsageError


def _as_vector(name: str, values: Any, dtype: type, kinds: str, meaning: str) -> NDArray[Any]:
    """`kinds` are NumPy's letters for the types that become `dtype` without a change of meaning."""
    if not isinstance(values, np.ndarray):
        # A tensor may lie on a GPU.
        listed = values.tolist() if hasattr(values, "tolist") else values
        try:
            values = np.array(listed)
        except ValueError:
            values = np.array(listed, object)
    if values.ndim != 1 or (values.size and values.dtype.kind not in kinds):
        raise UsageError(f"{name} is {values.tolist()!r:.60}, but must be one list of {meaning}.")
    return values.astype(dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Response:
    """To learn from tokens of your own, give the two lists of ids, and a `loss_mask` if only some are learned."""

    prompt_ids: tuple[int, ...]
    token_ids: NDArray[np.int64]
    """The sampled ids, with the EOS that ended them. They are never re-tokenized."""
    sampler_logprobs: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    """One for each token, or empty if no sampler made the response."""
    finished: bool = True
    """Whether an EOS or a stop text ended it, rather than the length limit."""
    weight_version: int = 0
    """The version of the Policy that sampled it."""
    routes: NDArray[np.int16] | None = None
    """The sampler's experts for every input position, prompt included: [positions, expert layers, top_k]."""
    top_ids: NDArray[np.int32] | None = None
    """The sampler's likeliest tokens at each sampled position, [tokens, count]."""
    top_logprobs: NDArray[np.float32] | None = None
    is_remote: bool = False
    """Whether another rank sampled it, and so is the one to learn from it."""
    loss_mask: NDArray[np.bool_] | None = None
    """False for tokens that are only context, such as those inserted between turns. Their log-probs are 0."""
    text: str = ""
    """The tokens as text, without a closing EOS. Policy.sample() fills it in."""
    temperature: float = 1.0
    """The one that a Policy scores it at."""
    cutoffs: NDArray[np.float32] | None = None
    """With top-p or top-k, the least logit that the sampler kept at each token. The learner keeps the same."""

    def __post_init__(self) -> None:
        # The sampler's own prompts are tuples, which a group shares.
        if not isinstance(self.prompt_ids, tuple):
            prompt_ids = _as_vector("prompt_ids", self.prompt_ids, np.int64, "iu", "token ids")
            object.__setattr__(self, "prompt_ids", tuple(prompt_ids.tolist()))
        token_ids = _as_vector("token_ids", self.token_ids, np.int64, "iu", "token ids")
        object.__setattr__(self, "token_ids", token_ids)
        logprobs = _as_vector("sampler_logprobs", self.sampler_logprobs, np.float32, "iuf", "numbers")
        object.__setattr__(self, "sampler_logprobs", logprobs)
        if len(logprobs):
            self._require_one_for_each_token("sampler_logprobs", logprobs)
        if self.cutoffs is not None:
            cutoffs = _as_vector("cutoffs", self.cutoffs, np.float32, "iuf", "numbers")
            self._require_one_for_each_token("cutoffs", cutoffs)
            self._require_one_for_each_token("sampler_logprobs", logprobs)
            object.__setattr__(self, "cutoffs", cutoffs)
        if self.loss_mask is not None:
            mask = _as_vector("loss_mask", self.loss_mask, np.float64, "biuf", "zeros and ones")
            if ((mask != 0) & (mask != 1)).any():
                raise UsageError(f"loss_mask is {mask.tolist()!r:.60}, but must hold only zeros and ones.")
            self._require_one_for_each_token("loss_mask", mask)
            object.__setattr__(self, "loss_mask", mask == 1)

    def _require_one_for_each_token(self, name: str, values: NDArray[Any]) -> None:
        if len(values) != len(self):
            raise UsageError(
                f"{name} has {len(values)} entries, but must have one for each of the {len(self)} token_ids, "
                "and none for the prompt."
            )

    @property
    def has_sampler_logprobs(self) -> bool:
        return len(self.sampler_logprobs) == len(self)

    @property
    def sampled(self) -> NDArray[np.bool_]:
        return np.ones(len(self), np.bool_) if self.loss_mask is None else self.loss_mask

    @property
    def sampled_count(self) -> int:
        return len(self) if self.loss_mask is None else int(self.loss_mask.sum())

    def __len__(self) -> int:
        return len(self.token_ids)
