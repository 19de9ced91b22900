"""fp4rl generate"""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from fp4rl.cli.replying import load_and_describe, note, parse_as_in_run
from fp4rl.cli.terminal import plain
from fp4rl.errors import UsageError
from fp4rl.serving.conversation import Conversation, ConversationSettings, check_prompt


@dataclass(frozen=True, kw_only=True)
class Options(ConversationSettings):
    """Stream a model's reply to a prompt, or chat with it."""

    prompt: str | None = None
    """Without it, piped input is the prompt, and a terminal gets a chat."""


def _show_reply(conversation: Conversation, prompt: str) -> None:
    has_text = False
    try:
        for piece in conversation.reply(prompt):
            has_text = True
            print(plain(piece), end="", flush=True)
    finally:
        if has_text:
            print(flush=True)
    if conversation.finish_reason == "length":
        note("(The reply reached its limit: --max-new-tokens, or the model's positions.)")


def _chat(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives input() editing and a history.
    note("Ctrl-C stops a reply, /new forgets the conversation, and Ctrl-D leaves.")
    while True:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " * sys.stdout.isatty())
        except EOFError:
            return note("")
        except UnicodeDecodeError:
            note("That line is not UTF-8 text.")
            continue
        try:
            if line.strip() == "/new":
                conversation.clear()
            elif line.strip():
                _show_reply(conversation, line)
        except KeyboardInterrupt:
            note("(Stopped.)")
        except UsageError as error:
            note(f"fp4rl: {error} /new forgets the conversation.")


def _piped_prompt() -> str:
    raw = sys.stdin.buffer.read() if sys.stdin else b""
    if not raw.strip():
        raise UsageError("there is no prompt. Add --prompt, pipe one in, or chat from a terminal.")
    return raw.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def main(arguments: Sequence[str]) -> None:
    options = parse_as_in_run(Options, "generate", arguments)
    prompt = options.prompt
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = _piped_prompt()
    if prompt is not None:
        check_prompt(prompt)
    conversation = Conversation(*load_and_describe(options), options)
    if prompt is None:
        _chat(conversation)
    else:
        _show_reply(conversation, prompt)
