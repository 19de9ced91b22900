import os
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fp4rl.cli.prepare import _show
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import load_model, locate
from fp4rl.models.files.calibration import CALIBRATION_FILE
from fp4rl.models.files.static_scales import SCALES_FILE
from fp4rl.preparation import KL_BY_STAGE, Preparation, PrepareConfig, compensation, read_report
from fp4rl.recipes import get_recipe
from fp4rl.response import Response
from fp4rl.sampler import Sampler
from tests.support.commands import results, status, write_rows

SMALL = {"data": "arithmetic:0-9", "max_new_tokens": 4, "batch_size": 16, "recipe": "nvfp4-hopper-fast"}


def flags(**settings):
    return [
        part for name, value in (SMALL | settings).items() for part in (f"--{name}".replace("_", "-"), value)
    ]


def test_distillation_lowers_the_held_out_kl_and_leaves_an_ordinary_model(tiny_moe, tmp_path, device, capsys):
    from transformers import AutoModelForCausalLM

    out, enough = tmp_path / "prepared", {"data": "arithmetic:0-19", "max_new_tokens": 8, "samples": 1}
    report = results(
        tmp_path,
        "prepare",
        *flags(model=tiny_moe, out=out, device=device, distill_steps=12, lr=3e-4, **enough),
    )
    assert 0 < report["kl_distilled"] < report["kl_calibrated"] != report["kl_rounded"]
    assert report == read_report(out) and sorted(path.name for path in tmp_path.iterdir()) == [
        out.name,
        "results.json",
    ]
    assert report["kl_spared"] < report["kl_calibrated"] and get_recipe(report["sparing_recipe"]).overrides
    assert "kl_distilled" in capsys.readouterr().out
    for share, is_recommended in ((0.5, True), (0.99, False)):
        _show(report | {"kl_spared": share * report["kl_calibrated"]})
        printed = capsys.readouterr().out
        assert [text in printed for text in (report["projections"][0]["name"], "overrides:")] == [
            is_recommended
        ] * 2
    assert (
        AutoModelForCausalLM.from_pretrained(out)
        and (prepared := load_model(out, device=device)).input_moments()
    )
    assert prepared.key_means.abs().max() > 0


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_drafts_cannot_change_the_responses_that_it_learns_from(tiny_model, tmp_path, device, lora_rank):
    settings = {"model": str(tiny_model), "out": str(tmp_path / "out"), "device": str(device)}
    models = Preparation(PrepareConfig(**SMALL, **settings, lora_rank=lora_rank)).models
    sampler = Sampler(models.sampling_model())
    assert sampler.model.backend.exact or sampler.speculate == "off"


def test_calibration_alone_needs_no_labels_and_keeps_the_masters(tiny_model, tmp_path, make):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"What is {a} + 1?"} for a in range(9)])
    common = {"data": data, "device": "cpu", "distill_steps": 0}
    first = results(tmp_path, "prepare", *flags(model=tiny_model, out=tmp_path / "once", **common))
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny_model, tmp_path / "once"))
    assert first["kl_distilled"] is None and all(torch.equal(before[name], after[name]) for name in before)
    assert all(first["seconds"][stage] > 0 for stage in ("load", "sample", "calibrate", "save", "checksum"))
    assert first["model_fingerprint"] == locate(tiny_model).fingerprint()
    again = results(tmp_path, "prepare", *flags(model=tmp_path / "once", out=tmp_path / "twice", **common))
    assert (again["kl_rounded"], again["kl_calibrated"]) == (first["kl_rounded"], first["kl_calibrated"])
    assert "prepared for nvfp4-hopper-fast" in make(model=str(tmp_path / "once"), recipe="nvfp4").messages[0]
    assert not make(model=str(tmp_path / "once"), recipe="nvfp4-hopper").messages


def test_a_cache_alone_is_prepared_without_blaming_a_projection(tiny_model, tmp_path, capsys):
    chosen = {"recipe": "bf16", "kv_cache": "nvfp4", "distill_steps": 0, "problems": 16, "device": "cpu"}
    report = results(tmp_path, "prepare", *flags(model=tiny_model, out=tmp_path / "out", **chosen))
    assert report["projections"] == [] and "Sparing" not in capsys.readouterr().out


