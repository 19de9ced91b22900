import contextlib
import math

import pytest

from fp4rl.dialogues.runner import Dialogues
from fp4rl.errors import UsageError
from fp4rl.sampler import Request, Sampling
from fp4rl.tasks import PromptSettings
from fp4rl.tasks.prompts import load_prompts
from fp4rl.tasks.rewards.settings import RewardSettings
from fp4rl.tasks.task import Task
from tests.dialogues.test_dialogues import TOKENIZER, Actor, call, results
from tests.support.commands import write_rows


class Counter:
    def reset(self, start, **row):
        self.count = start
        return "Count."

    def count_up(self) -> int:
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count


class Echo:
    def reset(self, **row):
        return "Speak."

    def respond(self, text):
        return "Again." if text == "Hi." else None


MIXED = {"counter": Counter, "echo": Echo}
ROWS = [{"environment": "counter", "start": 4}, {"environment": "echo"}]


def mixed(**settings):
    return contextlib.closing(Task(RewardSettings(environment=MIXED, **settings), lambda _: None))


def test_each_row_plays_in_the_environment_that_it_names(tmp_path):
    settings = PromptSettings()
    with mixed(reward="none") as task:
        data = task.load(settings, str(write_rows(tmp_path / "a.jsonl", ROWS)))
        prompts = load_prompts(data, TOKENIZER, settings, 10_000, print, False, task.schemas)
        requests = [Request(prompt.ids, stream) for stream, prompt in enumerate(prompts)]
        actor = Actor([[call("count_up"), "."], ["Hi.", "Bye."]])
        played = Dialogues(task, TOKENIZER, settings, 10_000).play(actor, prompts, requests, Sampling(1))
        counted, echoed = task.reward([each.attempt for each in played], 0, 0).values
    shown = TOKENIZER.decode([each.response.prompt_ids for each in played], True)
    assert ["count_up" in text for text in shown] == [True, False]
    assert results(played[0]) == ["5"]
    assert [turn["content"] for turn in played[1].attempt.turns] == ["Hi.", "Again.", "Bye."]
    assert counted == 5 and math.isnan(echoed)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"environment": "shop"}, "one of counter, echo, but .* 'shop'"),
        ({"environment": "counter"}, "needs start"),
    ],
)
def test_a_row_that_fits_no_environment_is_refused(tmp_path, row, message):
    with mixed(reward="none") as task, pytest.raises(UsageError, match=message):
        task.load(PromptSettings(), str(write_rows(tmp_path / "a.jsonl", [row])))


def test_no_environment_is_left_without_a_reward_by_default():
    with pytest.raises(UsageError, match="echo has no get_reward"):
        mixed()
