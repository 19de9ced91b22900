import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import yaml

from fp4rl.cli.options import file_settings
from fp4rl.experiments.study import read_plan
from fp4rl.experiments.study.plots import accuracy_figure
from fp4rl.experiments.study.stored_settings import as_the_first_release_stored, settings_of_arm
from fp4rl.experiments.study.summary import outcome
from fp4rl.experiments.study.tables import table
from fp4rl.runs.atomic import taking_turns
from fp4rl.train import TrainConfig
from tests.support.commands import results, status

CONFIGS = Path(__file__).parents[2] / "configs"
RELEASED = Path(__file__).parents[1] / "fixtures/study-v1"
PLAN = {
    "seeds": [0, 1],
    "warmstart": {
        "data": "arithmetic:0-4",
        "layers": 1,
        "width": 64,
        "steps": 20,
        "lr": 3e-3,
        "device": "cpu",
    },
    "base": {
        "steps": 3,
        "prompts_per_step": 4,
        "group_size": 4,
        "max_new_tokens": 4,
        "lr": 1e-3,
        "device": "cpu",
    },
    "arms": {"bf16": {"recipe": "bf16"}, "mixed": {"recipe": "bf16", "sampler_recipe": "nvfp4"}},
}


def written(folder, **changes):
    (folder / "study.yaml").write_text(yaml.safe_dump(PLAN | changes))
    return folder / "study.yaml"


def test_results_from_two_places_merge_and_are_not_made_again(tmp_path, capsys):
    plan, here, there = written(tmp_path), tmp_path / "here", tmp_path / "there"
    assert status("study", plan, "--out", here, "--seeds", 0) == 0
    assert (
        status(
            "study", plan, "--out", there, "--seeds", 1, "--model", here / "warmstart", "--no-keep-weights"
        )
        == 0
    )
    summary = results(tmp_path, "study", plan, "--out", here, "--merge", there)
    assert "4 runs are finished, and 0 will be made" in capsys.readouterr().out
    assert (
        not (here / "runs" / "bf16-seed1").exists() and not (there / "runs" / "bf16-seed1" / "model").exists()
    )
    bf16, mixed = summary["arms"]
    rewards = [run["final_reward"] for run in mixed["runs"]]
    assert mixed["final_reward"] == pytest.approx({"mean": np.mean(rewards), "sd": np.std(rewards, ddof=1)})
    assert (
        bf16["gap_mean_abs"]["mean"] == 0 < mixed["gap_mean_abs"]["mean"] and summary["measures"] == "recall"
    )
    assert not (here / "accuracy.png").exists()
    assert "quantized_after" in bf16 and "quantized_after" not in mixed and bf16["own"]["mean"] > 0
    assert (here / "summary.png").read_bytes().startswith(b"\x89PNG") and "| mixed | 2 |" in (
        here / "summary.md"
    ).read_text()

    assert status("study", written(tmp_path, base=PLAN["base"] | {"lr": 1}), "--out", here) == 2
    assert "another lr" in capsys.readouterr().err
    plan = written(tmp_path, seeds=[2], warmstart=PLAN["warmstart"] | {"seed": 1})
    assert status("study", plan, "--out", tmp_path / "other", "--arms", "bf16") == 0
    assert status("study", plan, "--out", here, "--merge", tmp_path / "other") == 2
    assert "start_hash" in capsys.readouterr().err


