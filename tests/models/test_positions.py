"""Rotary scaling, and the bound that keeps longrope exact."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import ModelConfig, load_model, prompt_room
from fp4rl.models.files.checkpoint import write_config
from fp4rl.models.network.rotary import rotary_tables
from tests.models.test_against_transformers import their_logprobs
from tests.support.compare import assert_same
from tests.support.models import ARCHITECTURES, CPU, YARN, transformers_model
from tests.support.published import PUBLISHED
from tests.support.responses import random_responses, sample, sampler_logprobs

QWEN3, PHI4 = ARCHITECTURES["qwen3"], ARCHITECTURES["phi4-mini"]
LONGROPE = PHI4["rope_scaling"]
ALWAYS_LONG = LONGROPE | {"short_factor": LONGROPE["long_factor"]}
# Each with its usable positions.
CASES = {
    "yarn, version 5": (QWEN3 | {"rope_parameters": YARN | {"rope_theta": 1e6}}, 1024),
    "yarn, factor alone": (QWEN3 | {"rope_scaling": {"type": "yarn", "factor": 2}}, 1024),
    "yarn, null factor": (QWEN3 | {"rope_scaling": YARN | {"factor": None}}, 512),
    "yarn, own ramp": (
        QWEN3 | {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}},
        1024,
    ),
    "yarn, own amplitude": (QWEN3 | {"rope_scaling": YARN | {"attention_factor": 0.8}}, 1024),
    "yarn, mscale": (QWEN3 | {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}}, 1024),
    "linear": (QWEN3 | {"rope_scaling": {"type": "linear", "factor": 2.0}}, 512),
    "dynamic": (QWEN3 | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 512),
    "longrope, called yarn": (PHI4 | {"rope_scaling": LONGROPE | {"type": "yarn"}}, 256),
    "longrope, own factor": (PHI4 | {"rope_scaling": LONGROPE | {"factor": 3.0}}, 256),
    "longrope, always long": (PHI4 | {"rope_scaling": ALWAYS_LONG}, 8192),
    "partial, version 5": (
        ARCHITECTURES["phi3"] | {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
        512,
    ),
    "smollm3's own theta": (ARCHITECTURES["smollm3"], 1024),
} | {
    name: (PUBLISHED[name], usable)
    for name, usable in {
        "Mistral-7B-v0.1": 32768,
        "Phi-3-mini-4k": 4096,
        "Phi-3.5-mini": 4096,
        "Phi-4-mini": 4096,
        "Qwen3-4B with YaRN": 131072,
    }.items()
}


def their_tables(stated, positions):
    config = AutoConfig.for_model(**copy.deepcopy(stated) | {"num_hidden_layers": 1})
    with torch.device("meta"):
        rotary = type(AutoModelForCausalLM.from_config(config).model.rotary_emb)
    return [table[0].chunk(2, -1)[0] for table in rotary(config)(torch.zeros(1), positions[None])]


@pytest.mark.parametrize("case", CASES)
def test_the_tables_are_transformers_own_up_to_the_last_position_and_after_saving(tmp_path, case):
    stated, usable = CASES[case]
    config = ModelConfig.from_dict(stated)
    assert config.max_positions == usable
    write_config(tmp_path, config)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert ModelConfig.from_dict(saved) == config
    attention = config.layers[0].mixer
    tables = rotary_tables(attention, usable, CPU)
    positions = torch.linspace(0, usable - 1, 100).long()
    for file in (stated, saved):
        for ours, theirs in zip(tables, their_tables(file, positions), strict=True):
            # The FP32 frequencies, all at most 1, may differ in their last bits, and an angle grows with its position.
            errors = (ours[positions, : attention.rotary.channels // 2] - theirs).abs()
            assert (errors <= 4e-7 * (1 + positions[:, None])).all()


def test_a_bounded_model_says_so_and_is_right_up_to_its_bound(tmp_path):
    reason = "longrope"
    (theirs := transformers_model("phi4-mini", original_max_position_embeddings=12)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=f"Only 12 of .*{reason}"):
        assert prompt_room(tmp_path, 8) == 4
    with pytest.warns(UserWarning, match=reason):
        ours = load_model(tmp_path, "bf16", CPU)
    responses = sample(ours, [(1, 2, 3, 4)], 2, 8, 1.0, ())
    assert_same(Learner(ours).run(responses).logprobs, sampler_logprobs(responses))
    # We round to BF16 between operations and the oracle does not.
    assert (their_logprobs(theirs, responses[0]) - sampler_logprobs(responses)[0]).abs().mean() < 0.015
    with pytest.raises(UsageError, match="12 positions"):
        sample(ours, [(1, 2, 3, 4)], 1, 9)
    with pytest.raises(UsageError, match=f"takes 13 positions.*{reason}"):
        Learner(ours).run(random_responses([(1, 2, 3, 4)], [10]))


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("qwen3-yarn", {"rope_parameters": {"rope_theta": 1e6}}, "Move the scaling into rope_parameters"),
        ("qwen3", {"rope_scaling": {"type": "yarn"}}, "factor is None"),
        ("qwen3", {"rope_scaling": YARN | {"factor": 1e9}}, "factor of the model's YaRN"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "one mapping for all layers"),
        ("mistral", {"sliding_window": "wide"}, "sliding_window is 'wide'"),
        ("mistral", {"layer_types": ["linear_attention"]}, "linear_attention"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"rope_parameters": YARN}, "have only full_attention and sliding_attention"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3.5", {"model_type": "qwen3_5"}, "text_config"),
        ("phi4-mini", {"partial_rotary_factor": 0.5}, "short_factor must list 8"),
        ("phi4-mini", {"partial_rotary_factor": 0.1}, "partial_rotary_factor"),
        ("phi3", {"model_type": "phimoe"}, "model_type is 'phimoe'"),
    ],
)
def test_what_cannot_be_honoured_is_named(architecture, changes, message):
    with pytest.raises(UsageError, match=message):
        ModelConfig.from_dict(ARCHITECTURES[architecture] | changes)
