"""fp4rl report"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from fp4rl.cli.options import parse
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import say
from fp4rl.diagnostics.report import runs_page
from fp4rl.errors import UsageError, require
from fp4rl.runs.atomic import write_atomically


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write one self-contained page about some runs."""

    runs: tyro.conf.Positional[tuple[str, ...]] = ()
    out: str = "report.html"


def check_page(options: object, field: str) -> None:
    check_writable(options, field)
    path = getattr(options, field)
    require(path is None or path.lower().endswith((".html", ".htm")), field, path, "end in .html")


def write_page(path: str | Path, page: str) -> None:
    write_atomically(Path(path), page)
    say(f"The report is in {path}")


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "report", arguments)
    if not options.runs:
        raise UsageError("no run is named. Run `fp4rl report RUN [RUN ...] --out FILE.html`.")
    check_page(options, "out")
    write_page(options.out, runs_page(options.runs))