def test_prepared_arms_share_a_start_and_are_compared_problem_by_problem(tmp_path, tiny_model, capsys):
    judged = {"eval_data": "arithmetic:0-4", "eval_temperature": 0.7, "eval_samples": 2, "steps": 1}
    arms = {
        "bf16": {"recipe": "bf16"},
        "exact": {"recipe": "nvfp4", "prepare": True},
        "mixed": {"recipe": "bf16", "sampler_recipe": "nvfp4", "exact": False, "prepare": True, "seeds": [1]},
    }
    plan = written(
        tmp_path, base=PLAN["base"] | judged, arms=arms, prepare={"distill_steps": 1, "problems": 8}
    )
    command = ("study", plan, "--out", tmp_path / "out", "--model", tiny_model, "--no-keep-weights")
    bf16, exact, mixed = results(tmp_path, *command)["arms"]
    assert [len(arm["runs"]) for arm in (bf16, exact, mixed)] == [2, 2, 1]
    assert len(list((tmp_path / "out/prepared").iterdir())) == 1 and not list(
        tmp_path.glob("out/runs/*/model")
    )
    assert exact["preparation_seconds"] > 0 and bf16["preparation_seconds"] is None
    stored = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "out/results").iterdir()}

    def scores(arm, measure):
        return np.mean([each["right"][measure][0] for each in stored.values() if each["arm"] == arm], 0)

    for arm, summary, measure in (
        ("exact", exact, "greedy_own"),
        ("exact", exact, "own"),
        ("mixed", mixed, "own"),
    ):
        differences = scores(arm, measure) - scores("bf16", measure)
        reach = 1.96 * np.std(differences, ddof=1) / len(differences) ** 0.5
        interval = summary[measure]["difference"]["interval"]
        assert interval == pytest.approx(np.mean(differences) + np.array([-reach, reach]), abs=1e-4)
        # The arms' greedy answers may all agree, but their samples do not.
        assert reach > 0 or measure == "greedy_own"
    assert "difference" not in bf16["own"] and "difference" in bf16["greedy_calibrated_after"]
    assert "bf16, calibrated afterwards" in (tmp_path / "out/summary.md").read_text()
    assert (tmp_path / "out/accuracy.png").read_bytes().startswith(b"\x89PNG")

    written(tmp_path, base=PLAN["base"] | judged, arms=arms, prepare={"distill_steps": 2, "problems": 8})
    assert status(*command) == 2 and "another prepare" in capsys.readouterr().err
    written(tmp_path, base=PLAN["base"] | judged, arms=arms, prepare={"distill_steps": 1, "problems": 8})
    assert status(*command, "--seeds", 2, "--eval-data", "arithmetic:0-3") == 2
    assert "eval_fingerprint" in capsys.readouterr().err


def test_each_set_has_its_own_samples_and_an_arm_without_steps_scores_the_start(tmp_path, tiny_model, capsys):
    sets = ["arithmetic:0-2", "arithmetic:3-6"]
    base = PLAN["base"] | {"eval_data": sets, "eval_temperature": 0.7, "steps": 1}
    arms = {"trained": {"recipe": "nvfp4"}, "untrained": {"recipe": "bf16", "steps": 0}}
    changes = {"base": base, "arms": arms, "seeds": [0], "quantize_after": "bf16"}
    plan = written(tmp_path, **changes, final={"samples": [3, 2], "greedy": False, "bf16": False})
    command = ("study", plan, "--out", tmp_path / "out", "--model", tiny_model)
    summary = results(tmp_path, *command)
    trained, start = summary["arms"]
    assert summary["sets"] == sets and not {"bf16", "greedy_own"} & trained.keys()
    assert start["seconds"] == 0 and not (tmp_path / "out/runs/untrained-seed0").exists()

    alone = ("eval", "--model", tiny_model, "--recipe", "bf16", "--max-new-tokens", 4, "--device", "cpu")
    for name, samples, ours, theirs in zip(
        sets, (3, 2), start["own"]["by_set"], trained["own"]["by_set"], strict=True
    ):
        expected = results(tmp_path, *alone, "--data", name, "--samples", samples)["mean"]["accuracy"]
        assert ours["mean"] == pytest.approx(expected) and 1 < ours["tokens"] <= 4
        assert ours["difference"]["mean"] == pytest.approx(ours["mean"] - theirs["mean"])
    assert (
        start["own"]["mean"] > 0
        and "| untrained | arithmetic:3-6 |" in (tmp_path / "out/summary.md").read_text()
    )

    # The first results had no scores by problem, and may stand beside new ones.
    stored = tmp_path / "out/results/trained-seed0.json"
    older = json.loads(stored.read_text())
    stored.write_text(json.dumps({key: older[key] for key in older.keys() - {"sets", "right", "tokens"}}))
    assert status(*command, "--no-train") == 0
    page = (tmp_path / "out/summary.md").read_text()
    assert "| untrained | arithmetic:3-6 |" in page and "| trained | arithmetic:3-6 |" not in page

    written(tmp_path, **changes, final={"samples": [3, 3], "greedy": False, "bf16": False})
    assert status(*command) == 2 and "another final" in capsys.readouterr().err


