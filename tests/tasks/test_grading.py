import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4rl.errors import Fp4rlError
from fp4rl.tasks import Problem, grade, judge
from fp4rl.tasks.grading import symbolic
from fp4rl.tasks.rewards.attempts import Attempt
from fp4rl.tasks.rewards.built_in import math_reward
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("response", "label"),
    [
        ("Answer: 34.", "34"),
        ("**Answer:** 34", "34"),
        ("**Answer: 34**", "34"),
        ("So.\nAnswer:\n$34$", "34"),
        ("Answer: 25", "025"),
        ("#### 27", "27.0"),
        ("#### $1,200", "1200"),
        ("48 + 24 = 72.\n\nSo, she sold 72 clips in all. \n\n####", "72"),
        ("That leaves $62. ####\n", "62"),
        ("#### 27\nThat took 3 steps.\n####", "27"),
        (r"\boxed{27}" "\nThat took 3 steps.\n####", "27"),
        ("Answer: 18 eggs", "18"),
        (r"\boxed{34}" "\n#### Check the result", "34"),
        (r"Answer: \boxed{\frac{1}{2}}", "0.5"),
        (r"\boxed{4.5\times10^{33}}", "4.5e33"),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}"),
        (r"\boxed{(x+1)^2}", "x^2+2x+1"),
        ("34", "34"),
        ("Answer: -7", "\u20137"),
        ("Answer: -7", "\u200e-7\u200b"),
        ("Answer: -7", "7-"),
        ("Answer: 1234.5", "1\u2019234.5"),
    ],
)
def test_right_answers(response, label):
    assert grade(response, label) is True


@pytest.mark.parametrize(
    ("response", "label", "verdict"),
    [
        ("", "34", "missing"),
        ("I tried 34 and gave up", "34", "missing"),
        (r"\boxed{34", "34", "missing"),
        ("####", "34", "missing"),
        ("I tried 34\n########", "34", "missing"),
        ("It is 33 or 34.\n####", "34", "wrong"),
        ("It is not 34.\n####", "34", "wrong"),
        ("It is 34.\nNo, it is 35.\n####", "34", "wrong"),
        (r"\boxed{34} or rather \boxed{35}", "34", "wrong"),
        ("Answer: 34\nAnswer: 35", "34", "wrong"),
        ("Answer: -34", "34", "wrong"),
        ("Answer: 3 million", "3", "wrong"),
        ("Answer: 0.0000002", "0.0000001", "wrong"),
        (f"Answer: {10**30 + 1}", str(10**30), "wrong"),
        (r"\boxed{\sqrt{7}}", r"\sqrt{8}", "wrong"),
    ],
)
def test_other_answers(response, label, verdict):
    assert judge(response, label).verdict == verdict


def test_a_tower_times_out_in_any_thread_and_the_grader_recovers():
    with ThreadPoolExecutor(2) as pool:
        assert pool.submit(grade, r"\boxed{\sqrt{4}}", "2").result()
        start = time.monotonic()
        assert pool.submit(judge, r"\boxed{9^{9^{9^9}}}", "34", time_limit=0.5).result().verdict == "timeout"
        assert time.monotonic() - start < 30
    assert grade(r"\boxed{\sqrt{9}}", "3")


def test_the_reward_reads_only_a_finished_response():
    problem = Problem([{"role": "user", "content": r"Is it \boxed{34}?"}], "34")
    attempts = [
        Attempt(problem, text, [], finished)
        for text, finished in [("", True), ("#### 34", False), ("#### 34", True)]
    ]
    assert math_reward(attempts, 0, 1).values == [0, 0, 1]


@pytest.mark.parametrize(
    ("question", "is_any_order_right"),
    [
        ("Find the roots of $x^2 - 5x + 6$.", True),
        ("Solve x^2 - 5x + 6 = 0.", True),
        ("Determine all primes below 5.", True),
        ("For what values of $k$ is the product zero?", True),
        ("Name two primes, in any order.", True),
        ("Sort these numbers: 3, 2.", False),
        ("They are given in no particular order. Sort them.", False),
        ("Find all roots, and list them in increasing order.", False),
        ("Find the roots, the smaller one first.", False),
        ("Find the sum and the product of the roots.", False),
        ("Solve x + y = 5 and y - x = 1.", False),
        ("Find all numbers $a$ and $b$ for which the line fits.", False),
        ("What are the values of $p$ and $q$?", False),
    ],
)
def test_the_problem_tells_whether_a_list_has_an_order(question, is_any_order_right):
    turns = [{"role": "system", "content": "Find all answers."}, {"role": "user", "content": question}]
    attempts = [Attempt(Problem(turns, "2, 3"), text, [], True) for text in ("#### 2,3", "#### 3, 2")]
    assert math_reward(attempts, 0, 1).values == [1, is_any_order_right]
    assert grade("Answer: fig, apple", "apple, fig", problem=question) == is_any_order_right


def test_a_full_width_response_has_a_last_number():
    assert judge("它是７．５", "7.5", unmarked=True).verdict == "correct"


def test_it_grades_from_a_script_without_a_main_guard_and_from_a_pools_daemon(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing\nfrom fp4rl.tasks import grade\n"
        "case = (r'\\boxed{\\sqrt{4}}', '2')\nprint(grade(*case))\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool:\n    print(pool.apply(grade, case))\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "True\nTrue\n"


def test_grading_imports_no_torch():
    code = "import sys, fp4rl.tasks; print(fp4rl.tasks.grade('#### 2', r'\\sqrt{4}'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"


def test_a_worker_that_was_killed_while_idle_is_replaced_and_costs_no_verdict():
    pool = symbolic._Pool()
    assert pool.compare(r"\sqrt{4}", "2", True, 60) is True
    fork, pid = pool._worker.fork()
    pool._idle = [fork]
    os.kill(pid, signal.SIGKILL)
    pool._worker._process.kill()
    eventually(lambda: not pool._worker.is_running)
    assert pool.compare(r"\sqrt{4}", "2", True, 60) is True


def test_a_worker_that_cannot_start_is_no_time_out(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import nothing_like_it")
    monkeypatch.setattr(symbolic, "_PROGRAM", tmp_path / "broken.py")
    with pytest.raises(Fp4rlError, match=r"did not start. To see why, run: .*broken.py"):
        symbolic._Pool().compare("x", "y", True, 5)


def test_a_comparison_is_made_once_and_slow_ones_do_not_wait_for_each_other(monkeypatch):
    asked, all_started = [], threading.Barrier(3, timeout=30)

    def time_out(answer, *_):
        asked.append(answer)
        all_started.wait()

    monkeypatch.setattr("fp4rl.tasks.grading.symbolic._POOL.compare", time_out)
    problem = Problem([], "5")
    attempts = [Attempt(problem, rf"\boxed{{2^{{2^{{10{i % 3}}}}}}}", [], True) for i in range(12)]
    assert math_reward(attempts, 0, 1).metrics["grader_timeouts"] == 12 and len(asked) == 3