def test_compensation_that_does_harm_is_undone(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compensation, "compensated", lambda weights, *_: (-weights, weights[:, 0].abs()))
    for when in ("never", "always"):
        settings = {"out": tmp_path / when, "device": "cpu", "distill_steps": 0, "compensate": when}
        report = results(tmp_path, "prepare", *flags(model=tiny_model, **settings))
    assert report["kl_compensated"] > report["kl_calibrated"] and "(undone)" in capsys.readouterr().out
    for name in ("model.safetensors", CALIBRATION_FILE):
        torch.testing.assert_close(
            *(load_file(tmp_path / when / name) for when in ("never", "always")), rtol=0, atol=0
        )


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_distillation_that_does_harm_is_undone(tiny_model, tmp_path, device, capsys, lora_rank):
    common = {"model": tiny_model, "device": device, "problems": 32, "samples": 1, "compensate": "always"}
    common |= {"recipe": "nvfp4-mixed", "lora_rank": lora_rank}
    results(tmp_path, "prepare", *flags(out=tmp_path / "without", distill_steps=0, **common))
    harmful = flags(out=tmp_path / "with", distill_steps=3, lr=0.1, **common)
    report = results(tmp_path, "prepare", *harmful)
    assert not report["is_distilled"] and f"{report['kl_distilled']:.4g} (undone)" in capsys.readouterr().out
    assert "distillation" not in (tmp_path / "with/README.md").read_text()
    probe = [Response((5, 6, 7), np.arange(3, 12))]
    models = (load_model(tmp_path / name, device=device) for name in ("without", "with"))
    assert torch.equal(*(Learner(model).run(probe).logprobs for model in models))


def test_undoing_a_resumed_distillation_also_restores_the_static_scales(tiny_model, tmp_path):
    def preparation(out, **changes):
        settings = SMALL | {"model": str(tiny_model), "device": "cpu", "problems": 32, "samples": 1}
        settings |= {"recipe": "nvfp4-mixed", "static_scales": True, "compensate": "always"}
        return Preparation(PrepareConfig(out=str(tmp_path / out), **settings | changes), lambda _: None)

    preparation("without", distill_steps=0).prepare()
    whole = preparation("whole", distill_steps=4, lr=0.1).prepare()
    for tick in preparation("with", distill_steps=4, lr=0.1).run():
        if tick.row and tick.done == 1:
            os.kill(os.getpid(), signal.SIGTERM)
    resumed = preparation("with", distill_steps=4, resume=True)
    report = resumed.prepare()
    assert not report["is_distilled"] and all(report[name] == whole[name] for name in KL_BY_STAGE)
    for name in ("model.safetensors", SCALES_FILE):
        assert (tmp_path / "with" / name).read_bytes() == (tmp_path / "without" / name).read_bytes()


def test_an_interrupted_preparation_resumes_to_the_same_bits(tiny_model, tmp_path, monkeypatch):
    def measure_and_keep(self):
        self._measure("distilled")
        return ()

    # Undone distillations would leave equal weights whatever they had learned.
    monkeypatch.setattr(Preparation, "_keep_or_undo_distillation", measure_and_keep)

    def preparation(out, **changes):
        settings = (
            SMALL | {"model": str(tiny_model), "device": "cpu", "distill_steps": 4, "lr": 1e-3} | changes
        )
        return Preparation(PrepareConfig(out=str(tmp_path / out), **settings), lambda _: None)

    whole, cut = preparation("whole").prepare(), preparation("cut")
    for tick in cut.run():
        if tick.row and tick.done == 1:
            os.kill(os.getpid(), signal.SIGTERM)
    assert cut.stop_signal == signal.SIGTERM and not (tmp_path / "cut").exists()
    with pytest.raises(UsageError, match="Add --resume"):
        preparation("cut")
    with pytest.raises(UsageError, match="alter the preparation's lr"):
        preparation("cut", resume=True, lr=1)
    samples = tmp_path / "cut.unfinished/rollouts.jsonl"
    intact = samples.read_bytes()
    samples.write_bytes(intact[:-20])
    with pytest.raises(UsageError, match=r"rollouts\.jsonl is damaged"):
        preparation("cut", resume=True)
    samples.write_bytes(intact)
    resumed = preparation("cut", resume=True)
    assert resumed.progress.step == 2
    same = ("kl_rounded", "kl_calibrated", "kl_distilled", "kl_by_step", "projections", "distilled_tokens")
    report = resumed.prepare()
    assert [report[name] for name in same] == [whole[name] for name in same]
    assert len({(tmp_path / out / "model.safetensors").read_bytes() for out in ("whole", "cut")}) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"max_prompt_tokens": 1}, "too long"),
        ({"data": "arithmetic:1-1"}, "one usable prompt"),
        ({"recipe": "bf16"}, "nothing to prepare"),
        ({"distill_steps": -1}, "distill_steps"),
        ({"lr": -1}, "lr"),
        ({"samples": 100_000_000}, "samples"),
    ],
)
def test_bad_input_is_refused_before_any_work(tiny_model, tmp_path, capsys, changes, cause):
    assert status("prepare", *flags(model=tiny_model, out=tmp_path / "out", device="cpu", **changes)) == 2
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())
