"""fp4rl serve"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fp4rl.cli.replying import load_and_describe, note, parse_as_in_run
from fp4rl.errors import UsageError
from fp4rl.serving.access import require_safe_address
from fp4rl.serving.listening import MISSING_EXTRA, has_extra, listen, reserve_connections, url_of
from fp4rl.serving.service import Service
from fp4rl.serving.settings import ServerSettings


@dataclass(frozen=True, kw_only=True)
class Options(ServerSettings):
    """Serve a model over OpenAI's API."""


class _PlainLog(logging.Handler):
    """An error's message may quote a client."""

    def emit(self, record: logging.LogRecord) -> None:
        note(f"fp4rl: {self.format(record)}")


def main(arguments: Sequence[str]) -> None:
    options = parse_as_in_run(Options, "serve", arguments)
    if not has_extra():
        raise UsageError(MISSING_EXTRA)
    from fp4rl.serving.server import Server

    if options.api_key is None:
        # Not as the flag's default, which --help would print.
        options = replace(options, api_key=os.environ.get("FP4RL_API_KEY"))
    require_safe_address(options)
    options = replace(options, max_connections=reserve_connections(options.max_connections))
    with listen(options.host, options.port) as listener:
        service = Service(*load_and_describe(options), options)
        logging.basicConfig(handlers=[_PlainLog()], format="%(message)s")
        note(f"Serving {options.served_name} at {url_of(listener)}/v1")
        Server(service, listener).run()
