"""The settings of a command that samples a few real responses to look at."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fp4rl.chat import Tokenizer
from fp4rl.errors import require_at_least, require_setting, required
from fp4rl.models import Source, prompt_room
from fp4rl.models.settings import ModelSettings
from fp4rl.sampler import Request, group_requests
from fp4rl.tasks import PromptSettings, load_prompts


class Probe(NamedTuple):
    folder: Path
    tokenizer: Tokenizer
    requests: list[Request]
    """One for each of some distinct prompts."""
    source: Source


@dataclass(frozen=True, kw_only=True)
class ProbeSettings(PromptSettings, ModelSettings):
    data: str | None = None
    """A file of problems, or `arithmetic`."""
    prompts: int = 16
    """How many problems to draw. Each gets one response."""
    max_new_tokens: int = 64
    temperature: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for part in (ModelSettings, PromptSettings):
            part.__post_init__(self)
        require_at_least(self, 1, "prompts", "max_new_tokens")
        require_at_least(self, 0, "seed")
        require_setting(self, "temperature", 0 < self.temperature < float("inf"), "be above 0")

    def probe(self, notify: Callable[[str], None]) -> Probe:
        required("model", self.model or self.adapter)
        data = self.load(required("data", self.data), needs_labels=False, notify=notify)
        source = self.origin()
        folder = source.base
        tokenizer = source.load_tokenizer()
        prompts = load_prompts(data, tokenizer, self, prompt_room(folder, self.max_new_tokens), notify)
        distinct = list(dict.fromkeys(prompt.ids for prompt in prompts))
        drawn = np.random.default_rng(self.seed).permutation(len(distinct))[: self.prompts]
        requests = group_requests([distinct[index] for index in drawn], 1, self.seed, 0)
        return Probe(folder, tokenizer, requests, source)
