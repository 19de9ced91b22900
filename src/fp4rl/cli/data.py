"""fp4rl data"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tyro

from fp4rl.cli.options import JsonFlag, parse, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import say, show_table
from fp4rl.errors import UsageError
from fp4rl.tasks import DataSet, PromptSettings, load_data
from fp4rl.tasks.data.columns import LabelError
from fp4rl.tasks.data.overlap import find_overlap
from fp4rl.tasks.data.sources import listed
from fp4rl.tasks.prompts import USUAL_TURN_TOKENS, encoded_prompts, is_templated, templated_notice
from fp4rl.tasks.rewards.built_in import GRADERS
from fp4rl.tasks.rewards.weighted_sum import reward_names

_MOST_LISTED, _MOST_COUNTED_TOKENS = 20, 1 << 18


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, PromptSettings):
    """Count a file's problems, duplicates and conflicting labels, and show a prompt. Rows count from 1."""

    files: tyro.conf.Positional[tuple[str, ...]] = ()
    """Files, folders or quoted patterns of shards. Several are pooled, as in train."""
    against: tuple[str, ...] = ()
    """Evaluation sets to look for in the file."""
    model: str | None = None
    """Show the prompt through this model's chat template, and count tokens."""
    reward: str | tuple[str, ...] = "math"
    """Read the file as train would with this reward. It is not run."""


def _show_first(headers: Sequence[str], rows: Sequence[Sequence[object]], title: str) -> None:
    if rows:
        more = f" (the first {_MOST_LISTED}; --json has all)" if len(rows) > _MOST_LISTED else ""
        show_table(headers, rows[:_MOST_LISTED], title + more)


def _loaded(options: Options) -> DataSet:
    """As train would read it. Labels that train would refuse are still counted."""
    names = reward_names(options.reward)
    is_graded = any(name in GRADERS for name in names)
    has_own_reward = any(":" in name for name in names)
    try:
        data = options.load(options.files, is_graded, lambda _: None, has_own_reward)
    except LabelError as error:
        say(f"The built-in graders would refuse this file: {error}")
        data = options.load(options.files, False, lambda _: None, has_own_reward)
    say(*data.notices)
    return data


def _as_seen(options: Options, data: DataSet) -> dict[str, Any]:
    for_math = any(name in GRADERS for name in reward_names(options.reward))
    first = data.problems[0]
    tokenizer = None
    if options.model:
        from fp4rl.models import locate

        tokenizer = locate(options.model, weights=False).load_tokenizer()
    turn_tokens = USUAL_TURN_TOKENS if tokenizer is None else tokenizer.turn_tokens
    if count := sum(is_templated(problem, turn_tokens) for problem in data.problems):
        say(templated_notice(count))
    if tokenizer is None:
        turns = first.messages if is_templated(first, turn_tokens) else options.messages(first, for_math)
        parts = replace(first, messages=turns).key
        return {"first_prompt": "\n".join(f"[{role}] {text}" for role, text in parts)}
    lengths = []
    shown = ""
    for prompt, length in encoded_prompts(data, tokenizer, options, _MOST_COUNTED_TOKENS, for_math):
        lengths.append(length)
        shown = shown or tokenizer.decode([prompt.ids], special_tokens=True)[0]
    if max(lengths) > _MOST_COUNTED_TOKENS:
        say("The longest prompt was not counted to its end.")
    return {
        "first_prompt": shown,
        "median_prompt_tokens": sorted(lengths)[len(lengths) // 2],
        "longest_prompt_tokens": max(lengths),
    }


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "data", arguments)
    if not options.files:
        raise UsageError("no file is named. Run `fp4rl data FILE`.")
    check_writable(options, "json")
    data = _loaded(options)
    overlap = {name: find_overlap(data, load_data(name, needs_labels=False)) for name in options.against}
    seen = _as_seen(options, data)
    prompt = seen.pop("first_prompt")
    counts = {
        "rows": data.rows,
        "problems": len(data.problems),
        "duplicates": data.duplicates,
        "conflicting_labels": len(data.conflicts),
        "without_label": data.skipped + sum(not problem.label for problem in data.problems),
    } | seen
    show_table(
        ["", "Count"],
        [(name.replace("_", " "), f"{n:,}") for name, n in counts.items()],
        listed(options.files),
    )
    conflicts = [(", ".join(map(str, rows.values())), " | ".join(rows)) for rows in data.conflicts]
    _show_first(["Rows", "Labels"], conflicts, "Prompts with conflicting labels. Each keeps its first")
    for name, shared in overlap.items():
        say(f"{len(shared)} problems of {name} are also here. Rewordings are not found.")
        _show_first(["Row here", "Row there", "Same label"], shared, name)
    say(f"The first prompt, with the label {data.problems[0].label!r}:", prompt)
    details = {name: [entry._asdict() for entry in shared] for name, shared in overlap.items()}
    write_json(
        options.json,
        counts
        | {"conflicts": data.conflicts, "overlap": details, "first_prompt": prompt, "notices": data.notices},
    )
