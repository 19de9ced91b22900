"""How many rows a pass gets, with a GPU's costs for a 3B."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fp4rl.models import Decoder, ModelConfig
from fp4rl.sampler import Sampling
from fp4rl.sampler.burst import Decoded
from fp4rl.sampler.decoding import graph_batch_size
from fp4rl.sampler.drafts import costs
from fp4rl.sampler.drafts.planning import Planner
from tests.support.published import PUBLISHED


@pytest.fixture
def planner(monkeypatch):
    monkeypatch.setitem(costs._SPEEDS, "cpu", costs._SPEEDS["cuda"])
    model = Decoder(ModelConfig.from_dict(PUBLISHED["SmolLM3-3B"]), "nvfp4-hopper-w4a8", torch.device("cpu"))
    return Planner(costs.PassCosts(model, model.new_cache(), has_drafter=True), graph_batch_size)


def running(count, **sampling):
    return [
        SimpleNamespace(prefix=SimpleNamespace(tokens=()), generated=4000, sampling=Sampling(9, **sampling))
    ] * count


def burst(planner, size, chance, tokens=16, seconds=None):
    chances = np.full((64, 7), chance, np.float32).cumprod(1)
    planner.note_burst(size, 16, Decoded(np.full(size.sequences, tokens), None, {}, None, chances, seconds))


def test_depth_follows_the_drafts_chances_and_the_number_running(planner):
    depths = {}
    for chance in (0.01, 0.6, 0.99):
        burst(planner, planner.choose(running(16)), chance)
        sizes = [planner.choose(running(count)) for count in (16, 128)]
        depths[chance] = [size.has_drafts * size.rows / size.sequences for size in sizes]
    assert depths[0.01] == [0, 0]
    assert depths[0.99][0] > depths[0.6][0] > depths[0.6][1] > 1
    assert planner.choose(running(256)).rows == 768
    assert planner.choose(running(128, top_p=0.9)).rows == 256


def test_a_size_that_proves_slow_is_left_and_later_tried_again(planner):
    plain = planner.choose(running(16))
    burst(planner, plain, 0.6, seconds=16 * planner.costs.seconds(plain))
    first = planner.choose(running(16))
    burst(planner, first, 0.6, seconds=160 * planner.costs.seconds(first))
    assert planner.choose(running(16)) != first
    for _ in range(300):
        burst(planner, plain, 0.6, seconds=16 * planner.costs.seconds(plain))
    assert planner.choose(running(16)) == first


def test_fitting_gets_a_small_share_of_the_time_until_drafts_save_some(planner):
    plain, updates = planner.choose(running(16)), {}
    for tokens in (16, 32):
        updates[tokens] = 0
        for _ in range(200):
            burst(planner, plain, 0, tokens)
            updates[tokens] += planner.pay_for_update()
    share = updates[16] * planner.costs.update_seconds / (200 * 16 * planner.costs.seconds(plain))
    assert 0.0022 < share <= 0.0025
    assert updates[32] > 5 * updates[16]
