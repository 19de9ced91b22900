"""diagnose --model, which gives an outside sampler's file its learner."""

import pytest

from fp4rl.chat import Tokenizer
from fp4rl.models import load_model
from tests.support.commands import results, status, write_rows
from tests.support.models import CPU
from tests.support.responses import sample

PROMPT = "What is 1 + 2?\n"


@pytest.fixture(scope="module")
def responses(tiny_model):
    prompts = Tokenizer.load(tiny_model).encode([PROMPT])
    return sample(load_model(tiny_model, "nvfp4", CPU), prompts, 3, 6, 1.0, stop_ids=())


def plain(response):
    lists = {"token_ids": response.token_ids.tolist(), "sampler_logprobs": response.sampler_logprobs.tolist()}
    return {"prompt_ids": response.prompt_ids} | lists


def as_llama_server(response):
    pairs = zip(response.token_ids.tolist(), response.sampler_logprobs.tolist(), strict=True)
    return {
        "prompt": PROMPT,
        "tokens_evaluated": len(response.prompt_ids),
        "tokens": response.token_ids.tolist(),
        "completion_probabilities": [{"id": i, "logprob": p} for i, p in pairs],
    }


@pytest.mark.parametrize("row_of", [plain, as_llama_server])
def test_the_model_scores_what_was_sampled(tiny_model, responses, tmp_path, row_of):
    file = write_rows(tmp_path / "rows.jsonl", map(row_of, responses))
    command = ("diagnose", file, "--model", tiny_model, "--device", "cpu", "--recipe")
    same = results(tmp_path, *command, "nvfp4", "--report", tmp_path / "page.html")
    assert (same["tokens"], same["gap_max_abs"]) == (18, 0) and (tmp_path / "page.html").exists()
    assert results(tmp_path, *command, "nvfp4", "--temperature", 2)["gap_max_abs"] > 0


def test_tokens_without_a_sure_log_prob_are_masked(tiny_model, responses, tmp_path):
    reply = as_llama_server(responses[0])
    reply["tokens"] = [5, 6, 7, 7, 8, 9]
    reply["completion_probabilities"] = [{"id": token, "logprob": -1.0} for token in (5, 7, 8, 9)]
    file = write_rows(tmp_path / "rows.jsonl", [reply])
    assert results(tmp_path, "diagnose", file, "--model", tiny_model, "--device", "cpu")["tokens"] == 3


@pytest.mark.parametrize(
    ("row_of", "changes", "words"),
    [
        (plain, {"prompt_ids": None}, "prompt_ids is None"),
        (plain, {"token_ids": [10**6]}, "list of ids below"),
        (plain, {"prompt_ids": [1] * 5000}, "4096 positions"),
        (plain, {"sampler_logprobs": [-1]}, "lengths must be equal"),
        (as_llama_server, {"completion_probabilities": None}, "n_probs"),
        (as_llama_server, {"tokens": []}, "return_tokens"),
        (as_llama_server, {"tokens_evaluated": 99}, "had 99"),
    ],
)
def test_a_row_that_cannot_be_scored_is_named(
    tiny_model, responses, tmp_path, capsys, row_of, changes, words
):
    file = write_rows(tmp_path / "rows.jsonl", [row_of(responses[0]), row_of(responses[1]) | changes])
    assert status("diagnose", file, "--model", tiny_model) == 2
    printed = capsys.readouterr()
    assert f"{file}, row 2" in printed.err and words in printed.err and not printed.out


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--recipe", "nvfp4"), "come with --model"), (("--model", "m", "--fields", "learner=x"), "Remove one")],
)
def test_settings_that_would_be_ignored_are_refused(tmp_path, capsys, flags, words):
    assert status("diagnose", tmp_path / "rows.jsonl", *flags) == 2
    assert words in capsys.readouterr().err
