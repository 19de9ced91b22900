"""Everything that a preparation reads before its weights, checked."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError, required
from fp4rl.models import Source, prompt_room
from fp4rl.preparation.config import PrepareConfig
from fp4rl.preparation.samples import plan_requests
from fp4rl.preparation.work import WorkFolder, with_stored_choices
from fp4rl.publishing import require_unused
from fp4rl.tasks import Prompt, load_prompts
from fp4rl.tasks.data.fingerprints import data_fingerprint


def _start_fingerprint(model: Source) -> Future[str]:
    """Reading the files takes seconds, during which the model can load and sample."""
    pool = ThreadPoolExecutor(1)
    fingerprint = pool.submit(model.fingerprint)
    pool.shutdown(wait=False)
    return fingerprint


class Inputs:
    def __init__(
        self,
        config: PrepareConfig,
        notify: Callable[[str], None],
        prompts: Sequence[Prompt] | None = None,
        weights: bool = True,
    ) -> None:
        """`prompts` stand in for the config's data. Without `weights`, a hub model's are not downloaded."""
        required("model", config.model)
        # A dry run writes nothing, so it needs no folder.
        out = required("out", config.out) if weights else config.out or "prepared-in-a-dry-run"
        self.out = Path(out).expanduser().resolve()
        if prompts is None:
            require_unused(self.out)
            data = config.load(required("data", config.data), False, notify)
            problems = data.problems
        else:
            problems = [prompt.problem for prompt in prompts]
        self.data_fingerprint = data_fingerprint(problems)
        self.config = config = with_stored_choices(config, self.out).chosen(weights)
        self.start = config.origin(weights)
        if self.start.adapter == self.start.base:
            notify(
                f"The model in {self.start.base} is prepared without its adapter, which goes over the result."
            )
            self.start = self.start._replace(adapter=None)
        if self.start.adapter:
            raise UsageError(
                f"{self.start.adapter} is an adapter, but prepare starts from a whole model. Merge it first, with "
                "`fp4rl export --merge`."
            )
        self.model_fingerprint = _start_fingerprint(self.start) if weights else None
        self.work = WorkFolder(self.out, config, self.data_fingerprint, self.model_fingerprint)
        self.checkpoint = self.work.checkpoint_to_resume(notify)
        self.tokenizer = Tokenizer.load(self.start.base)
        if prompts is None:
            room = prompt_room(self.start.base, config.max_new_tokens)
            has_labels = any(problem.label for problem in problems)
            prompts = load_prompts(data, self.tokenizer, config, room, notify, for_math=has_labels)
        self.split, self.requests = plan_requests(prompts, config)

    def describe(self) -> list[str]:
        first = self.tokenizer.decode([self.requests[0].prompt_ids], special_tokens=True)[0]
        return [
            f"Data: {self.split.groups:,} prompts to learn from, and {self.split.held_out:,} held out",
            f"First prompt: {first!r}",
        ]
