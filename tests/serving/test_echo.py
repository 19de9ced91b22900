"""The log-probs of a given text."""

import numpy as np
import pytest

from fp4rl.learner import Learner
from fp4rl.response import Response

PROMPT = list(range(40, 75))


def choices(served, **fields):
    fields = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 3, "seed": 0} | fields
    answer = served.http.post("/v1/completions", json=fields | {"return_token_ids": True})
    assert answer.status_code == 200, answer.text
    return answer.json()["choices"]


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_the_prompts_logprobs_are_the_learners_at_temperature_one(served, temperature):
    (echoed,) = choices(served, temperature=temperature)
    (plain,) = choices(served, temperature=temperature, echo=False)
    scores = Learner(served.model).run([Response(tuple(PROMPT[:1]), np.array(PROMPT[1:]))]).logprobs
    logprobs = echoed["logprobs"]
    assert logprobs["token_logprobs"] == [None, *scores[0].tolist(), *plain["logprobs"]["token_logprobs"]]
    assert logprobs["top_logprobs"][0] is None
    assert logprobs["top_logprobs"][len(PROMPT) :] == plain["logprobs"]["top_logprobs"]
    assert echoed["text"] == served.tokenizer.decode([PROMPT], True)[0] + plain["text"]


def test_a_greedy_reply_sent_back_is_the_likeliest_at_each_place_with_the_same_logprobs(served):
    fields = {"temperature": 0, "return_tokens_as_token_ids": True}
    (reply,) = choices(served, echo=False, **fields)
    # More than the server's --top-logprobs.
    (scored,) = choices(served, prompt=PROMPT + reply["token_ids"], max_tokens=0, logprobs=5, **fields)
    assert scored["logprobs"]["token_logprobs"][-3:] == reply["logprobs"]["token_logprobs"]
    listed = scored["logprobs"]["top_logprobs"][-3:]
    assert [max(top, key=top.get) for top in listed] == reply["logprobs"]["tokens"]
    assert {len(top) for top in listed} == {5} and (scored["token_ids"], scored["finish_reason"]) == (
        [],
        "length",
    )


def test_each_choice_repeats_its_own_prompt_and_offsets_point_into_the_text(served):
    prompts = ["What is 1 + 2?", "a"]
    echoed = choices(served, prompt=prompts, n=2)
    plain = choices(served, prompt=prompts, n=2, echo=False)
    for index, (choice, own) in enumerate(zip(echoed, plain, strict=True)):
        prompt, logprobs = prompts[index // 2], choice["logprobs"]
        length = len(choice["prompt_token_ids"])
        assert choice["text"] == prompt + own["text"] and logprobs["text_offset"][length] == len(prompt)
        for token, offset in zip(logprobs["tokens"][:length], logprobs["text_offset"], strict=False):
            assert prompt.startswith(token, offset)
    unscored = choices(served, prompt=prompts, n=2, logprobs=None)
    assert [choice["text"] for choice in unscored] == [choice["text"] for choice in echoed]
    assert choices(served, prompt=[5], max_tokens=0)[0]["logprobs"]["token_logprobs"] == [None]
