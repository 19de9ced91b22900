"""--keep-best."""

import json
import shutil

import pytest

from fp4rl.errors import UsageError
from fp4rl.models import locate
from fp4rl.runs import RunFolder
from fp4rl.runs.interrupts import Abandoned
from fp4rl.train.best import start_score
from tests.support.commands import results, write_rows
from tests.support.runs import REWARDS, stored
from tests.train.test_ranks import BASE, run_jobs


@pytest.fixture
def settings(tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", [{"prompt": "a", "label": "held out"}])
    return {
        "reward": f"{REWARDS}:peaks_after_two_steps",
        "eval_data": [str(held_out)],
        "keep_best": True,
        "save_every": 1,
        "keep_checkpoints": 1,
        "steps": 3,
        "prompts_per_step": 2,
    }


def best_of(run):
    record = json.loads((run.best / "fp4rl_best.json").read_text())
    (weights,) = run.best.glob("*.safetensors")
    return record["step"], record["score"], weights.read_bytes()


def test_the_best_step_outlives_pruning_and_resumes_and_is_a_model(make, settings, tmp_path):
    (trainer := make(**settings | {"steps": 2})).train()
    run = trainer.folder
    wanted = (2, 1.0, (run.model / "model.safetensors").read_bytes())
    fingerprint = locate(run.model).fingerprint()
    make(**settings, resume=True).train()
    assert best_of(run) == wanted and run.checkpoints() == [run.checkpoint(3)]
    assert start_score(run, ["held.jsonl"]) == 0.75 and start_score(run, ["held.jsonl", "new"]) is None
    assert locate(run.best).fingerprint() == fingerprint != locate(run.model).fingerprint()
    assert (
        "Held-out reward: 1.000 on `held.jsonl` (at the start 0.750)" in (run.best / "README.md").read_text()
    )
    flags = ("--model", run.best, "--data", *settings["eval_data"], "--device", "cpu", "--trust-run-code")
    assert results(tmp_path, "eval", *flags, "--max-new-tokens", 2)["mean"]["reward"] == 0.75

    other = settings | {"eval_samples": 2, "eval_temperature": 1.0, "steps": 4, "resume": True}
    with pytest.raises(UsageError, match="chosen by another evaluation"):
        make(**other)
    make(**other, allow_changes=True).train()
    assert best_of(run)[:2] == (4, 0.75)


@pytest.mark.parametrize("fault", ["a kill during the move", "a stop during the evaluation"])
def test_a_broken_run_ends_with_the_same_best_adapter(make, settings, monkeypatch, fault):
    settings |= {"lora_rank": 2}
    (whole := make("whole", **settings)).train()
    broken = make("broken", **settings)
    steps = broken.run()
    next(steps)

    def kill(*_, **__):
        shutil.rmtree(broken.folder.best)
        raise SystemExit

    def stop(*_):
        raise Abandoned

    with monkeypatch.context() as patched:
        if "kill" in fault:
            patched.setattr("fp4rl.train.best.publishing", kill)
            with pytest.raises(SystemExit):
                list(steps)
        else:
            patched.setattr(broken.collector, "held_out_score", stop)
            assert list(steps) == [] and best_of(broken.folder)[0] == 1
    resumed = make("broken", **settings, resume=True)
    assert resumed.best.step == (2 if "kill" in fault else 1)
    resumed.train()
    assert best_of(broken.folder) == best_of(whole.folder) and not list(broken.folder.path.glob(".best*"))
    assert locate(broken.folder.best).adapter == broken.folder.best


@pytest.mark.slow
def test_two_ranks_resume_a_mix_with_its_solved_prompts_and_its_best(settings, tiny_model, tmp_path):
    data = [
        str(
            write_rows(
                tmp_path / f"{kind}.jsonl", [{"prompt": f"{kind} {n}", "label": kind} for n in range(3)]
            )
        )
        for kind in ("easy", "hard")
    ]
    job = (
        BASE
        | settings
        | {"model": str(tiny_model), "data": data, "data_weights": [1, 1], "skip_solved": True}
    )
    whole, parts = (job | {"out": str(tmp_path / name), "steps": 6} for name in ("whole", "parts"))
    run_jobs(2, tmp_path, [whole, parts | {"steps": 3}, parts | {"resume": True}])
    runs = [RunFolder(each["out"]) for each in (whole, parts)]
    (rows, *ours), (resumed_rows, *theirs) = map(stored, runs)
    skipped = [row["prompts_skipped"] for row in rows]
    assert ours == theirs and skipped == [row["prompts_skipped"] for row in resumed_rows] and skipped[3] == 3
    assert best_of(runs[0]) == best_of(runs[1]) and best_of(runs[0])[0] == 2
