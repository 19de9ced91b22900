"""fp4rl diagnose"""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from fp4rl.cli.options import JsonFlag, check_writable, parse, write_json
from fp4rl.cli.report import check_page, write_page
from fp4rl.cli.terminal import say, show_table
from fp4rl.diagnostics.diagnosis import diagnose, statistics_table
from fp4rl.diagnostics.findings import Precision
from fp4rl.diagnostics.logprob_files import rollouts_file
from fp4rl.diagnostics.report import diagnosis_page
from fp4rl.errors import UsageError
from fp4rl.models import Tokenizer, find_model


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag):
    """Explain the gap in a file of log-probs from any trainer. Needs no model."""

    file: tyro.conf.Positional[str | None] = None
    """JSONL or parquet with a row for each response, or a run's folder."""
    fields: tuple[str, ...] = ()
    """OURS=THEIRS pairs, for learner_logprobs, sampler_logprobs, advantage, mask, step, weight_version, token_ids
    and tokens. Only the first two are needed."""
    precision: Precision = "unknown"
    """What both sides compute in, or `mixed` if they differ. It sets the usual range."""
    report: str | None = None
    """Also write a page to this file."""
    tokenizer: str | None = None
    """The model whose tokenizer turns token ids into the page's text."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "diagnose", arguments)
    if options.file is None:
        raise UsageError("no file is named. Run `fp4rl diagnose FILE`.")
    check_writable("json", options.json, [str(rollouts_file(options.file))])
    check_page("report", options.report)
    tokenizer = Tokenizer.load(find_model(options.tokenizer, weights=False)) if options.tokenizer else None
    diagnosis = diagnose(options.file, options.fields, options.precision)
    result = diagnosis.result
    write_json(options.json, result)
    title = "The gap is the learner's log-prob minus the sampler's"
    show_table(["Statistic", "Value"], statistics_table(result), title)
    for name, title in (("by_position", "Position"), ("by_probability", "Sampler's probability")):
        cells = ("{from:g} to {to:g}", "{tokens:,}", "{gap_mean_abs:.4f}", "{gap_mean:+.4f}")
        lines = [[cell.format_map(row) for cell in cells] for row in result[name]]
        show_table([title, "Tokens", "Mean |gap|", "Mean gap"], lines)
    if options.report:
        write_page(options.report, diagnosis_page(diagnosis, tokenizer))
    say(*result["notes"], result["verdict"], *(f"- {f['kind']}: {f['message']}" for f in result["findings"]))
