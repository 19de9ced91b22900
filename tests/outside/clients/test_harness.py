"""lm-evaluation-harness, on tasks in local files."""

import json

import lm_eval
import numpy as np
import pytest
from lm_eval.tasks import TaskManager

from fp4rl.learner import Learner
from fp4rl.response import Response

ROWS = [
    {"question": "What is 1 + 2?", "choices": ["three", "4", "a fig"], "label": 0, "answer": "3"},
    {"question": "What is 2 + 2?", "choices": ["3", "four", "a plum"], "label": 1, "answer": "4"},
]


@pytest.fixture
def evaluate(served, tmp_path):
    def evaluate(task, model, path, arguments, **options):
        rows = tmp_path / "rows.jsonl"
        rows.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
        files = {"data_files": {"test": str(rows)}, "cache_dir": str(tmp_path / "cache")}
        data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (tmp_path / "sums.yaml").write_text(
            json.dumps({"task": "sums", "doc_to_text": "question"} | data | task)
        )
        arguments = {"model": "tiny", "base_url": f"{served.url}/{path}", "max_retries": 1} | arguments
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        return lm_eval.simple_evaluate(
            model, arguments, ["sums"], task_manager=manager, bootstrap_iters=0, **options
        )

    return evaluate


@pytest.mark.parametrize("arguments", [{}, {"batch_size": 4, "num_concurrent": 2}], ids=["singly", "batched"])
def test_multiple_choice_gets_the_learners_logprobs(served, evaluate, arguments):
    task = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    task["metric_list"] = [{"metric": "acc"}]
    results = evaluate(
        task, "local-completions", "completions", {"tokenizer": str(served.folder)} | arguments
    )
    samples = results["samples"]["sums"]
    assert len(samples) == len(ROWS)
    for sample in samples:
        for (question, choice), (score, is_greedy) in zip(
            sample["arguments"], sample["filtered_resps"], strict=True
        ):
            prompt, whole = served.tokenizer.encode([question, question + choice])
            response = Response(prompt, np.array(whole[len(prompt) :]))
            assert score == sum(Learner(served.model).run([response]).logprobs[0].tolist()) and not is_greedy


def test_generation_through_chats(evaluate, dictate):
    dictate("3", "3")
    task = {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n"]},
    }
    task["metric_list"] = [{"metric": "exact_match"}]
    results = evaluate(task, "local-chat-completions", "chat/completions", {}, apply_chat_template=True)
    assert results["results"]["sums"]["exact_match,none"] == 0.5
