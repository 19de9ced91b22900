"""A warm start saves, resumes and measures as a run does."""

import os
import shutil
import signal

import pytest
import torch

from fp4rl.errors import Fp4rlError, UsageError
from fp4rl.models import find_model, locate
from fp4rl.runs import RunFolder
from fp4rl.train import TrainConfig, Trainer, WarmStart, WarmStartConfig
from tests.support.commands import status, write_rows

FRESH = {"layers": 1, "width": 64}
SMALL = {"data": "arithmetic:0-3", "steps": 4, "batch_size": 5, "lr": 1e-2, "device": "cpu"}
STOCHASTIC = {"base": "nvfp4", "name": "dithered", "weight": {"format": "nvfp4", "rounding": "stochastic"}}


def make(out, **settings):
    return WarmStart(WarmStartConfig(out=out, **SMALL | settings), lambda _: None)


def finished(out, **settings):
    warm_start = make(out, **settings)
    list(warm_start.run())
    return warm_start


def stored(out):
    rows = [row | {"time_step": 0} for row in RunFolder(out).rows("warmstart.jsonl")]
    return rows, {path.name: path.read_bytes() for path in out.glob("*.safetensors")}


@pytest.mark.parametrize(
    "settings",
    [FRESH | {"recipe": STOCHASTIC, "exact": False}, {"static_scales": True}, {"lora_rank": 2}],
    ids=["fresh", "static", "lora"],
)
def test_a_signal_saves_and_the_resumed_result_is_the_unbroken_one(settings, tiny_model, tmp_path):
    settings = settings if "layers" in settings else settings | {"model": tiny_model}
    finished(tmp_path / "whole", **settings)
    broken = make(tmp_path / "parts", **settings, eval_data="arithmetic:0-9:test", eval_every=1)
    for _ in broken.run():
        os.kill(os.getpid(), signal.SIGTERM)
    assert (broken.stop_signal, broken.progress.step) == (signal.SIGTERM, 2)
    with pytest.raises(UsageError, match="that warm start has not ended"):
        find_model(broken.config.out)
    assert [path.name for path in broken.out.iterdir()] == ["run"]
    assert status("warmstart", "--out", broken.out, "--resume") == 0
    rows, tensors = stored(broken.out)
    # Measuring changes nothing that is learned.
    trained = [{name: value for name, value in row.items() if "/" not in name} for row in rows]
    assert tensors and (trained, tensors) == stored(tmp_path / "whole")
    assert all("loss/arithmetic:0-9:test" in row for row in rows)


def test_epochs_give_the_steps_and_more_of_them_resume(tmp_path):
    data = write_rows(tmp_path / "sums.jsonl", [{"prompt": f"{n} + 1", "answer": n + 1} for n in range(7)])
    out = tmp_path / "start"
    flags = ("--data", data, "--layers", 1, "--width", 64, "--batch-size", 5, "--device", "cpu")
    assert status("warmstart", "--out", out, *flags, "--epochs", 1) == 0
    assert len(stored(out)[0]) == 2
    assert status("warmstart", "--out", out, "--resume", "--epochs", 2) == 0
    assert len(stored(out)[0]) == 3


def test_a_finished_one_goes_on_and_keeps_the_base_of_its_adapters(tmp_path):
    out = finished(tmp_path / "start", **FRESH, steps=2).out
    before = (out / "model.safetensors").read_bytes()
    adapter = finished(tmp_path / "adapter", model=out, lora_rank=2, steps=1).out
    assert status("warmstart", "--out", out, "--resume") == 0 and not (out / "run/bases").exists()
    assert status("warmstart", "--out", out, "--resume", "--steps", 4) == 0
    assert stored(out) == stored(finished(tmp_path / "whole", **FRESH).out)
    assert (locate(adapter).identified().folder / "model.safetensors").read_bytes() == before
    finished(adapter, model=out, lora_rank=2, steps=2, resume=True)


def test_a_change_or_a_second_start_is_refused(tiny_model, tmp_path):
    rows = [{"prompt": "1 + 1?", "answer": "2"}]
    start = shutil.copytree(tiny_model, tmp_path / "start")
    settings = {"model": start, "data": write_rows(tmp_path / "rows.jsonl", rows), "steps": 2}
    out = finished(tmp_path / "out", **settings).out
    other = write_rows(tmp_path / "other.jsonl", [rows[0] | {"answer": "3"}])
    for changes, message in (
        ({"resume": False}, "already holds a warm start"),
        ({"lr": 1.0}, "lr was 0.01 and is now 1.0"),
        ({"data": other}, "holds other examples"),
        ({"model": out}, "the model has other files"),
        ({"steps": 1}, "be at least 2"),
        ({"optimizer": "sgd", "allow_changes": True}, "cannot change"),
    ):
        with pytest.raises(UsageError, match=message):
            make(out, **settings | {"resume": True} | changes)
    with pytest.raises(UsageError, match="holds no warm start"):
        make(tmp_path / "new", **settings, resume=True)
    with pytest.raises(UsageError, match="Resume it with `fp4rl warmstart`"):
        Trainer(TrainConfig(model=start, data=other, out=out, resume=True, device="cpu"))
    shutil.rmtree(start)
    assert status("warmstart", "--out", out, "--resume", "--steps", 3, "--lr", 0.1, "--allow-changes") == 0


def test_one_that_failed_before_a_checkpoint_simply_starts_again(tmp_path):
    with pytest.raises(Fp4rlError, match=r"not finite at step \d. Lower --lr\.$"):
        finished(tmp_path, **FRESH, lr=1e30)
    assert [row["step"] for row in stored(finished(tmp_path, **FRESH, steps=1).out)[0]] == [1]


def test_the_held_out_loss_is_that_of_transformers_and_is_reported(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM

    turns = [{"role": role, "content": "7 and 8"} for role in ("user", "assistant") * 2]
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": turns}, {"messages": turns[:2]}])
    sources = ["arithmetic:0-3", chats]
    warm_start = finished(tmp_path / "out", model=tiny_model, recipe="bf16", data=sources, eval_data=chats)
    assert len(warm_start.examples) == len(warm_start.prompts) + 2
    rows, _ = stored(warm_start.out)
    for model, found in (
        (tiny_model, rows[0]["start_loss/chats.jsonl"]),
        (warm_start.out, rows[-1]["loss/chats.jsonl"]),
    ):
        theirs = AutoModelForCausalLM.from_pretrained(model)
        losses = []
        for example in warm_start.held_out["chats.jsonl"]:
            ids = torch.tensor([*example.prompt_ids, *example.token_ids])
            each = torch.nn.functional.cross_entropy(
                theirs(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
            losses += each[-len(example) :][example.sampled].tolist()
        # Ours computes in BF16.
        assert found == pytest.approx(sum(losses) / len(losses), rel=0.01)
    assert status("report", warm_start.out, "--out", tmp_path / "page.html") == 0
    page = (tmp_path / "page.html").read_text()
    assert "Loss on chats.jsonl" in page and "Training loss by step" in page and "no finite gap" not in page
