import math

import pytest

from fp4rl.errors import UsageError
from fp4rl.tasks import Problem, RewardError, RewardSum
from fp4rl.tasks.rewards.attempts import Attempt
from fp4rl.tasks.rewards.functions import FunctionReward

CHAT = [{"role": "user", "content": "Hi"}]
ATTEMPTS = [
    Attempt(Problem(CHAT, "1", columns={"level": 3}, is_chat=is_chat), "text", [4, 5], True)
    for is_chat in (False, True)
]


def test_a_function_gets_trls_arguments():
    seen = {}

    async def reward(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        seen.update(
            prompts=prompts,
            completions=completions,
            ids=completion_ids,
            step=trainer_state.global_step,
            **columns,
        )
        log_metric("style", 0.5)
        log_extra("note", ["a", "b"])
        return [1, None]

    rewards = FunctionReward(reward, "reward")(ATTEMPTS, 7, 9)
    assert seen == {
        "prompts": ["Hi", CHAT],
        "completions": ["text", [{"role": "assistant", "content": "text"}]],
        "ids": [[4, 5], [4, 5]],
        "step": 7,
        "label": ["1", "1"],
        "level": [3, 3],
    }
    assert rewards.values[0] == 1 and math.isnan(rewards.values[1])
    assert (rewards.metrics, rewards.extras) == ({"reward_style": 0.5}, {"note": ["a", "b"]})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError at .*test_rewards.py"),
        (lambda: [1], "1 values"),
        (lambda: [1, math.nan], "nan for completion 1"),
        (lambda: 1.0, "returned 1.0"),
    ],
)
def test_a_failing_function_is_explained(function, message):
    with pytest.raises(RewardError, match=message):
        FunctionReward(function, "f")(ATTEMPTS, 0, 1)


@pytest.mark.parametrize("in_own_process", [True, False])
def test_loading_by_name(tmp_path, in_own_process):
    (tmp_path / "mine.py").write_text(
        "def length(completion_ids, **_): return [len(ids) for ids in completion_ids]"
    )
    assert RewardSum(f"{tmp_path}/mine.py:length", in_own_process)(ATTEMPTS, 0, 1).values == [2, 2]
    for name, message in [
        ("maths", "must be math"),
        ("absent:f", "ModuleNotFoundError"),
        (f"{tmp_path}/mine.py:lenght", "Did you mean"),
    ]:
        with pytest.raises(UsageError, match=message):
            RewardSum(name, in_own_process)
