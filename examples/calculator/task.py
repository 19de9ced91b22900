"""Word problems whose numbers are too large for a small model, and a calculator for it.

Run this file to write the data.
"""

import json
import operator
import random
import re
import sys
from pathlib import Path
from typing import Any

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# The demonstrations have each operation's first story alone.
STORIES = {
    "+": (
        "A shop has {a} {things} and gets {b} more. How many has it now?",
        "One box holds {a} {things} and another {b}. How many do both hold?",
        "There are {a} red {things} and {b} blue ones. How many is that together?",
    ),
    "-": (
        "A shop has {a} {things} and sells {b}. How many are left?",
        "Of {a} {things}, {b} are lost. How many remain?",
        "A school owns {a} {things} and gives {b} away. How many does it keep?",
    ),
    "*": (
        "There are {a} boxes with {b} {things} in each. How many are there?",
        "A factory makes {a} {things} a day for {b} days. How many does it make?",
        "Each of {a} pupils brings {b} {things}. How many do they bring?",
    ),
}
THINGS = {"train": ("pens", "cups", "books", "nails"), "test": ("lamps", "coins", "hats")}


def calculator(expression: str) -> int:
    """Adds, subtracts or multiplies two numbers."""
    if not (found := re.fullmatch(r"\s*(\d{1,20})\s*([-+*])\s*(\d{1,20})\s*", expression)):
        raise ValueError("Write two whole numbers with +, - or * between them.")
    return OPERATIONS[found[2]](int(found[1]), int(found[3]))


def _story(chance: random.Random, split: str, stories: slice) -> tuple[str, str]:
    """With the expression that solves it."""
    a, sign, b = chance.randrange(100, 1000), chance.choice("+-*"), chance.randrange(11, 100)
    story = chance.choice(STORIES[sign][stories]).format(a=a, b=b, things=chance.choice(THINGS[split]))
    return story, f"{a} {sign} {b}"


def _problem(chance: random.Random, split: str) -> dict[str, Any]:
    story, expression = _story(chance, split, slice(1, None))
    return {"question": story, "answer": calculator(expression)}


def _demonstration(chance: random.Random) -> dict[str, Any]:
    story, expression = _story(chance, "train", slice(1))
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    parameters = {
        "type": "object",
        "properties": {"expression": {"type": "string"}},
        "required": ["expression"],
    }
    schema = {
        "name": "calculator",
        "description": calculator.__doc__,
        "parameters": parameters,
        "return": {"type": "integer"},
    }
    messages = [
        {"role": "user", "content": story},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": str(calculator(expression))},
        {"role": "assistant", "content": f"It is {calculator(expression)}."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": schema}]}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    files = {
        "demonstrations": [_demonstration(chance) for _ in range(200)],
        "train": [_problem(chance, "train") for _ in range(1000)],
        "test": [_problem(chance, "test") for _ in range(100)],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
