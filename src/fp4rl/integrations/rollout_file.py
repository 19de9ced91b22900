"""The file of log-probs that `fp4rl diagnose` reads, written from another trainer."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fp4rl.objectives import Tokens
from fp4rl.runs.folder import ROLLOUTS, json_line


def logprob_row(tokens: Tokens, row: int) -> dict[str, Any]:
    kept = tokens.mask[row]
    return {
        "sampler_logprobs": tokens.sampler_logprobs[row][kept].tolist(),
        "learner_logprobs": tokens.old_logprobs[row][kept].tolist(),
        "advantage": float(tokens.advantages[row, 0]),
    }


def append_rollouts(folder: Path, rank: int, rows: Iterable[Mapping[str, Any]]) -> None:
    """Each rank has its own file, since ranks may not share a disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / (f"rank{rank}-{ROLLOUTS}" if rank else ROLLOUTS)).open("a", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))
