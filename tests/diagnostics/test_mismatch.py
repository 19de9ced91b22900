import pytest
import torch
import yaml

from fp4rl.diagnostics.kl import head_inputs, kl_sums, layer_harm
from fp4rl.diagnostics.layer_statistics import operand_statistics
from fp4rl.models import load_model
from fp4rl.recipes import get_recipe
from tests.support.commands import results
from tests.support.models import CPU, random_decoder, save_with_tokenizer, transformers_model
from tests.support.responses import sample


def test_the_table_for_experts_and_an_override_ready_to_paste(tiny_moe, tmp_path, capsys, device):
    sizes = ("--prompts", 6, "--max-new-tokens", 12, "--sensitive", 2, "--device", device)
    result = results(tmp_path, "mismatch", "--model", tiny_moe, "--data", "arithmetic", *sizes)
    keys = ("learner", "sampler", "kv_cache", "exact", "routing_replay")
    rows = {tuple(row[key] for key in keys): row for row in result["rows"]}
    exact, mixed = rows["nvfp4", "nvfp4", "bf16", True, False], rows["bf16", "nvfp4", "bf16", False, False]
    assert exact["gap_max_abs"] == 0 < exact["kl_from_bf16"]
    assert mixed["gap_mean_abs_interval"][0] < mixed["gap_mean_abs"] < mixed["gap_mean_abs_interval"][1]
    assert mixed["routing_flip_rate"] > 0 == rows["nvfp4", "nvfp4", "bf16", False, True]["routing_flip_rate"]
    assert rows["nvfp4", "nvfp4", "fp8", False, False]["gap_mean_abs"] > 0
    assert rows["nvfp4-per-tensor", "nvfp4-per-tensor", "bf16", False, False]["gap_mean_abs"] > 0
    ladder = [
        rows[name, name, "bf16", False, False]["kl_from_bf16"] for name in ("bf16", "nvfp4-w4a16", "nvfp4")
    ]
    assert 0 == ladder[0] < ladder[1] < ladder[2]
    assert result["sensitive"]["row"]["kl_from_bf16"] < ladder[2]
    pasted = yaml.safe_load(capsys.readouterr().out.partition("For a --config file:")[2])["recipe"]
    assert get_recipe(pasted).name == result["sensitive"]["row"]["learner"]


def test_the_kl_equals_that_of_transformers_logits(tmp_path):
    theirs = [transformers_model("qwen3") for _ in range(2)]
    theirs[1].lm_head.load_state_dict(theirs[0].lm_head.state_dict())
    ours = [
        load_model(save_with_tokenizer(model, tmp_path / str(n)), "bf16", CPU)
        for n, model in enumerate(theirs)
    ]
    (response,) = sample(ours[0], [(5, 6, 7)], 1, stop_ids=())
    ids = torch.tensor([[5, 6, 7, *response.token_ids[:-1]]])
    p, q = (model(ids).logits[0, 2:].detach().log_softmax(-1) for model in theirs)
    # BF16 activations against FP32.
    wanted = pytest.approx([float((p.exp() * (p - q)).sum())], rel=0.02)
    assert kl_sums(ours[0], *(head_inputs(model, [response]) for model in ours)) == wanted


def test_a_layer_with_planted_outliers_ranks_first():
    reference = random_decoder("bf16")
    layer = reference.layers[1].mlp
    with torch.no_grad():
        # Huge weights on inputs that are always zero change nothing in BF16, but flush their blocks in FP4.
        layer.gate_up_proj.weight[::16] = 0
        layer.down_proj.weight[:, ::16] = 30
        layer.down_proj.weight[:, torch.arange(160) % 16 > 0] *= 3
    reference.sync()
    harm = layer_harm(reference, reference.twin("nvfp4-w4a16"), sample(reference))
    assert next(iter(harm)) == "layers.1.mlp.down_proj" and len(harm) == 8


def test_underflow_and_saturation_by_hand():
    x = torch.zeros(1, 32)
    # The second block's scale, 100, rounds down to 96, so its largest element is clipped and its smallest lost.
    x[0, 0], x[0, 16], x[0, 17] = 2688, 600, 1
    model = random_decoder()
    found = operand_statistics(x, model.recipe.weight, model.backend)
    assert found == pytest.approx(
        {"underflow": 1 / 32, "saturation": 1 / 32, "error": 577 / float(x.square().sum())}
    )
