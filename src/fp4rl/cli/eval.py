"""fp4rl eval"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp4rl.cli.inherited import require_no_code, settings_of_run, without_shorter_limit
from fp4rl.cli.options import (
    ConfigFlag,
    JsonFlag,
    fields_for,
    file_settings,
    parse,
    peek,
    typed_names,
    write_json,
)
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import progress_bar, say, show_table, with_interval
from fp4rl.errors import require_setting
from fp4rl.evaluation import EvalConfig, Suite, mean_across_sets
from fp4rl.policy import banner
from fp4rl.runs.folder import json_line
from fp4rl.tasks.data.fingerprints import set_names
from fp4rl.tasks.prompts import describe_prompts
from fp4rl.tasks.rewards.built_in import NO_REWARD
from fp4rl.tasks.rewards.settings import RewardSettings

_COUNTS = ("correct", "wrong", "missing", "truncated", "timeout")
_PROMPTING = ("system_prompt", "instruction", "last_number", "chat_template", "template_options")
_INHERITED = (*_PROMPTING, "max_new_tokens", *(field.name for field in dataclasses.fields(RewardSettings)))


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, ConfigFlag, EvalConfig):
    """Measure accuracy on sets of problems, under any recipe."""

    responses: str | None = None
    """Write each response, with its extracted answer and verdict, to this new JSONL file."""
    trust_run_code: bool = False
    """Run the rewards, tools and environment that the model's run names. They are Python code."""


def _line(name: str, summary: dict[str, Any]) -> list[object]:
    if "reward" in summary:
        mean = with_interval(summary["reward"], summary["reward_interval"], ".3f")
        return [name, summary.get("problems", ""), mean, summary.get("truncated", "")]
    shares = [
        with_interval(summary[key], summary[f"{key}_interval"], ".1%") for key in ("accuracy", "pass_at_k")
    ]
    return [name, summary.get("problems", ""), *shares, *(summary.get(count, "") for count in _COUNTS)]


def _options(arguments: Sequence[str]) -> Options:
    stated = file_settings(EvalConfig, arguments)
    model, adapter, grader = (
        peek(arguments, f"--{name}")[0] or stated.get(name) for name in ("model", "adapter", "grader")
    )
    inherited = settings_of_run(adapter, _INHERITED) or settings_of_run(model, _INHERITED)
    inherited = without_shorter_limit(inherited, Options.max_new_tokens)
    # The built-in rewards follow the data, and weights belong to their rewards.
    given = {*stated, *typed_names(arguments)}
    has_own = grader or "reward" in given
    if has_own or inherited.get("reward") in (
        NO_REWARD,
        "gym",
        None if inherited.get("environment") else "math",
    ):
        inherited = {
            name: value for name, value in inherited.items() if name not in ("reward", "reward_weights")
        }
    options = parse(Options, "eval", arguments, inherited | stated)
    if not options.trust_run_code:
        require_no_code({name: value for name, value in inherited.items() if name not in given})
    taken = {
        name: value
        for name, value in inherited.items()
        if getattr(options, name) == value != getattr(Options, name)
    }
    if taken:
        say(
            f"As in the run, unless a flag says otherwise: {', '.join(f'{k} {v!r}' for k, v in taken.items())}"
        )
    return options


def main(arguments: Sequence[str]) -> None:
    options = _options(arguments)
    check_writable(options, "json", "responses")
    is_new = not (options.responses and Path(options.responses).exists())
    require_setting(options, "responses", is_new, "be a new file")
    suite = Suite(fields_for(EvalConfig, options), say)
    say(banner.describe_backend(suite.model), *banner.describe_model(suite.model))
    say(*suite.task.describe(), *describe_prompts(suite.prompts[options.data[0]], suite.tokenizer, options))
    sets = {}
    names = set_names(options.data)
    with progress_bar() as bar:
        task = bar.add_task("Sampling", total=suite.responses)
        for source, evaluation in suite.run(lambda ended: bar.advance(task, ended)):
            sets[name := names[source]] = evaluation.summary()
            if options.responses:
                with Path(options.responses).open("a", encoding="utf-8") as file:
                    file.writelines(json_line({"data": name} | row) for row in evaluation.rows())
    mean = mean_across_sets(list(sets.values()))
    write_json(
        options.json, {"model": options.model, "recipe": suite.model.recipe.name, "sets": sets, "mean": mean}
    )
    graded = ["Accuracy", f"pass@{options.samples}", *map(str.capitalize, _COUNTS)]
    lines = [_line(name, summary) for name, summary in sets.items()]
    if len(sets) > 1:
        lines.append(_line("Mean", mean))
    samples = "One sample" if options.samples == 1 else f"{options.samples} samples"
    show_table(
        ["Set", "Problems", *(["Mean reward", "Truncated"] if "reward" in mean else graded)],
        lines,
        f"{samples} a problem at temperature {options.temperature:g}, with 95% intervals over problems",
    )
