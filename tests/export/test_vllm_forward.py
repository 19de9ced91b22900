"""A whole forward pass of a mixed export, in vLLM's own GPU kernels."""

import numpy as np
import pytest
import torch

from fp4rl.backends import get_backend
from fp4rl.diagnostics.served import load_export
from fp4rl.export import ExportConfig, export_model
from fp4rl.learner import Learner
from fp4rl.models import load_model, locate
from fp4rl.models.files.nvfp4 import DIALECTS
from tests.support.models import CPU, save_with_tokenizer, transformers_model
from tests.support.responses import sample
from tests.support.vllm_scores import logprobs_in_vllm, skip_without_vllm
from tests.support.wrapped import save_wrapped

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Only .* positions")]
# vLLM's 4-bit kernels want multiples of 128.
WIDTHS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES = {"qwen3": WIDTHS, "qwen3-moe": WIDTHS | {"moe_intermediate_size": 128, "num_experts": 8}}
SHAPES["qwen3.5"] = WIDTHS | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}


def card_family():
    capability = torch.cuda.get_device_capability()
    if capability >= (10, 0):
        return "Blackwell"
    return "Hopper" if capability >= (8, 9) else "Ampere"


def logprobs(model, responses):
    scored = Learner(model).run(responses).logprobs.numpy()
    return np.concatenate([row[: len(response)] for row, response in zip(scored, responses, strict=True)])


@pytest.mark.parametrize("form", DIALECTS)
@pytest.mark.parametrize("architecture", SHAPES)
def test_vllm_computes_what_the_export_says_for_this_card(tmp_path, architecture, form):
    skip_without_vllm()
    source = tmp_path / "source"
    if architecture == "qwen3.5":
        save_wrapped(architecture, source, **SHAPES[architecture])
    else:
        save_with_tokenizer(transformers_model(architecture, **SHAPES[architecture]), source)
    out = tmp_path / "out"
    sizes = {"prompts": 8, "max_new_tokens": 16, "data": "arithmetic", "device": "cpu", "prepare": "none"}
    record = export_model(
        ExportConfig(model=str(source), out=str(out), format=form, recipe="nvfp4-mixed", **sizes)
    )
    (computes,) = (way["computes"] for way in record["served"] if card_family() in way["cards"])
    served = load_export(locate(out), computes, CPU, get_backend("reference", CPU), "auto")
    responses = sample(served, [tuple(range(5, 20)), (7, 8)], 4, 32, 1.0, stop_ids=())

    ours = logprobs(served, responses)
    from_vllm = np.abs(ours - logprobs_in_vllm(out, responses)).mean()
    from_unrounded = np.abs(ours - logprobs(load_model(source, "bf16", CPU), responses)).mean()
    print(
        f"{architecture} in {form}, {computes}: mean |gap| {from_vllm:.4f} from vLLM, {from_unrounded:.4f} from BF16"
    )
    # Rounding activations magnifies the kernels' last bits to the size of its own noise, which is only a part of
    # the distance from BF16. One misread scale goes far beyond that.
    assert from_vllm < from_unrounded