@pytest.mark.filterwarnings("error:No artists")
def test_the_final_instruction_is_evals_and_a_study_without_steps_warns_of_nothing(
    tmp_path, tiny_model, capsys
):
    base = PLAN["base"] | {"eval_data": ["arithmetic:0-6"]}
    changes = {"base": base, "arms": {"start": {"recipe": "bf16", "steps": 0}}, "quantize_after": "bf16"}
    plan = written(tmp_path, **changes, seeds=[0], final={"instruction": "1+"})
    command = ("study", plan, "--out", tmp_path / "out", "--model", tiny_model)
    (start,) = results(tmp_path, *command)["arms"]

    alone = ("eval", "--model", tiny_model, "--data", "arithmetic:0-6", "--recipe", "bf16", "--device", "cpu")
    plain, told = (
        results(tmp_path, *alone, "--max-new-tokens", 4, "--temperature", 0, *more)["mean"]["accuracy"]
        for more in ((), ("--instruction", "1+"))
    )
    assert start["own"]["mean"] == pytest.approx(told) and told != plain

    written(tmp_path, **changes, seeds=[0])
    assert status(*command) == 2 and "another final" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("plan", "folder"),
    [
        (RELEASED / "study.yaml", RELEASED),
        *(
            (CONFIGS / f"study-{path.name}.yaml", path)
            for path in sorted((CONFIGS.parent / "studies").iterdir())
        ),
    ],
    ids=lambda path: path.name,
)
def test_stored_results_still_belong_to_their_study(tmp_path, plan, folder):
    summary = results(tmp_path, "study", plan, "--out", tmp_path / "out", "--merge", folder, "--no-train")
    stored = [json.loads(path.read_text()) for path in (folder / "results").iterdir()]
    shown = {(arm["arm"], run["seed"]): run["own"] for arm in summary["arms"] for run in arm["runs"]}
    assert shown == {(result["arm"], result["seed"]): result["accuracy"]["own"] for result in stored}


@pytest.mark.parametrize(("version", "expected"), [("0.1.0", 0), ("0.2.0", 2)])
def test_only_an_old_result_may_leave_out_a_rate_that_is_not_the_adapters_default(
    tmp_path, capsys, version, expected
):
    plan = yaml.safe_load((CONFIGS / "study-gsm8k.yaml").read_text())
    plan["arms"]["w4a8-lora"]["lr"] = 1e-6
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(plan))
    result = json.loads((CONFIGS.parent / "studies/gsm8k/results/w4a8-lora-seed0.json").read_text())
    del result["settings"]["lr"]
    result["versions"]["fp4rl"] = version
    (tmp_path / "results").mkdir()
    (tmp_path / "results/w4a8-lora-seed0.json").write_text(json.dumps(result))
    assert status("study", tmp_path / "study.yaml", "--out", tmp_path, "--no-train") == expected
    assert ("another lr" in capsys.readouterr().err) == bool(expected)


def test_a_summary_states_no_impossible_accuracy_and_no_time_from_a_shared_card(tmp_path):
    result = json.loads((CONFIGS.parent / "studies/collapse/results/none-2-seed0.json").read_text())
    (tmp_path / "results").mkdir()
    changed = result | {"right": {"own": [[1, 1, 1, 0]]}, "shared_card": True, "timed_steps": []}
    (tmp_path / "results/none-2-seed0.json").write_text(json.dumps(changed))
    command = ("study", CONFIGS / "study-collapse.yaml", "--out", tmp_path, "--no-train")
    summary = results(tmp_path, *command)
    assert summary["arms"][0]["own"]["interval"] == pytest.approx([0.26, 1], abs=1e-3)
    headers, (line,) = table(summary)
    assert line[headers.index("Minutes")] == "" and line[headers.index("Final reward")]


