"""Settings as Python objects, and callbacks."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

from fp4rl.errors import UsageError
from fp4rl.train import Callback, TrainConfig, Trainer
from tests.support.commands import status, write_rows
from tests.support.rewards import varied
from tests.support.runs import stored

DOCS = Path(__file__).parents[2] / "docs"
ROWS = [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in range(8)]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.hub])])
def test_the_api_pages_examples_run(tiny_model, tmp_path, monkeypatch, capsys, is_real):
    monkeypatch.chdir(tmp_path)
    code = code_of("api.md")
    exec(
        code if is_real else code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)), names := {}
    )
    assert {"reward/held_out", "rewards/math", "rewards/short"} <= names["metrics"][-1].keys()
    assert (tmp_path / "runs/api/model/model.safetensors").exists()
    assert status("train", "--out", "runs/api", "--resume") == 2
    assert "an object that a Python program gave" in capsys.readouterr().err


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.hub])])
def test_the_policy_pages_examples_run(tiny_model, tmp_path, monkeypatch, is_real):
    monkeypatch.chdir(tmp_path)
    code = code_of("policy.md")
    exec(code if is_real else code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)), {})
    small = ("--data", "arithmetic:0-1", "--max-new-tokens", 2, "--device", "cpu")
    assert status("eval", "--model", "runs/mine", *small) == 0
    assert status("export", "runs/mine", "--out", "exported", "--prompts", 2, *small[2:]) == 0


def test_the_task_pages_examples_train(make):
    exec(code_of("tasks.md"), names := {})
    rows = [{"secret": digit} for digit in range(4)]
    (row,) = make(environment=names["Guess"], reward=names["reward"], data=rows, max_turns=2, steps=1).train()
    assert (row["rewards/reward"], row["gap_max_abs"], row["turns"] > 1) == (1, 0, True)
    assert row["reward"] == 1 + row["rewards/Guess"]


def test_objects_give_the_same_run_as_their_files_and_names(make, tiny_model, tmp_path):
    from datasets import Dataset

    file = write_rows(tmp_path / "rows.jsonl", ROWS)
    runs = [
        make("named", data=str(file), steps=1),
        make("paths", data=file, model=tiny_model, steps=1, reward=functools.partial(varied)),
        make("rows", data=ROWS, steps=1, reward=[varied], recipe={"base": "nvfp4-hopper-w4a8"}),
        make("dataset", data=Dataset.from_list(ROWS), steps=1, reward=lambda **given: varied(**given)),
    ]
    for trainer in runs:
        trainer.train()
    assert all(stored(trainer.folder) == stored(runs[0].folder) for trainer in runs[1:])
    assert runs[2].folder.read_config()["reward"] == "tests.support.rewards:varied"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data": {"train": ROWS, "test": ROWS}}, "Choose one of its parts: train, test"),
        ({"data": iter(ROWS)}, "must be a file, a list of rows"),
        ({"data": [ROWS[0], "What is 1 + 1?"]}, "row 2: it is 'What is 1 \\+ 1\\?', but must map"),
        ({"data": ["What is 1 + 1?"]}, "no file matches"),
        ({"data": []}, "it is empty"),
        ({"reward": 3}, "must be a name or a callable"),
        ({"model": object()}, "must be a folder or a hub id"),
        ({"recipe": {"bsae": "nvfp4"}}, "Did you mean 'base'"),
        ({"reward_weights": [float("nan")]}, "finite"),
        ({"reward_weights": 2}, "reward_weights"),
        ({"exact": "false"}, "exact is 'false', but must be true or false"),
        ({"save_every": None}, "save_every is None, but must be a whole number"),
        ({"group_size": 2.5}, "group_size is 2.5, but must be a whole number"),
        ({"lr": "1e-3"}, "lr is '1e-3', but must be a number"),
        ({"instruction": 5}, "instruction is 5, but must be text"),
    ],
)
def test_a_wrong_object_gets_a_message(make, settings, cause):
    with pytest.raises(UsageError, match=cause):
        make(**settings)


def test_a_sweeps_numbers_give_a_run_that_the_command_resumes(make):
    numbers = {"seed": np.int64(3), "lr": np.float32(0.125), "steps": 1.0, "save_rollouts": 1}
    (trainer := make(**numbers)).train()
    values = [repr(getattr(trainer.config, name)) for name in numbers]
    assert values == ["3", "0.125", "1", "True"]
    # fp4rl 0.1 stored a switch as it was given.
    path = trainer.folder.path / "config.json"
    text = path.read_text()
    assert '"save_rollouts": true' in text
    path.write_text(text.replace('"save_rollouts": true', '"save_rollouts": 1'))
    assert status("train", "--out", trainer.folder.path, "--resume", "--steps", 2) == 0


def test_callbacks_hear_each_event_and_one_that_raises_loses_no_step(make):
    events = []

    class Listener(Callback):
        def on_start(self, trainer):
            events.append("start")

        def on_save(self, trainer, checkpoint):
            events.append((checkpoint.name, (checkpoint / "progress.json").exists()))

        def on_end(self, trainer):
            events.append(("end", trainer.result.exists()))

    def fail(metrics):
        raise KeyError(metrics["step"])

    config = make(save_every=0).config
    with pytest.raises(KeyError, match="1"):
        Trainer(config, callbacks=[Listener(), fail]).train()
    Trainer(TrainConfig(**vars(config) | {"resume": True}), callbacks=[Listener()]).train()
    assert events == ["start", ("step-000001", True), "start", ("step-000002", True), ("end", True)]
    with pytest.raises(UsageError, match="Callback object, or a function"):
        Trainer(config, callbacks=[Listener])


def test_a_system_prompt_goes_to_rows_without_their_own(make):
    trainer = make(data=[ROWS[0], ROWS[1] | {"system": "Own."}], system_prompt="Be brief.")
    texts = trainer.tokenizer.decode([prompt.ids for prompt in trainer.inputs.prompts])
    assert texts == ["Be brief.\nWhat is 0 + 1?\n", "Own.\nWhat is 1 + 1?\n"]
    assert any("1 prompts in rows:train keep their own system turn" in line for line in trainer.messages)
