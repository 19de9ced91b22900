import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support.commands import status, write_rows

MARKUP = "<script>alert(1)</script><img src=x onerror=y>{{ 7*7 }}$\\frac{$\"'"
NO_GAP = "The gap is exactly 0 at every step"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.charts, self.text, self.tooltips = [], [], [], "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [
            value for name, value in attributes if name.endswith(("src", "href")) and value[0] != "#"
        ]
        self.charts += [value for name, value in attributes if (tag, name) == ("svg", "aria-label")]
        self.tooltips += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(tmp_path):
    def report(*runs):
        assert status("report", *runs, "--out", tmp_path / "page.html") == 0
        return Page(tmp_path / "page.html")

    return report


@pytest.fixture
def logged(tmp_path):
    """Writes a run's logs. Its metrics have a gap of 0 unless they say otherwise."""

    def logged(metrics, name="run", samples=(), **settings):
        (folder := tmp_path / name).mkdir()
        config = {"format_version": 1, "recipe": "nvfp4", "exact": True} | settings
        (folder / "config.json").write_text(json.dumps(config))
        rows = [{"step": step, "gap_max_abs": 0.0} | row for step, row in enumerate(metrics, 1)]
        write_rows(folder / "metrics.jsonl", rows)
        if samples:
            write_rows(folder / "samples.jsonl", samples)
        return folder

    return logged


def sample(step, *completion, **more):
    prompt = [{"role": "user", "content": f"question {step}?"}]
    return {"step": step, "reward": 1.0, "finished": True, "prompt": prompt, "completion": completion} | more


def test_runs_overlay_on_one_self_contained_page(make, tmp_path, report):
    names = ["exact", "<b>$mixed^{$"]
    make(names[0]).train()
    make(names[1], sampler_recipe="bf16").train()
    page = report(*(tmp_path / name for name in names))
    assert page.charts[:3] == ["Reward by step", "Reward by time", "Mean |gap|"]
    assert not page.links and not {"script", "b"} & set(page.tags)
    assert all(
        words in page.text for words in (names[1], f"{NO_GAP} in exact:", "at position", "<|end|>", "What is")
    )


def test_only_what_moves_is_a_chart(logged, report):
    fixed = {
        "entropy": 0.625,
        "gap_mean_abs": 0.0,
        "asymmetry": None,
        "rewards/form": 0.25,
        "tool_timeouts": 0,
    }
    moving = ("reward", "rewards/math", "tool_errors")
    page = report(logged([fixed | dict.fromkeys(moving, value) for value in (0.1, 0.5, 0.75)]))
    assert page.charts == ["Reward by step", "Reward from math", "Faults a response"]
    said = ("0.100 → 0.750", "Entropy: 0.625", "Reward from form: 0.25", "timeouts: 0", f"{NO_GAP}:")
    assert all(words in page.text for words in said)
    assert not any(words in page.text for words in ("Asymmetry", "Gradient norm", "largest gaps"))


def test_evaluations_start_before_the_first_step_and_a_reward_is_not_called_accuracy(logged, report):
    graded = logged([{"start_accuracy/sums": 0.25, "accuracy/sums": 0.5}], "graded", lr=1e-6)
    own = {"start_accuracy/sums": 2, "start_reward/sums": 2}, {}, {"accuracy/sums": 3, "reward/sums": 3}
    page = report(graded, logged(own, "own", lr=2e-6))
    assert page.charts == ["Accuracy on sums", "Mean reward on sums"]
    assert all(words in page.text for words in ("0.250 → 0.500", "2.000 → 3.000", "lr 1e-06", "lr 2e-06"))


def test_a_step_that_was_not_finite_is_not_called_exact(logged, report):
    page = report(logged([{}, {"gap_max_abs": None, "skipped_steps": 1, "warnings": ["tail"]}]))
    assert "no finite gap in 1 of 2 steps" in page.text and "was skipped" in page.text
    assert "step 2: the gap's lower tail" in page.text and NO_GAP not in page.text


@pytest.mark.parametrize(("first", "shown"), [(1, [1, 5, 9]), (7, [7, 9])])
def test_conversations_come_from_the_start_middle_and_end(logged, report, first, shown):
    page = report(logged([{}] * 9, samples=[sample(step) for step in range(first, 10)]))
    assert [step for step in range(1, 10) if f"question {step}?" in page.text] == shown


def test_a_dialogue_and_the_users_names_stay_text(logged, report):
    call = {"type": "function", "function": {"name": "add", "arguments": {"terms": "<i>2+2"}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    turns += [{"role": "tool", "name": "<u>", "content": MARKUP}]
    long = {"role": "assistant", "content": "start\ud800" + "x" * 10**6 + "end."}
    samples = [sample(1, *turns, rewards={MARKUP: None}), sample(1, long, reward=None, finished=False)]
    page = report(logged([{f"rewards/{MARKUP}": value} for value in (0, 1)], samples=samples, data=MARKUP))
    assert page.charts == [f"Reward from {MARKUP}"] and not {"script", "img", "i", "u"} & set(page.tags)
    assert page.text.count(MARKUP) == 4 and 'add({"terms": "<i>2+2"})' in page.text
    assert len(page.text) < 20_000 and all(
        words in page.text for words in ("start", "xend.", "none, cut off")
    )


def test_damaged_samples_are_named_beside_the_curves(logged, report):
    page = report(logged([{"reward": 0}, {"reward": 1}], samples=[{"step": 1}]))
    assert page.charts == ["Reward by step"] and "is damaged" in page.text


def test_a_released_run_shows_its_rollouts(report, tmp_path):
    page = report(run := Path(__file__).parents[1] / "fixtures" / "run-v1")
    assert " ".join(page.text.split()).count("What is 0 + 3? Reward 1 assistant 3 Reward 0 assistant 2") == 1
    assert status("diagnose", run, "--report", tmp_path / "gap.html") == 0
    assert not Page(tmp_path / "gap.html").charts


def test_model_text_stays_text(tmp_path, capsys):
    row = {
        "learner_logprobs": [-1, -9, 0, -1],
        "sampler_logprobs": [-1, -1, 0, -1],
        "loss_mask": [1, 1, 0, 1],
        "tokens": ["a", MARKUP, "inserted", "\ud800"],
    }
    assert (
        status("diagnose", write_rows(tmp_path / "rows.jsonl", [row]), "--report", tmp_path / "page.html")
        == 0
    )
    page = Page(tmp_path / "page.html")
    assert f"a{MARKUP}inserted" in page.text and not {"script", "img"} & set(page.tags)
    assert page.tooltips == [f"learner {value:.3f}, sampler -1.000" for value in (-1, -9, -1)]
    assert status("diagnose", write_rows(tmp_path / "rows.jsonl", [{"\x1b[2J[bold]": 1}])) == 2
    assert "\\x1b[2J[bold]" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [(), ("missing",), (".", "--out", "metrics.jsonl")])
def test_mistakes_are_refused(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert status("report", *arguments) == 2 and not list(tmp_path.iterdir())
