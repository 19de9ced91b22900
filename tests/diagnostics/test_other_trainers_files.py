import numpy as np
import pytest
import torch

from fp4rl.diagnostics.diagnosis import diagnose
from fp4rl.errors import UsageError
from tests.support.commands import results, write_rows

GENERATOR = np.random.default_rng(0)
LEARNER = -GENERATOR.exponential(0.6, (16, 96)) - 0.06
SAMPLER = (LEARNER + GENERATOR.normal(0, 0.016, LEARNER.shape)).clip(max=-1e-3)
KEPT = np.broadcast_to(np.arange(96) % 48 < 24, LEARNER.shape)


def file(tmp_path, **columns):
    rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    return write_rows(tmp_path / "rows.jsonl", [dict(zip(columns, row, strict=True)) for row in rows])


def gap_over(mask):
    return pytest.approx(np.abs(LEARNER - SAMPLER)[mask].mean())


def test_a_mapped_field_must_exist_and_a_repeated_flag_adds_up(tmp_path):
    path = file(tmp_path, ours=LEARNER, theirs=SAMPLER * KEPT, keep=KEPT)
    both = ("--fields", "learner=ours", "--fields", "sampler=theirs")
    assert results(tmp_path, "diagnose", path, *both, "mask=keep")["gap_mean_abs"] == gap_over(KEPT)
    with pytest.raises(UsageError, match=r"'kepe', but no row.*Did you mean 'keep'"):
        diagnose(path, ["learner=ours", "sampler=theirs", "mask=kepe"])


def test_placeholders_are_counted_and_left_out(tmp_path):
    sampler, real = SAMPLER.copy(), np.ones(LEARNER.shape, bool)
    for place, value in ((np.s_[0], 0), (np.s_[1, 20:60], 0), (np.s_[2, 5:8], -9999), (np.s_[3, 9], -100)):
        sampler[place], real[place] = value, False
    result = diagnose(file(tmp_path, learner_logprobs=LEARNER, sampler_logprobs=sampler)).result
    assert [finding["kind"] for finding in result["findings"]] == ["placeholders"]
    assert (result["placeholder_tokens"], result["gap_mean_abs"]) == (140, gap_over(real))
    with pytest.raises(UsageError, match="1,536 tokens have placeholders"):
        diagnose(file(tmp_path, learner_logprobs=LEARNER, sampler_logprobs=0 * SAMPLER))


def test_the_zeros_of_top_p_are_no_placeholders(tmp_path):
    learner = np.where(np.arange(96) < 40, LEARNER.clip(min=-0.1), LEARNER)
    sampler = np.where(learner > np.log(0.9), 0, learner - np.log(0.9))
    result = diagnose(file(tmp_path, learner_logprobs=learner, sampler_logprobs=sampler)).result
    assert [finding["kind"] for finding in result["findings"]] == ["top_p"]


@pytest.mark.parametrize(
    "masks",
    [
        {"loss_masks": KEPT},
        {"completion_mask": np.ones_like(KEPT), "tool_mask": KEPT},
        {"response_mask": KEPT, "loss_mask": np.ones((16, 120))},
    ],
)
def test_every_known_mask_applies(tmp_path, masks):
    result = diagnose(file(tmp_path, log_probs=LEARNER, rollout_log_probs=SAMPLER * KEPT, **masks)).result
    assert result["gap_mean_abs"] == gap_over(KEPT) and not result["findings"]
    assert result["masks"] == [name for name, mask in masks.items() if mask.shape == KEPT.shape]


def test_a_dialogue_has_the_statistics_of_its_sampled_tokens_alone(tmp_path):
    sides = {"learner_logprobs": LEARNER, "sampler_logprobs": SAMPLER}
    advantage = np.sign(LEARNER[:, 0] + 0.5)
    dialogue, joined = (
        diagnose(file(tmp_path, advantage=advantage, **columns)).result
        for columns in (
            {name: side * KEPT for name, side in sides.items()} | {"loss_mask": KEPT * 1},
            {name: side[:, KEPT[0]] for name, side in sides.items()},
        )
    )
    assert dialogue["masks"] == ["loss_mask"]
    for name in joined.keys() - {"masks", "notes"}:
        assert dialogue[name] == joined[name], name


@pytest.mark.parametrize(
    ("position", "kind"), [(0, "first_token"), (48, "resumed_token"), (71, "last_token")]
)
def test_a_fault_at_the_edge_of_a_turn_is_placed(tmp_path, position, kind):
    learner = LEARNER - (np.arange(96) == position)
    path = file(
        tmp_path, learner_logprobs=learner * KEPT, sampler_logprobs=SAMPLER * KEPT, loss_mask=KEPT * 1
    )
    assert [finding["kind"] for finding in diagnose(path).result["findings"]] == [kind]


def test_nemo_rls_files_need_no_flags(tmp_path):
    wanted = np.arange(16) % 4 > 0
    columns = {"prev_logprobs": LEARNER, "generation_logprobs": SAMPLER, "token_loss_mask": KEPT}
    columns |= {"sample_loss_mask": wanted * 1.0, "advantages": np.sign(LEARNER[:, :1] + 0.5) * KEPT}
    result = diagnose(file(tmp_path, **{name: values[:, None] for name, values in columns.items()})).result
    assert result["gap_mean_abs"] == gap_over(KEPT & wanted[:, None]) and result["region_bad_below"] > 0


@pytest.mark.parametrize("is_zipped", [True, False])
def test_a_torch_file_is_named_and_never_opened(tmp_path, is_zipped):
    torch.save({"samples": []}, tmp_path / "dump.jsonl", _use_new_zipfile_serialization=is_zipped)
    with pytest.raises(UsageError, match=r"PyTorch file.*weights_only=True"):
        diagnose(tmp_path / "dump.jsonl")
