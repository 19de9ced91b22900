"""Problems that two sets share."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from fp4rl.tasks.data.loading import DataSet
from fp4rl.tasks.data.shards import RowNumber
from fp4rl.tasks.grading.grader import same_label

# A paragraph in this share of a set's prompts, and in this many, is its template and no part of a problem.
_TEMPLATE_SHARE = 0.5
_TEMPLATE_COUNT = 3
# A shorter prompt, such as "What is 1 + 2?", begins unrelated ones by chance.
_OPENING_CHARACTERS = 40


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
    """Prompts that are equal, or of which one goes on from the other, as where a set adds the form of the answer.

    It compares letters and digits alone. So it misses rewordings, and ignores a changed sign.
    """
    by_opening: dict[str, list[tuple[str, RowNumber, str]]] = defaultdict(list)
    for text, row, problem in zip(_normalized_prompts(data), data.first_rows, data.problems, strict=True):
        if text:
            by_opening[text[:_OPENING_CHARACTERS]].append((text, row, problem.label))
    overlaps = []
    for other_text, other_row, problem in zip(
        _normalized_prompts(other), other.first_rows, other.problems, strict=True
    ):
        matches = [
            (text, row, label)
            for text, row, label in by_opening.get(other_text[:_OPENING_CHARACTERS], ())
            if text.startswith(other_text) or other_text.startswith(text)
        ]
        if matches:
            _, row, label = min(matches, key=lambda match: abs(len(match[0]) - len(other_text)))
            overlaps.append(Overlap(row, other_row, same_label(label, problem.label)))
    return overlaps
