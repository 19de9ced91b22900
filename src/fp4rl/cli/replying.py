"""What `generate` and `serve` share: their model's own settings, and what they say of it."""

import sys
from collections.abc import Sequence
from typing import TypeVar

from fp4rl.chat import Tokenizer
from fp4rl.cli.inherited import settings_of_run, without_shorter_limit
from fp4rl.cli.options import parse, peek
from fp4rl.cli.terminal import plain
from fp4rl.models import Decoder
from fp4rl.policy import banner
from fp4rl.serving.settings import ChatSettings

Options = TypeVar("Options", bound=ChatSettings)

_INHERITED = ("system_prompt", "chat_template", "template_options", "stop", "max_new_tokens")


def note(*lines: str) -> None:
    """On stderr, so that a pipe gets the reply alone."""
    print(*map(plain, lines), sep="\n", file=sys.stderr, flush=True)


def parse_as_in_run(kind: type[Options], command: str, arguments: Sequence[str]) -> Options:
    runs = (settings_of_run(peek(arguments, flag)[0], _INHERITED) for flag in ("--adapter", "--model"))
    inherited = without_shorter_limit(next(filter(None, runs), {}), kind.max_new_tokens)
    options = parse(kind, command, arguments, inherited)
    for name, value in inherited.items():
        if getattr(options, name) == value != getattr(kind, name):
            note(f"As in the run, unless a flag says otherwise: {name} {value!r}")
    return options


def load_and_describe(settings: ChatSettings) -> tuple[Decoder, Tokenizer]:
    model, tokenizer = settings.load()
    note(banner.describe_backend(model), *banner.describe_model(model))
    if not model.backend.exact:
        note("Exact mode is off, so a reply and its log-probs may depend on what else is being decoded.")
    if settings.chat_template and not tokenizer.has_chat_template:
        note("The model has no chat template, so a conversation is its messages joined by blank lines.")
    return model, tokenizer