def test_an_arm_without_a_reward_has_no_figures_for_one(tmp_path):
    command = ("study", CONFIGS / "study-gsm8k.yaml", "--out", tmp_path, "--no-train")
    (tmp_path / "results").mkdir()
    shutil.copy(CONFIGS.parent / "studies/gsm8k/results/on-policy-no-rl-seed0.json", tmp_path / "results")
    assert status(*command) == 0
    assert "| on-policy-no-rl | 1 |  |  | 0.000 |" in (tmp_path / "summary.md").read_text()


def test_arms_are_compared_with_the_baseline_that_they_name(tmp_path):
    command = ("study", CONFIGS / "study-gsm8k.yaml", "--out", tmp_path, "--no-train")
    stored = CONFIGS.parent / "studies/gsm8k/results"
    (tmp_path / "results").mkdir()
    for arm in ("bf16", "w4a4-long"):
        shutil.copy(stored / f"{arm}-seed0.json", tmp_path / "results")
    # A baseline without a result is not replaced by another.
    assert "difference" not in results(tmp_path, *command)["arms"][1]["own"]
    shutil.copy(stored / "bf16-long-seed0.json", tmp_path / "results")
    _, long, exact = (arm["own"] for arm in results(tmp_path, *command)["arms"])
    assert exact["difference"]["mean"] == pytest.approx(exact["mean"] - long["mean"])
    assert "difference" not in long and "Against bf16-long" in (tmp_path / "summary.md").read_text()


def test_seeds_that_end_far_apart_show_beside_their_mean(tmp_path):
    stored = CONFIGS.parent / "studies/gsm8k/results"
    (tmp_path / "results").mkdir()
    for name in ("bf16-seed0", "bf16-learner-none-seed0", "bf16-learner-none-seed1"):
        shutil.copy(stored / f"{name}.json", tmp_path / "results")
    summary = results(tmp_path, "study", CONFIGS / "study-gsm8k.yaml", "--out", tmp_path, "--no-train")
    assert (
        "| bf16-learner-none | 2 (19.9 to 43.4) | 31.7 (29.7 to 33.7) |"
        in (tmp_path / "summary.md").read_text()
    )
    by_arm = {
        arm: [json.loads(path.read_text()) for path in tmp_path.glob(f"results/{arm}-seed*")]
        for arm in ("bf16", "bf16-learner-none")
    }
    # The two arms have different baselines, so each has a row of panels.
    _, _, accuracy, _ = accuracy_figure(by_arm, summary).axes
    (dots,) = (line for line in accuracy.lines if line.get_marker() == "o")
    assert np.round(dots.get_xdata(), 1).tolist() == [19.9, 43.4]


def test_processes_that_share_a_folder_take_turns_with_the_summary(tmp_path, tiny_model):
    command = ("study", written(tmp_path, seeds=[0]), "--out", tmp_path / "out", "--model", tiny_model)
    assert status(*command, "--arms", "bf16") == 0
    (tmp_path / "out/summary.md").unlink()
    with ThreadPoolExecutor(1) as pool:
        with taking_turns(tmp_path / "out"):
            waiting = pool.submit(status, *command, "--no-train")
            assert wait([waiting], timeout=0.5).not_done and not (tmp_path / "out/summary.md").exists()
        assert waiting.result() == 0 and (tmp_path / "out/summary.md").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"arms": {"../up": {}}},
        {"arms": {"a": {"lrr": 1}}},
        {"arms": {"a": {"seed": 1}}},
        {"seeds": [1, 1]},
        {"arms": {"a": {"seeds": 1}}},
        {"arms": {"a": {"recipe": "bf16", "prepare": True}}},
        {"arms": {"a": {"prepare": {"steps": 1}}}},
        {"arm": 1},
        {"arms": {"a": {"steps": 0, "prepare": "auto"}}},
        {"final": {"samples": [2]}},
        {"final": {"sample": 2}},
        {"arms": {"a": {"compare_with": "bf61"}}},
    ],
)
def test_a_bad_plan_is_refused_before_any_work(tmp_path, changes):
    assert status("study", written(tmp_path, **changes), "--out", tmp_path / "out") == 2
    assert not (tmp_path / "out").exists()


