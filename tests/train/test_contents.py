"""What resumes or pools is checked by content, and an adapter's base outlives the run that made it."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import LoRA, load_model, locate, save_model
from fp4rl.preparation import Preparation, PrepareConfig
from fp4rl.tasks.code_fingerprints import code_fingerprints
from fp4rl.tasks.rewards.settings import RewardSettings
from tests.support.commands import status, write_rows
from tests.support.compare import assert_same
from tests.support.models import CPU
from tests.support.responses import random_responses

RESPONSES = random_responses([(1, 2, 3)], [8])
REWARD = "def reward(completions): return list(range(len(completions)))\n"
FEW = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2}
SMALL = ("--data", "arithmetic:0-9", "--max-new-tokens", 2, "--device", "cpu")


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "start")


def alter(folder):
    path = folder / "model.safetensors"
    data = bytearray(path.read_bytes())
    data[-4] = (data[-4] + 1) % 256
    path.write_bytes(data)


def logprobs(folder):
    return Learner(load_model(folder, device=CPU)).run(RESPONSES).logprobs


@pytest.mark.parametrize("part", ["", pytest.param("checkpoints/step-000001", marks=pytest.mark.slow)])
def test_a_base_outlives_the_resume_and_the_pruning_of_its_run(make, tmp_path, part):
    make("a", **FEW, keep_checkpoints=1).train()
    adapters = FEW | {"model": str(tmp_path / "a" / part), "lora_rank": 2, "kl_weight": 0.1}
    make("b", **adapters).train()
    before = logprobs(tmp_path / "b")
    (card := tmp_path / "a/model/README.md").write_text("mine")
    make("a", **FEW | {"steps": 2}, keep_checkpoints=1, resume=True).train()
    assert card.read_text() == "mine" and not (tmp_path / "a/checkpoints/step-000001").exists()
    assert_same(logprobs(tmp_path / "b"), before)
    (kept,) = (tmp_path / "a/bases").iterdir()
    peft = json.loads((tmp_path / "b/adapter/adapter_config.json").read_text())
    assert peft["base_model_name_or_path"] == str(kept) and not list(kept.glob("adam*"))
    assert len(make("b", **adapters | {"steps": 2}, resume=True).train()) == 1
    with pytest.raises(UsageError, match="--allow-other-base"):
        load_model(locate(tmp_path / "a", tmp_path / "b"), device=CPU)


def test_an_older_adapter_finds_the_base_that_an_older_run_has_replaced(tmp_path, monkeypatch):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", tmp_path / "run")
    with monkeypatch.context() as older:
        older.setattr("fp4rl.models.files.checkpoint.kept", lambda base: base)
        save_model(load_model(run, device=CPU, lora=LoRA(2)), Tokenizer.load(run / "model"), tmp_path / "old")
    before = (run / "model/model.safetensors").read_bytes()
    assert status("train", "--out", run, "--resume", "--steps", 3) == 0
    base = locate(tmp_path / "old").identified().folder
    assert (base / "model.safetensors").read_bytes() == before and base.parent == run / "bases"


def test_a_base_that_we_made_from_the_adapters_own_suits_it_until_it_is_changed(model, tmp_path):
    save_model(load_model(model, device=CPU, lora=LoRA(2)), Tokenizer.load(model), tmp_path / "adapter")
    prepared, exported = tmp_path / "prepared", tmp_path / "exported"
    assert (
        status("prepare", "--model", model, "--distill-steps", 0, "--problems", 4, *SMALL, "--out", prepared)
        == 0
    )
    assert status("export", prepared, "--prompts", 2, *SMALL, "--out", exported) == 0
    for base in (prepared, exported):
        assert locate(base, tmp_path / "adapter").identified().folder == base
        alter(base)
        with pytest.raises(UsageError, match="is not the base"):
            locate(base, tmp_path / "adapter").identified()


@pytest.mark.parametrize("field", ["model", pytest.param("teacher", marks=pytest.mark.slow)])
def test_a_resume_refuses_a_changed_reference_or_teacher_and_takes_a_moved_one(make, model, field):
    settings = FEW | {"kl_weight": 0.1}
    make(**settings, **{field: str(model)}).train()
    moved = model.rename(model.with_name("moved"))
    make(**settings | {"steps": 2}, **{field: str(moved)}, resume=True).train()
    alter(moved)
    with pytest.raises(UsageError, match="has other files than before"):
        make(**settings | {"steps": 3}, **{field: str(moved)}, resume=True)


@pytest.mark.slow
def test_a_runs_own_preparation_is_checked(make, model, tmp_path):
    settings = FEW | {"model": str(model), "prepare": "quick", "kl_weight": 0.1}
    make(**settings)._release_folder()
    assert "Preparing" not in str(make(**settings, resume=True).messages)
    for folder in (model, tmp_path / "run/prepared"):
        alter(folder)
        (again := make(**settings, resume=True))._release_folder()
        assert "Preparing" in str(again.messages)
    again.train()
    alter(tmp_path / "run/prepared")
    with pytest.raises(UsageError, match="the model that the run began with"):
        make(**settings, resume=True)


def test_a_resume_refuses_edited_code_unless_changes_are_allowed(make, tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(REWARD)
    settings = FEW | {"reward": f"{file}:reward"}
    make(**settings).train()
    file.write_text(REWARD.replace("list(range(len(completions)))", "[1] * len(completions)"))
    with pytest.raises(UsageError, match=r"the code of reward .* was edited.*--allow-changes"):
        make(**settings, resume=True)
    assert status("train", "--out", tmp_path / "run", "--resume", "--allow-changes") == 0
    assert f"runs the code that the run names: --reward {file}:reward" in capsys.readouterr().out
    assert make(**settings, resume=True).progress.step == 1


@pytest.mark.parametrize(
    "settings",
    [{"reward": "task.main:f"}, {"tools": ("task/main.py",)}, {"environment": "task/main.py:Game"}],
)
def test_codes_fingerprint_follows_its_own_imports_and_not_its_place(tmp_path, monkeypatch, settings):
    (task := tmp_path / "first/task").mkdir(parents=True)
    (task / "main.py").write_text("import json\nfrom task import near\n")
    (task / "near.py").write_text("from .far import WEIGHT\n")
    (task / "far.py").write_text("WEIGHT = 1\n")
    monkeypatch.chdir(task.parent)
    before = code_fingerprints(RewardSettings(**settings))
    monkeypatch.chdir(shutil.copytree(task.parent, tmp_path / "second"))
    assert code_fingerprints(RewardSettings(**settings)) == before and before.keys() == settings.keys()
    Path("task/far.py").write_text("WEIGHT = -1\n")
    assert code_fingerprints(RewardSettings(**settings)) != before


@pytest.mark.parametrize("lora_rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_preparation_resumes_with_a_moved_model_and_not_with_another(model, tmp_path, lora_rank):
    def preparation(start, **changes):
        small = {
            "data": "arithmetic:0-9",
            "max_new_tokens": 2,
            "problems": 4,
            "batch_size": 2,
            "device": "cpu",
        }
        settings = small | {"distill_steps": 3, "lora_rank": lora_rank} | changes
        return Preparation(PrepareConfig(model=str(start), out=str(out), **settings), lambda _: None)

    (out := tmp_path / "volume").mkdir()
    for tick in preparation(model).run():
        if tick.row and tick.done == 1:
            os.kill(os.getpid(), signal.SIGTERM)
    moved = shutil.copytree(model, tmp_path / "moved")
    alter(model)
    with pytest.raises(UsageError, match="alter the preparation's model"):
        preparation(model, resume=True)
    shutil.rmtree(model)
    assert len(preparation(moved, resume=True).prepare()["kl_by_step"]) == 3
    assert load_model(out, device=CPU) and not list(out.glob(".*"))


def test_a_study_pools_nothing_whose_code_data_or_model_has_changed(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(REWARD)
    write_rows(Path("rows.jsonl"), [{"prompt": "What is 1 + 2?", "label": "3", "weight": 1}])
    base = FEW | {"model": "start", "data": "rows.jsonl", "reward": "mine.py:reward", "reward_process": False}
    plan = {
        "out": "study",
        "seeds": [0, 1],
        "base": base | {"device": "cpu"},
        "arms": {"a": {"recipe": "nvfp4"}},
    }
    Path("plan.yaml").write_text(yaml.safe_dump(plan))
    assert status("study", "plan.yaml", "--seeds", 0) == 0
    for name, old, new, cause in (
        ("mine.py", "range(", "range(0, ", "the reward of"),
        ("rows.jsonl", "1 + 2", "2 + 1", "data_fingerprint"),
        ("rows.jsonl", ": 1}", ": 2}", "column weight"),
        ("start/config.json", "{", "{ ", "the model of"),
    ):
        intact = Path(name).read_text()
        Path(name).write_text(intact.replace(old, new))
        for flags in ((), ("--no-train",)):
            assert status("study", "plan.yaml", *flags) == 2 and cause in capsys.readouterr().err
        Path(name).write_text(intact)
    Path("summary.md").write_text("mine")
    assert status("study", "plan.yaml", "--out", ".") == 2 and "would be lost" in capsys.readouterr().err
    assert not Path("study/results/a-seed1.json").exists()
