import pytest

from fp4rl.errors import UsageError
from fp4rl.tasks import RewardSum, load_problems
from fp4rl.tasks.data.fingerprints import column_fingerprints
from fp4rl.tasks.rewards.attempts import Attempt
from fp4rl.train import TrainConfig

pytestmark = pytest.mark.slow

SUMS = "gym:chain_sum:size=40,min_terms=2,max_terms=2,max_digits=1"


def rewards(problem, *texts):
    return RewardSum("gym", in_own_process=False)(
        [Attempt(problem, text, [], True) for text in texts], 0, 1
    ).values


def test_problems_are_the_librarys_and_a_test_set_shares_none_with_training():
    import reasoning_gym

    theirs = reasoning_gym.create_dataset(
        "chain_sum", size=40, seed=0, min_terms=2, max_terms=2, max_digits=1
    )
    trained, held_out = load_problems(SUMS), load_problems(f"{SUMS}@test")
    assert {(p.columns["question"], p.label) for p in trained} == {
        (e["question"], e["answer"]) for e in theirs
    }
    assert 0 < len(held_out) < 40
    assert not {p.key for p in trained} & {p.key for p in held_out}


def test_only_full_marks_count():
    problem = load_problems(SUMS)[0]
    right = problem.label
    texts = [
        f"<answer>x</answer> <answer> {right} </answer>",
        f"\\boxed{{{right}}}",
        f"<answer>{right} or 99</answer>",
        right,
    ]
    assert rewards(problem, *texts) == [1, 1, 0, 0]


@pytest.mark.parametrize("task", ["countdown", "spiral_matrix", "simple_integration"])
def test_no_scorer_runs_the_models_code(tmp_path, task):
    (problem,) = load_problems(f"gym:{task}:size=1")
    answers = [f"__import__('os').mkdir('{tmp_path / 'ran'}')", problem.label, f"({problem.label})"]
    assert rewards(problem, *(f"<answer>{answer}</answer>" for answer in answers)) == [
        0,
        1,
        task != "spiral_matrix",
    ]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("gym:chain_sums", "Did you mean 'chain_sum'"),
        ("gym:chain_sum:terms=2", "Its settings are min_terms"),
        ("gym:chain_sum:min_terms=0", "min_terms must be positive"),
        ("gym:chain_sum@dev", "must have the form"),
    ],
)
def test_a_mistake_is_named(source, cause):
    with pytest.raises(UsageError, match=cause):
        load_problems(source)


def test_a_run_takes_the_tasks_scorer(make):
    trainer = make(data=SUMS, eval_data=[f"{SUMS}@test"], reward="auto", steps=1)
    assert {"reward_gym_score", f"reward/{SUMS}@test"} <= trainer.train()[0].keys()
    with pytest.raises(UsageError, match="gym's tasks alone"):
        TrainConfig(data="arithmetic", eval_data=SUMS)


def test_every_task_loads_and_accepts_its_own_answers():
    import reasoning_gym

    refused = []
    for task in sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"}):
        problems = load_problems(f"gym:{task}:size=2")
        assert column_fingerprints(problems)
        refused += [task for p in problems if p.label and rewards(p, f"<answer>{p.label}</answer>") != [1]]
    assert not refused
