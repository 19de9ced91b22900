"""The estimate of a token's bytes follows what the forward pass really keeps."""

import numpy as np
import pytest

from fp4rl.learner import Learner
from fp4rl.learner.memory import bytes_per_token
from tests.support.adapters import adapted_decoder
from tests.support.memory import bytes_saved_by
from tests.support.models import random_decoder
from tests.support.responses import random_texts


def saved_bytes(model, tokens):
    learner = Learner(model, recompute="none")
    return bytes_saved_by(lambda: learner.run(random_texts(1, tokens), lambda _, logprobs: logprobs.sum()))


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
@pytest.mark.parametrize(("build", "saves"), [(random_decoder, True), (adapted_decoder, False)])
def test_rounded_inputs_save_memory_only_without_adapters(build, saves, architecture):
    models = [build(recipe, architecture) for recipe in ("bf16", "nvfp4-hopper-w4a8")]
    # The difference between two lengths leaves out the weights.
    measured = [saved_bytes(model, 128) - saved_bytes(model, 64) for model in models]
    estimated = [bytes_per_token(model, "none") for model in models]
    assert np.sign(measured[0] - measured[1]) == np.sign(estimated[0] - estimated[1]) == saves
