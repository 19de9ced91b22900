"""Problems that two sets share."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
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


def _continuations(beginnings: Sequence[str], texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The index of a beginning, and of each text that equals it or goes on from it."""
    # Sorted, all texts with one beginning are neighbours.
    ordered = sorted((text, index) for index, text in enumerate(texts) if text)
    for index, beginning in enumerate(beginnings):
        may_go_on = len(beginning) >= _OPENING_CHARACTERS
        for place in range(bisect_left(ordered, (beginning,)), len(ordered)):
            text, text_index = ordered[place]
            if not (text.startswith(beginning) if may_go_on else text == beginning):
                break
            yield index, text_index


def find_overlap(data: DataSet, other: DataSet) -> list[Overlap]:
    """Prompts that are equal, or of which one goes on from the other, as where a set adds the form of the answer.

    It compares letters and digits alone. So it misses rewordings, and ignores a changed sign.
    """
    texts, other_texts = _normalized_prompts(data), _normalized_prompts(other)
    matches: dict[int, list[int]] = defaultdict(list)
    for index, other_index in _continuations(texts, other_texts):
        matches[other_index].append(index)
    for other_index, index in _continuations(other_texts, texts):
        matches[other_index].append(index)
    overlaps = []
    for other_index, indices in sorted(matches.items()):
        _, nearest = min((abs(len(texts[index]) - len(other_texts[other_index])), index) for index in indices)
        is_same = same_label(data.problems[nearest].label, other.problems[other_index].label)
        overlaps.append(Overlap(data.first_rows[nearest], other.first_rows[other_index], is_same))
    return overlaps
