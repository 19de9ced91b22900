"""Sample conversations from the start, the middle and the end of a run."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from fp4rl.diagnostics.report.excerpts import tokenizer_beside
from fp4rl.diagnostics.report.logged_run import LoggedRun
from fp4rl.errors import UsageError
from fp4rl.runs.folder import ROLLOUTS, SAMPLES

_MOST_CHARACTERS = 4000

Row = dict[str, Any]


def _shortened(text: str) -> str:
    """Both ends stay, since an answer comes last."""
    half = _MOST_CHARACTERS // 2
    over = len(text) - _MOST_CHARACTERS
    return f"{text[:half]}\n[… {over:,} characters left out …]\n{text[-half:]}" if over > 100 else text


def _message(message: Row) -> Row:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return {
        "role": message["role"],
        "name": message.get("name"),
        "text": _shortened(message.get("content") or ""),
        "calls": [
            _shortened(f"{c['name']}({json.dumps(c['arguments'], ensure_ascii=False)})") for c in calls
        ],
    }


def _response(row: Row) -> Row:
    def written(reward: float | None) -> str:
        return "none" if reward is None else f"{reward:.4g}"

    return {
        "reward": written(row["reward"]),
        "parts": ", ".join(f"{name} {written(part)}" for name, part in (row.get("rewards") or {}).items()),
        "finished": row["finished"],
        "messages": list(map(_message, row["completion"])),
    }


def _nearest_steps(rows: Iterable[Row], run: LoggedRun) -> list[list[Row]]:
    """The rows of up to three steps. A log may start late, if its run was resumed by a newer version."""
    wanted = [run.rows[place]["step"] for place in (0, (len(run.rows) - 1) // 2, -1)]
    kept: dict[int, list[Row]] = {}
    for step, of_step in itertools.groupby(rows, lambda row: row["step"]):
        kept[step] = list(of_step)
        nearest = {min((abs(found - target), found) for found in kept)[1] for target in wanted}
        kept = {found: kept[found] for found in sorted(nearest)}
    return list(kept.values())


def _best_and_worst(rollouts: list[Row]) -> list[Row]:
    """Of the first group whose rewards differ, or else one response."""
    for _, group in itertools.groupby(rollouts, lambda row: row["prompt_ids"]):
        ranked = sorted((row for row in group if row["reward"] is not None), key=lambda row: -row["reward"])
        if ranked and ranked[0]["reward"] > ranked[-1]["reward"]:
            return [ranked[0], ranked[-1]]
    return rollouts[:1]


def _from_rollouts(run: LoggedRun) -> Iterator[list[Row]]:
    """Older runs have no samples. Their prompts are stored as ids alone."""
    steps = _nearest_steps(run.folder.rows(ROLLOUTS), run)
    tokenizer = tokenizer_beside(run.folder.path / ROLLOUTS) if steps else None
    for rows in map(_best_and_worst, steps):
        ids = rows[0]["prompt_ids"]
        text = tokenizer.decode([ids], True)[0] if tokenizer else "[The run's tokenizer was not found.]"
        prompt = [{"role": "prompt", "content": text}]
        yield [
            row | {"prompt": prompt, "completion": [{"role": "assistant", "content": row["text"]}]}
            for row in rows
        ]


def conversations(run: LoggedRun) -> Row:
    """A damaged log is named on the page, and does not cost the reader the curves."""
    try:
        steps = [
            {
                "step": rows[0]["step"],
                "prompt": list(map(_message, rows[0]["prompt"])),
                "responses": list(map(_response, rows)),
            }
            for rows in _nearest_steps(run.folder.rows(SAMPLES), run) or _from_rollouts(run)
        ]
    except UsageError as error:
        return {"run": run, "note": str(error)}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        return {"run": run, "note": f"A row of its {SAMPLES} or {ROLLOUTS} is damaged: {error!r}"}
    return {"run": run, "steps": steps, "note": "" if steps else f"It has no {SAMPLES} and no {ROLLOUTS}."}
