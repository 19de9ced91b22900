"""Several sources, epochs, and prompts that sit out."""

import json
import random
from collections import Counter

import pytest

from fp4rl.errors import UsageError
from fp4rl.runs import RunFolder
from fp4rl.tasks.data.mixing import DataMix
from fp4rl.tasks.data.order import DataOrder
from fp4rl.train import TrainConfig
from tests.support.commands import results, status, write_rows
from tests.support.runs import REWARDS, stored

BY_LABEL = f"{REWARDS}:right_if_easy"


def source(path, label, count):
    return write_rows(path, [{"prompt": f"{label} {n}", "label": label} for n in range(count)])


def test_sources_without_weights_keep_the_order_of_one_file():
    assert DataMix([3, 4], seed=5, position=2).take(30) == DataOrder(7, 5, 2).take(30)


@pytest.mark.parametrize("seed", range(5))
def test_sources_get_their_shares_and_a_stored_mix_goes_on_alike(seed):
    generator = random.Random(seed)
    sizes = [generator.randint(1, 9) for _ in range(3)]
    weights = [generator.uniform(0.1, 5) for _ in sizes]
    owners = [index for index, size in enumerate(sizes) for _ in range(size)]
    mix, counts = DataMix(sizes, seed, weights), Counter()
    for drawn in range(1, 200):
        twin = DataMix(sizes, seed, weights)
        twin.restore(json.loads(json.dumps(mix.state())))
        (index,) = mix.take(1)
        assert twin.take(1) == [index]
        mix.observe(index, generator.random() < 0.7)
        counts[owners[index]] += 1
        assert all(abs(counts[at] - drawn * weight / sum(weights)) <= 1 for at, weight in enumerate(weights))


def test_a_solved_prompt_sits_out_ever_longer_until_it_is_failed():
    mix, passes = DataMix([2], seed=0), []
    while len(passes) < 7:
        if mix.take(1) == [0]:
            passes.append((mix.position - 1) // 2)
            mix.observe(0, is_solved=len(passes) <= 4)
    assert passes == [0, 2, 6, 14, 22, 23, 24]


def test_a_mix_shows_each_sources_reward_and_resumes_bit_for_bit(make, tmp_path):
    (tmp_path / "hard").mkdir()
    source(tmp_path / "hard/a.jsonl", "hard", 5)
    data = [source(tmp_path / "easy.jsonl", "easy", 3), tmp_path / "hard/*.jsonl"]
    settings = {"data": data, "data_weights": [1, 3], "skip_solved": True, "reward": BY_LABEL}
    rows = (whole := make("whole", **settings, steps=5)).train()
    for row in rows:
        assert row["source_reward/easy.jsonl"] == 1
        assert row["reward"] == pytest.approx((1 + 3 * row["source_reward/hard/*.jsonl"]) / 4)
    assert [row["prompts_skipped"] for row in rows[:4]] == [0, 0, 0, 3]
    make("parts", **settings, steps=2).train()
    assert status("train", "--out", tmp_path / "parts", "--resume", "--steps", 5) == 0
    assert stored(RunFolder(tmp_path / "parts")) == stored(whole.folder)
    assert (
        status(
            "export", tmp_path / "parts", "--out", tmp_path / "export", "--prompts", 2, "--max-new-tokens", 2
        )
        == 0
    )
    with pytest.raises(UsageError, match="data_weights was"):
        make("parts", **settings | {"data_weights": [1, 1]}, steps=6, resume=True)


def test_a_source_that_cannot_give_its_share_is_refused(make, tmp_path):
    data = [source(tmp_path / name, "easy", 2) for name in ("a.jsonl", "b.jsonl")]
    with pytest.raises(UsageError, match=r"b\.jsonl has a weight, but no prompt"):
        make(data=data, data_weights=[1, 1])


def test_epochs_count_the_prompts_that_are_used_and_give_way_to_a_later_flag(tiny_model, tmp_path):
    rows = [{"prompt": str(n), "label": "1"} for n in range(10)] + [{"prompt": "1 " * 99, "label": "1"}]
    settings = {
        "model": str(tiny_model),
        "data": [str(write_rows(tmp_path / "rows.jsonl", rows))],
        "steps": 7,
    }
    settings |= {
        "prompts_per_step": 1,
        "group_size": 4,
        "temperature": 5,
        "max_new_tokens": 2,
        "max_prompt_tokens": 90,
    }
    settings |= {"reward": f"{REWARDS}:varied", "reward_process": False, "device": "cpu"}
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    out = ("train", "--out", tmp_path / "run")
    assert status(*out, "--config", tmp_path / "run.yaml", "--epochs", 0.2) == 0
    assert len(list(RunFolder(tmp_path / "run").rows("metrics.jsonl"))) == 2

    def planned(*flags):
        chosen = results(tmp_path, *flags, "--dry-run")["settings"]
        return chosen["steps"], chosen["warmup_steps"], chosen["decay_steps"]

    assert planned("train", "--out", tmp_path / "new", "--config", tmp_path / "run.yaml", "--epochs", 3) == (
        30,
        3,
        10,
    )
    assert (
        planned(*out, "--resume", "--epochs", 1.1) == planned(*out, "--resume", "--steps", 11) == (11, 0, 0)
    )
    assert status(*out, "--resume", "--epochs", 1, "--steps", 100) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_weights": [1]}, "come with several sources"),
        ({"data": ["a", "b"], "data_weights": [1, 1, 1]}, "one for each of the 2 sources"),
        ({"data": ["a", "b"], "data_weights": [1, 0]}, "numbers above 0"),
        ({"epochs": 0}, "be above 0"),
        ({"epochs": 1, "steps": 3}, "beside --steps"),
        ({"epochs": 1, "data": None}, "come with --data"),
        ({"skip_solved": True, "reward": "none", "teacher": "a"}, "without a reward"),
        ({"keep_best": True}, "come with --eval-data"),
        ({"keep_best": True, "eval_data": "b", "save_every": 0}, "only the last step"),
    ],
)
def test_a_bad_combination_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        TrainConfig(**{"data": "a"} | settings)
