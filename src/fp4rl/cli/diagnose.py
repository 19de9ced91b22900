"""fp4rl diagnose"""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from fp4rl.chat import Tokenizer
from fp4rl.cli.options import JsonFlag, check_writable, parse, write_json
from fp4rl.cli.report import check_page, write_page
from fp4rl.cli.terminal import say, show_table
from fp4rl.diagnostics.diagnosis import Diagnosis, diagnose, statistics_table
from fp4rl.diagnostics.findings import Precision
from fp4rl.diagnostics.logprob_files import rollouts_file
from fp4rl.diagnostics.report import diagnosis_page
from fp4rl.diagnostics.scoring import unscored_rows, write_scored
from fp4rl.errors import UsageError, require_setting
from fp4rl.models import find_model, read_config
from fp4rl.models.settings import ModelSettings, TrainedModelSettings


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, TrainedModelSettings):
    """Explain the gap in a file of log-probs from any trainer. With --model, the file needs only the sampler's."""

    file: tyro.conf.Positional[str | None] = None
    """JSONL or parquet with a row for each response, or a run's folder."""
    fields: tuple[str, ...] = ()
    """OURS=THEIRS pairs, for learner_logprobs, sampler_logprobs, advantage, mask, step, weight_version, token_ids,
    tokens and prompt_ids. Only the first two are needed."""
    precision: Precision = "unknown"
    """What both sides compute in, or `mixed` if they differ. It sets the usual range."""
    report: str | None = None
    """Also write a page to this file."""
    tokenizer: str | None = None
    """The model whose tokenizer turns token ids into the page's text."""
    temperature: float = 1.0
    """What --model scores at. llama.cpp's log-probs are those of 1, whatever it sampled at."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_setting(self, "temperature", 0 < self.temperature < float("inf"), "be positive")
        if not (self.model or self.adapter):
            for field in ("temperature", *ModelSettings.__annotations__):
                require_setting(
                    self, field, getattr(self, field) == getattr(Options, field), "come with --model"
                )
        elif any(pair.startswith("learner") for pair in self.fields):
            raise UsageError(
                "fields names the learner's log-probs, but --model gives those. Remove one of them."
            )


@contextlib.contextmanager
def _with_learner(options: Options, path: Path) -> Iterator[tuple[Path, Tokenizer | None]]:
    """The file, or a copy of it that the model has scored."""
    if not (options.model or options.adapter):
        yield path, None
        return
    source = options.origin()
    tokenizer = Tokenizer.load(source.files)
    config = read_config(source.base)
    rows = list(unscored_rows(path, options.fields, tokenizer, config))
    model = options.load_frozen(source)
    say(f"The learner is {source.name} in {model.recipe.name}.")
    with tempfile.TemporaryDirectory() as folder:
        write_scored(scored := Path(folder, f"{path.stem}.jsonl"), rows, model, options.temperature)
        yield scored, tokenizer


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "diagnose", arguments)
    if options.file is None:
        raise UsageError("no file is named. Run `fp4rl diagnose FILE`.")
    check_writable("json", options.json, [str(rollouts_file(options.file))])
    check_page("report", options.report)
    tokenizer = Tokenizer.load(find_model(options.tokenizer, weights=False)) if options.tokenizer else None
    with _with_learner(options, rollouts_file(options.file)) as (path, of_model):
        _show(diagnose(path, options.fields, options.precision), options, tokenizer or of_model)


def _show(diagnosis: Diagnosis, options: Options, tokenizer: Tokenizer | None) -> None:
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
