"""Tools and environments, as a user would write them."""

import asyncio
import os
import random
import signal
import subprocess
import time
from pathlib import Path


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    time.sleep(float(os.environ.get("MOST_DELAY", 0)) * random.SystemRandom().random())
    return a + b


def untyped_helper(x):
    return x


def uses_the_tool(completions: list, label: list) -> list[float]:
    return [
        float(any(turn["role"] == "tool" and turn["content"] == right for turn in turns))
        for turns, right in zip(completions, label, strict=True)
    ]


class Unruly:
    def reset(self, **row):
        self.count = 0

    def get_reward(self):
        return self.count

    def count_up(self) -> int:
        self.count += 1
        return self.count

    async def later(self, seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "awake"

    def fail(self) -> str:
        raise KeyError("no such city")

    def leave(self) -> str:
        raise SystemExit(3)

    def power(self) -> int:
        return 9**9 ** (9 + self.count)

    def flood(self) -> str:
        return "\ud800 and more " * 100_000

    def crash(self) -> str:
        os.kill(os.getpid(), signal.SIGKILL)

    def freeze(self, file: str) -> str:
        Path(file).write_text(str(subprocess.Popen(["sleep", "60"]).pid))
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        time.sleep(60)

    def wait_for(self, file: str) -> str:
        while not Path(file).exists():
            time.sleep(0.01)
        return "seen"

    def touch(self, file: str) -> str:
        Path(file).touch()
        return "done"


class Game:
    """Its secret is drawn at random, its dialogues differ in length, and it answers in any order."""

    def reset(self, **row):
        self.secret, self.heard = random.randrange(10), []
        return f" Not {self.secret}."

    def respond(self, text):
        time.sleep(float(os.environ.get("MOST_DELAY", 0)) * random.SystemRandom().random())
        if os.environ.get("BROKEN_FILE") and Path(os.environ["BROKEN_FILE"]).exists():
            raise OSError("the server is down")
        self.heard.append(text)
        return None if sum(map(ord, text)) % 4 == 0 else f"What is {len(self.heard)} + {self.secret}?"

    def get_reward(self):
        return sum(map(ord, "".join(self.heard))) % 7


def turns_heard(completions, **columns):
    return [len(game.heard) for game in columns["environments"]]
