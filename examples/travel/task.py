"""Reading a short story, with one reward for the right place and one for answering in a word.

Run this file to write the data.
"""

import json
import random
import re
import sys
from pathlib import Path

CITIES = {
    "train": "Paris Rome Berlin Madrid Tokyo Cairo Boston Dublin Vienna Sydney Moscow Athens Chicago Delhi",
    "test": "London Lisbon Oslo Toronto Prague Seoul Denver Warsaw Munich Houston",
}
STORIES = (
    "A train went from {start} to {end}.",
    "A parcel reached {end} after leaving {start}.",
    "A band left {start} on Monday and came to {end} on Friday.",
    "A flight to {end} took off in {start}.",
)
QUESTIONS = {"start": "Where did the journey start?", "end": "Where did the journey end?"}


def right_place(completions: list[str], answer: list[str], other: list[str]) -> list[float]:
    """Naming both places earns nothing."""
    return [
        float(right in text and wrong not in text)
        for text, right, wrong in zip(completions, answer, other, strict=True)
    ]


def one_word(completions: list[str]) -> list[float]:
    return [1 / len(words) if (words := re.findall(r"\w+", text)) else 0.0 for text in completions]


def _row(chance: random.Random, cities: list[str]) -> dict[str, str]:
    places = dict(zip(QUESTIONS, chance.sample(cities, 2), strict=True))
    asked, other = chance.sample(list(QUESTIONS), 2)
    prompt = f"{chance.choice(STORIES).format(**places)} {QUESTIONS[asked]} Answer in one word."
    return {"prompt": prompt, "answer": places[asked], "other": places[other]}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 1000), ("test", 100)):
        chance, rows = random.Random(split), {}
        while len(rows) < count:
            rows[json.dumps(_row(chance, CITIES[split].split()))] = None
        (folder / f"{split}.jsonl").write_text("\n".join(rows) + "\n")
