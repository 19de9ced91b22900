"""The row that checks our BF16 baseline against transformers."""

from typing import Any

import numpy as np
import torch

from fp4rl.backends import get_backend
from fp4rl.experiments.bench.session import Session
from fp4rl.experiments.bench.timing import check, speedup, time_alternately
from fp4rl.learner import Learner
from fp4rl.models import Decoder
from fp4rl.models.files.parameters import split_parameters
from fp4rl.response import Response


def _transformers_model(session: Session) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    # On a CPU without BF16 instructions, FP32 is by far transformers' faster type.
    has_bf16 = session.device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    with session.device:
        config = AutoConfig.for_model(**session.sizes.dense)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if has_bf16 else torch.float32)


def baseline(session: Session) -> dict[str, Any]:
    """The two models do not fit on one card together, so they are timed one after the other."""
    device, shape = session.device, session.dense
    ids = np.random.default_rng(0).integers(shape.vocabulary, size=(2, session.sizes.sequence_tokens))
    model = Decoder(shape, "bf16", device, get_backend("auto", device, exact=False)).randomize(0)
    responses = [Response((int(row[0]),), row[1:]) for row in ids]
    learner = Learner(model, micro_batch_tokens=ids.size, recompute="none")
    losses = {}

    def our_pass() -> None:
        losses["ours"] = learner.run(responses, lambda _, logprobs: -logprobs.sum() / ids[:, 1:].size).loss

    (ours,) = time_alternately({"bf16, not exact": our_pass}, device, calls=2, rounds=3)
    theirs = _transformers_model(session).train()
    theirs.load_state_dict(dict(split_parameters(shape, model.named_parameters())), strict=False)
    learner = model = None  # type: ignore[assignment]
    for layer in theirs.model.layers if device.type == "cuda" else ():
        layer.compile()
    inputs = torch.from_numpy(ids).to(device)

    def their_pass() -> None:
        loss = theirs(inputs, labels=inputs, use_cache=False).loss
        loss.backward()
        losses["theirs"] = loss.detach()

    name = "transformers, layers compiled" if device.type == "cuda" else "transformers"
    (compiled,) = time_alternately({name: their_pass}, device, calls=2, rounds=3)
    check(abs(losses["ours"] - losses["theirs"]) < 0.01, f"the losses differ: {losses}")
    return speedup(ours, compiled)
