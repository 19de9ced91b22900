"""fp4rl data"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tyro

from fp4rl.cli.options import JsonFlag, check_writable, parse, write_json
from fp4rl.cli.terminal import say, show_table
from fp4rl.errors import UsageError
from fp4rl.tasks import DataSet, PromptSettings, load_data
from fp4rl.tasks.overlap import find_overlap

_MOST_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class Options(JsonFlag, PromptSettings):
    """Count a file's problems, duplicates and conflicting labels, and show a prompt. Rows count from 1."""

    file: tyro.conf.Positional[str | None] = None
    against: tuple[str, ...] = ()
    """Evaluation sets to look for in the file."""
    model: str | None = None
    """Show the prompt through this model's chat template, and count tokens."""


def _listed(headers: Sequence[str], rows: Sequence[Sequence[object]], title: str) -> None:
    if rows:
        more = f" (the first {_MOST_LISTED}; --json has all)" if len(rows) > _MOST_LISTED else ""
        show_table(headers, rows[:_MOST_LISTED], title + more)


def _as_seen(options: Options, data: DataSet) -> dict[str, Any]:
    conversations = [options.messages(problem) for problem in data.problems]
    if options.model is None:
        return {"first_prompt": "\n".join(f"[{turn['role']}] {turn['content']}" for turn in conversations[0])}
    from fp4rl.models import Tokenizer, locate

    tokenizer = Tokenizer.load(locate(options.model, weights=False).files)
    prompts = tokenizer.encode_prompts(
        conversations, options.chat_template, options.parsed_template_options()
    )
    lengths = sorted(map(len, prompts))
    return {
        "first_prompt": tokenizer.decode(prompts[:1], special_tokens=True)[0],
        "median_prompt_tokens": lengths[len(lengths) // 2],
        "longest_prompt_tokens": lengths[-1],
    }


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "data", arguments)
    if options.file is None:
        raise UsageError("no file is named. Run `fp4rl data FILE`.")
    check_writable("json", options.json, [options.file, *options.against])
    data = options.load(options.file, needs_labels=False, notify=lambda _: None)
    overlap = {name: find_overlap(data, load_data(name, needs_labels=False)) for name in options.against}
    seen = _as_seen(options, data)
    prompt = seen.pop("first_prompt")
    counts = {
        "rows": data.rows,
        "problems": len(data.problems),
        "duplicates": data.rows - len(data.problems),
        "conflicting_labels": len(data.conflicts),
        "without_label": sum(not problem.label for problem in data.problems),
    } | seen
    show_table(
        ["", "Count"], [(name.replace("_", " "), f"{n:,}") for name, n in counts.items()], options.file
    )
    conflicts = [(", ".join(map(str, rows.values())), " | ".join(rows)) for rows in data.conflicts]
    _listed(["Rows", "Labels"], conflicts, "Prompts with conflicting labels. Each keeps its first")
    for name, shared in overlap.items():
        say(f"{len(shared)} problems of {name} are also here. Rewordings are not found.")
        _listed(["Row here", "Row there", "Same label"], shared, name)
    say(f"The first prompt, with the label {data.problems[0].label!r}:", prompt)
    details = {name: [entry._asdict() for entry in shared] for name, shared in overlap.items()}
    write_json(
        options.json, counts | {"conflicts": data.conflicts, "overlap": details, "first_prompt": prompt}
    )
