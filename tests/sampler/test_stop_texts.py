import json

from fp4rl.learner import Learner
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.sampler.stops import StopTexts
from tests.support.chat import chatml_tokenizer
from tests.support.commands import status
from tests.support.compare import assert_same
from tests.support.models import random_decoder
from tests.support.responses import sampler_logprobs


def test_the_token_that_completes_a_text_ends_the_response(device):
    model, tokenizer = random_decoder("nvfp4", device=device), chatml_tokenizer()
    stops, requests = StopTexts(["</answer>", "é", "A"], tokenizer), group_requests([(3, 4)], 24, 0, 0)
    (ids,) = tokenizer.encode(["x</answer>yé"])
    assert [
        stops.completed_by(*parts) for parts in ((ids[:4], ids[4:]), (ids[-3:-1], ids[-1:]), ((), ids[:9]))
    ] == [6, 1, None]
    free, cut = (Sampler(model).generate(requests, Sampling(24, stop_texts=own)) for own in (None, stops))
    for whole, response in zip(free, cut, strict=True):
        ids = whole.token_ids.tolist()
        texts = tokenizer.decode([ids[:count] for count in range(25)], special_tokens=True)
        end = next((count for count, text in enumerate(texts) if "A" in text or "é" in text), None)
        assert response.token_ids.tolist() == ids[:end] and response.finished == (end is not None)
    assert len({response.finished for response in cut}) == 2
    assert_same(Learner(model).run(cut).logprobs, sampler_logprobs(cut))


def test_train_and_eval_stop_alike(make, tmp_path):
    (trainer := make(stop=tuple("0123456789"), steps=1, temperature=0.3)).train()
    flags = ("--data", "arithmetic:0-9:test", "--temperature", 0, "--max-new-tokens", 4, "--device", "cpu")
    assert (
        status(
            "eval",
            "--model",
            tmp_path / "run",
            "--trust-run-code",
            *flags,
            "--responses",
            tmp_path / "out.jsonl",
        )
        == 0
    )
    rows = [
        *trainer.folder.rows("rollouts.jsonl"),
        *map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()),
    ]
    assert all(len(row["text"]) == 1 == row.get("tokens", len(row.get("token_ids", ()))) for row in rows)
