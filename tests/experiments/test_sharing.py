import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fp4rl.experiments.study.sharing import Card
from tests.experiments.test_study import written
from tests.support.commands import results, status


def test_runs_overlap_except_in_their_timed_steps(tmp_path):
    working, company, both_started = set(), {}, threading.Barrier(2)

    def rows(name):
        for step in range(1, 41):
            working.add(name)
            if step == 1:
                both_started.wait(30)
            before = len(working)
            time.sleep(0.002)
            company[name, step] = max(before, len(working))
            working.remove(name)
            yield {"step": step}

    def run(name):
        card = Card(0.5, torch.device("cpu"), tmp_path)
        assert [row["step"] for row in card.steps(rows(name), 0, 40)] == list(range(1, 41))
        return card.timed_steps

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, "ab")) == [[9, 25]] * 2
    assert {company[name, step] for name in "ab" for step in (9, 25)} == {1}
    assert max(company["a", 1], company["b", 1]) == 2


def test_seconds_of_a_shared_run_come_from_its_timed_steps(tmp_path, capsys):
    plan, out = (
        written(tmp_path, seeds=[0], arms={"bf16": {"recipe": "bf16"}}, quantize_after="bf16"),
        tmp_path / "out",
    )
    assert status("study", plan, "--out", out, "--card-share", 2) == 2
    assert "card_share" in capsys.readouterr().err and not out.exists()
    summary = results(tmp_path, "study", plan, "--out", out, "--card-share", 0.5)
    result = json.loads((out / "results" / "bf16-seed0.json").read_text())
    times = result["curves"]["time_step"]
    assert result["shared_card"] and result["timed_steps"] == [2]
    assert summary["arms"][0]["seconds"] == pytest.approx(3 * times[1]) != np.sum(times)
