"""Why a W4A4 export of a model that scales each token has a large error. `pytest -s` prints the figures."""

import json

import numpy as np
import pytest
import torch

from fp4rl.chat import Tokenizer
from fp4rl.diagnostics.kl import head_inputs, kl_sums
from fp4rl.export.calibration import calibrate
from fp4rl.models import load_model, locate
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.tasks import PromptSettings, load_prompts
from tests.support.commands import write_rows
from tests.support.models import CPU

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
@pytest.mark.hub
def test_static_scales_move_logprobs_no_further_than_one_bit_of_a_scale_does(shared, tmp_path):
    rows = (shared / "data" / "gsm8k" / "train.jsonl").read_text().splitlines()[:24]
    data, settings = write_rows(tmp_path / "problems.jsonl", map(json.loads, rows)), PromptSettings()
    model, tokenizer = load_model(MODEL, "nvfp4", CPU, trainable=False), Tokenizer.load(locate(MODEL).files)
    prompts = [p.ids for p in load_prompts(settings.load(str(data)), tokenizer, settings, 1000, print)]
    sampler, layers = Sampler(model, 16), model.projections()
    seen = sampler.generate(group_requests(prompts[:6], 1, 0, 0), Sampling(16, tokenizer.stop_ids))
    checked = sampler.generate(group_requests(prompts[8:], 1, 0, 0), Sampling(32, ()))
    tokens = torch.from_numpy(np.concatenate([response.token_ids for response in checked]))
    sampled = torch.from_numpy(np.concatenate([response.sampler_logprobs for response in checked]))
    amax = calibrate(model, seen, model.projections()).amax
    in_bf16 = head_inputs(load_model(MODEL, "bf16", CPU, trainable=False), checked)

    def measure(title, static):
        for name, layer in layers.items():
            layer.store.input_amax = static.get(name)
        states = head_inputs(model, checked)
        gap = float((model.head.logprobs(torch.cat(states), tokens, 1.0)[0] - sampled).abs().mean())
        kl = sum(kl_sums(model, in_bf16, states)) / len(tokens)
        print(f"{title}: gap {gap:.3f}, KL from BF16 {kl:.3f}")
        return gap, kl

    unchanged, kl_by_token = measure("as trained", {})
    exported, kl_static = measure("static scales", amax)
    unclipped, _ = measure("static scales, doubled", {name: 2 * value for name, value in amax.items()})
    for layer in layers.values():
        scale = layer.quantized_weight().scale
        scale.copy_(scale.nextafter(torch.tensor(torch.inf)))
    one_bit, _ = measure("as trained, each weight's outer scale one FP32 step higher", {})
    assert unchanged == 0 and one_bit > 0.2
    # Over the 16 responses, a gap has a standard error of up to 0.04, and a KL of 0.025.
    assert abs(exported - one_bit) < 0.15 and abs(exported - unclipped) < 0.15
    assert kl_static < kl_by_token + 0.1