def test_a_rise_and_fall_is_a_decline_and_noise_is_not():
    noise = np.random.default_rng(0).normal(0, 0.05, 1000)
    assert outcome(np.linspace(0.2, 0.6, 1000) + noise).decline_step is None
    assert outcome(np.array([0.6, 0.4])).decline_step is None
    fallen = outcome(np.interp(np.arange(1000), [0, 500, 1000], [0.2, 0.6, 0.1]) + noise)
    assert 550 < fallen.decline_step < 700 and fallen.peak_reward > 0.55 > 0.2 > fallen.final_reward


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("study-*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_studies_are_valid(path):
    plan = read_plan(str(path), data="problems.jsonl")
    assert "bf16" in plan.arms and len({arm.reduction for arm in plan.arms.values()}) == 1


def test_an_arms_steps_or_epochs_replace_the_bases_other(tmp_path):
    base = {"model": "start", "data": "arithmetic", "epochs": 2}
    (tmp_path / "study.yaml").write_text(
        yaml.safe_dump({"base": base, "arms": {"own": {"steps": 100}, "same": {}}})
    )
    arms = read_plan(str(tmp_path / "study.yaml"), str(tmp_path / "out")).arms
    assert (arms["own"].epochs, arms["same"].epochs) == (None, 2)


@pytest.mark.parametrize(("name", "steps"), [("qwen3-4b", 600), ("qwen3-30b-a3b", 1700)])
def test_the_published_experiments_are_valid_and_marked_as_not_run(name, steps):
    path = CONFIGS / f"triage-{name}.yaml"
    config = TrainConfig(**file_settings(TrainConfig, ["--config", str(path)]))
    assert (config.steps, config.prompts_per_step, config.group_size, config.lr) == (steps, 16, 16, 1e-6)
    assert config.recipes()[0].bf16_attention and config.routing_replay == ("a3b" in name)
    assert config.correction == "triage" and not config.exact and "Not run at this size" in path.read_text()


def test_an_arm_is_prepared_only_if_it_says_so_and_an_old_study_keeps_its_defaults(tiny_moe, tmp_path):
    plan = tmp_path / "study.yaml"
    base = {"data": "arithmetic:0-2", "steps": 1, "prompts_per_step": 2, "max_new_tokens": 2, "device": "cpu"}
    arms = {"control": {}, "bare": {"prepare": "auto"}}
    plan.write_text(yaml.safe_dump({"base": base | {"model": str(tiny_moe)}, "arms": arms}))
    assert status("study", plan, "--out", tmp_path / "out") == 0
    control, bare = (json.loads((tmp_path / f"out/results/{arm}-seed0.json").read_text()) for arm in arms)
    assert "preparation" not in control and bare["preparation"]["kl_calibrated"] > 0
    assert (bare["settings"]["recipe"], bare["settings"]["lr"]) == ("auto", "auto")
    old = read_plan(str(plan), str(tmp_path / "new"), merge=[str(RELEASED)]).arms["control"]
    assert (old.recipe, old.lr, old.decay_steps, old.reduction) == ("nvfp4", 1e-6, 0, "response")


@pytest.mark.parametrize(
    ("given", "stored", "rate"),
    [
        ({}, {}, 1e-5),
        ({"lr": 1e-5}, {}, 1e-5),
        ({"lora_rank": 2}, {"lora_rank": 2}, 1e-4),
        ({"lora_rank": 2, "lr": 1e-4}, {"lora_rank": 2, "lr": 1e-4}, 1e-4),
    ],
)
def test_an_old_study_keeps_its_rate_of_distillation(tmp_path, given, stored, rate):
    plan = str(written(tmp_path, arms={"a": {"prepare": given}}))
    old = read_plan(plan, str(tmp_path / "out"), merge=[str(RELEASED)])
    assert old.preparations["a"].lr == rate
    now = as_the_first_release_stored(settings_of_arm(old, "a"), {"prepare": stored})["prepare"]
    assert now.get("lr") == stored.get("lr")
    new = settings_of_arm(read_plan(plan, str(tmp_path / "out")), "a")["prepare"]
    assert (new.get("lr") == "auto") == ("lr" not in given)
