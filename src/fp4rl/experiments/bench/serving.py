"""The row that times the server against the sampler alone."""

import json
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fp4rl.chat import Tokenizer
from fp4rl.experiments.bench.arms import random_model, random_prompts
from fp4rl.experiments.bench.session import Session
from fp4rl.experiments.bench.timing import Timing, check, speedup
from fp4rl.response import Response
from fp4rl.runs.clock import peak_memory_gib
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.serving.listening import MISSING_EXTRA, has_extra, listen
from fp4rl.serving.service import Service
from fp4rl.serving.settings import ServerSettings
from fp4rl.train import TrainConfig

_CLIENTS = Path(__file__).with_name("serving_clients.py")
_WARM_UP_TOKENS = 17


def _tokenizer(size: int) -> Tokenizer:
    """Each token's text is its number."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {str(token): token for token in range(size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.decoder = tokenizers.decoders.ByteLevel()
    inner = PreTrainedTokenizerFast(tokenizer_object=words)
    inner.pad_token = "0"
    inner.eos_token = "1"
    return Tokenizer(inner, {})


def _time_clients(plan: dict[str, Any], expected: Sequence[Response]) -> float:
    done = subprocess.run(
        [sys.executable, "-I", _CLIENTS], input=json.dumps(plan), capture_output=True, text=True
    )
    check(done.returncode == 0, f"a client failed with {done.stderr.strip().splitlines()[-1:]}")
    result = json.loads(done.stdout)
    wanted = [[response.token_ids.tolist(), response.sampler_logprobs.tolist()] for response in expected]
    check(result["replies"] == wanted, "the server's tokens or log-probs are not the sampler's")
    return float(result["seconds"])


def serve(session: Session) -> dict[str, Any]:
    """Each client streams one response with its text, ids and log-probs. The arms take turns on the same prompts."""
    if not has_extra():
        return {"value": None, "note": MISSING_EXTRA}
    from fp4rl.serving.server import Server

    shape = session.dense
    work = session.workload(session.sizes.serve)
    model = random_model(session, shape, TrainConfig(recipe=session.recipe()), trainable=False)
    settings = ServerSettings(api_key=secrets.token_hex())
    alone = Sampler(model, work.prompts)
    service = Service(model, _tokenizer(shape.vocabulary), settings)
    warm_up = group_requests(random_prompts(shape, work, 0), 1, 0, 0)
    short = Sampling(min(_WARM_UP_TOKENS, work.new_tokens))
    alone.generate(warm_up, short)
    # Clients come and go one by one, so the server meets the prefills and graphs of smaller batches too.
    for count in range(work.prompts):
        service.worker.sampler.generate(warm_up[: count + 1], Sampling(1))
    runs: dict[str, list[float]] = {f"{work.prompts} streaming clients": [], "Sampler.generate": []}
    served, generated = runs.values()
    with listen(settings.host, 0) as listener, Server(service, listener).in_background():
        for seed in range(1, session.config.repeats + 1):
            prompts = random_prompts(shape, work, seed)
            start = time.perf_counter()
            responses = alone.generate(group_requests(prompts, 1, seed, 0), Sampling(work.new_tokens))
            generated.append(time.perf_counter() - start)
            shared = {"seed": seed, "max_tokens": work.new_tokens, "ignore_eos": True}
            bodies = [shared | {"prompt": prompt} for prompt in prompts]
            plan = {"address": listener.getsockname(), "key": settings.api_key, "bodies": bodies}
            served.append(_time_clients(plan, responses))
            preemptions = alone.preemptions + service.worker.sampler.preemptions
            check(not preemptions, "the sampler ran out of cache")
    timings = [Timing(name, seconds, peak_memory_gib(session.device)) for name, seconds in runs.items()]
    for timing in timings:
        timing.details["tokens_per_second"] = work.prompts * work.new_tokens / timing.seconds
    return speedup(timings[0], timings[1])
