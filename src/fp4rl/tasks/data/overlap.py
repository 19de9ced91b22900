"""Problems that two sets share."""

import re
from collections import Counter
from typing import NamedTuple

from fp4rl.tasks.data.loading import DataSet
from fp4rl.tasks.data.shards import RowNumber
from fp4rl.tasks.grading.grader import same_label

# A paragraph in this share of a set's prompts, and in this many, is its template and no part of a problem.
_TEMPLATE_SHARE = 0.5
_TEMPLATE_COUNT = 3


class Overlap(NamedTuple):
    row: RowNumber
    other_row: RowNumber
    same_label: bool


def _normalized_prompts(data: DataSet) -> list[str]:
    paragraphs = [problem.messages[-1]["content"].strip().split("\n\n") for problem in data.problems]
    counts = Counter(paragraph for parts in paragraphs for paragraph in set(parts))
    most = max(_TEMPLATE_SHARE * len(paragraphs), _TEMPLATE_COUNT - 1)
    texts = ("".join(part for part in parts if counts[part] <= most) for parts in paragraphs)
    return [re.sub(r"[\W_]", "", text.lower()) for text in texts]


def find_overlap(data: DataSet, other: DataSet) -> list[Overlap]:
    """Equal prompts, comparing letters and digits alone. It misses rewordings, and ignores a changed sign."""
    first: dict[str, tuple[RowNumber, str]] = {}
    for text, row, problem in zip(_normalized_prompts(data), data.first_rows, data.problems, strict=True):
        if text:
            first.setdefault(text, (row, problem.label))
    overlaps = []
    for text, other_row, problem in zip(
        _normalized_prompts(other), other.first_rows, other.problems, strict=True
    ):
        if text in first:
            row, label = first[text]
            overlaps.append(Overlap(row, other_row, same_label(label, problem.label)))
    return overlaps
