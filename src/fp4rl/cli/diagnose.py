"""fp4rl diagnose"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from fp4rl.chat import Tokenizer
from fp4rl.cli.options import JsonFlag, parse, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.report import check_page, write_page
from fp4rl.cli.terminal import say, show_table
from fp4rl.diagnostics.diagnosis import Diagnosis, diagnose, statistics_table
from fp4rl.diagnostics.findings import Precision
from fp4rl.diagnostics.logprob_files import rollouts_file
from fp4rl.diagnostics.report import diagnosis_page
from fp4rl.diagnostics.scoring import score_as_trained_and_served, unscored_rows
from fp4rl.errors import UsageError, require_setting
from fp4rl.models import ModelConfig, Source, find_model, locate, read_config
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
    export: str | None = None
    """The export of --model that the sampler serves. Only it has W4A4's static scales, or a merge's rounding."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_setting(self, "temperature", 0 < self.temperature < float("inf"), "be positive")
        if not (self.model or self.adapter):
            for field in ("temperature", "export", *ModelSettings.__annotations__):
                require_setting(
                    self, field, getattr(self, field) == getattr(Options, field), "come with --model"
                )
        elif any(pair.startswith("learner") for pair in self.fields):
            raise UsageError(
                "fields names the learner's log-probs, but --model gives those. Remove one of them."
            )


def _export(options: Options, config: ModelConfig) -> Source | None:
    if options.export is None:
        return None
    export = locate(options.export)
    has_same_tokens = read_config(export.base).vocabulary == config.vocabulary
    require_setting(options, "export", has_same_tokens, "be an export of --model: its vocabulary differs")
    return export


def _diagnose_with_model(options: Options, path: Path, shown_with: Tokenizer | None) -> None:
    source = options.origin()
    tokenizer = source.load_tokenizer()
    config = read_config(source.base)
    export = _export(options, config)
    rows = list(unscored_rows(path, options.fields, tokenizer, config))
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, f"{path.stem}.jsonl")
        scored = score_as_trained_and_served(out, rows, options, options.temperature, export)
        say(f"The learner is {source.name} in {scored.recipe.name}.")
        diagnosis = diagnose(scored.path, options.fields, options.precision, scored.rescored)
        _show(diagnosis, options, shown_with or tokenizer)
    is_explained = any(finding["kind"] == "export" for finding in diagnosis.result["findings"])
    may_be_static = scored.recipe.activation.format == "nvfp4" and export is None
    if may_be_static and diagnosis.result["gap_max_abs"] and not is_explained:
        say(
            "On Blackwell, an export computes W4A4 with static scales. To test that too, add --export FOLDER."
        )


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "diagnose", arguments)
    if options.file is None:
        raise UsageError("no file is named. Run `fp4rl diagnose FILE`.")
    check_writable(options, "json")
    check_page(options, "report")
    tokenizer = Tokenizer.load(find_model(options.tokenizer, weights=False)) if options.tokenizer else None
    path = rollouts_file(options.file)
    if options.model or options.adapter:
        _diagnose_with_model(options, path, tokenizer)
    else:
        _show(diagnose(path, options.fields, options.precision), options, tokenizer)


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
