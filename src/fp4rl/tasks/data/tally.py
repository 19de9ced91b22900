"""Counting the rows that were skipped or changed, to tell the user once for each kind."""

import re
from collections import Counter
from typing import Any

from fp4rl.tasks.data.cells import present
from fp4rl.tasks.data.columns import Columns, LabelError, Reading
from fp4rl.tasks.grading.labels import is_placeholder

_MOST_BLANK_SHARE = 0.1
_NOTICES = {
    "blank": "Skipped {count} with a blank label, the first being row {row}.",
    "placeholder": "Skipped {count} whose label is no answer, the first being {label!r} in row {row}.",
    "solved": "Removed the assistant's last turn from {count}, the first being row {row}: it is the solution.",
    "prefill": "The model continues the assistant's last turn in {count}, the first being row {row}.",
    "bracketed": "A number in brackets is read as positive in {count}, the first being {label!r} in row {row}. "
    "If a spreadsheet meant a negative one, write it with a minus sign.",
}


class Tally:
    def __init__(self, source: str, columns: Columns, is_graded: bool) -> None:
        self.source, self.columns, self.is_graded = source, columns, is_graded
        self.rows, self._counts = 0, Counter[str]()
        self._firsts: dict[str, dict[str, Any]] = {}
        self._unseen: dict[tuple[str, ...], None] = {}
        self._no_label = ""

    @property
    def skipped(self) -> int:
        return self._counts["blank"] + self._counts["placeholder"]

    def keeps(self, number: int, row: dict[str, Any], reading: Reading) -> bool:
        label, self.rows = reading.problem.label, self.rows + 1
        self._unseen[reading.unseen] = None
        is_skipped = self.is_graded and (not label or is_placeholder(label))
        if is_skipped:
            kinds = {"placeholder" if label else "blank": True}
            if not label and not self._counts["blank"] and not present(row, self.columns.label_names):
                self._no_label = self.columns.no_label(row)
        else:
            is_bracketed = self.is_graded and bool(re.fullmatch(r"\(\$?[\d.]+\)", label))
            kinds = {
                "solved": reading.had_solution_turn,
                "prefill": bool(reading.problem.prefill),
                "bracketed": is_bracketed,
            }
        for kind in filter(kinds.get, kinds):
            self._counts[kind] += 1
            self._firsts.setdefault(kind, {"row": number, "label": label})
        return not is_skipped

    def notices(self) -> list[str]:
        """Refuses a file with too many unusable labels."""
        blank = self._counts["blank"]
        if blank > _MOST_BLANK_SHARE * self.rows:
            fault = (
                self._no_label
                or "it has no label. Fill those in, remove their rows, or give your own --reward"
            )
            raise LabelError(
                f"{self.source}, row {self._firsts['blank']['row']}: {fault}. The label is blank in {blank:,} of "
                f"{self.rows:,} rows, and at most a tenth are skipped."
            )
        lines = [
            f"{self.source}: "
            + _NOTICES[kind].format(count=f"{count:,} row{'s' * (count > 1)}", **self._firsts[kind])
            for kind, count in self._counts.items()
        ]
        if self.rows and self.skipped == self.rows:
            raise LabelError(f"{' '.join(lines)} That leaves no problem to grade.")
        unseen = ", ".join(dict.fromkeys(name for names in self._unseen for name in names))
        return lines + [f"{self.source}: The model never sees these columns: {unseen:.400}."] * bool(unseen)
