"""Rows whose baseline is transformers or TRL."""

import contextlib
import importlib.util
import sys
import tempfile
from typing import Any

import numpy as np
import torch

from fp4rl.backends import get_backend
from fp4rl.errors import UsageError
from fp4rl.experiments.bench.arms import Arm, random_prompts, time_steps
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.timing import Timing, check, release_memory, speedup, time_alternately
from fp4rl.learner import Learner
from fp4rl.models import Decoder
from fp4rl.models.files.parameters import split_parameters
from fp4rl.response import Response
from fp4rl.runs.clock import Clock, peak_memory_gib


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


def require_trl() -> None:
    if importlib.util.find_spec("trl") is None:
        raise UsageError("step-trl needs TRL, which is not installed. Install fp4rl with its `trl` extra.")


def numbered_tokenizer(size: int) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(token): token for token in range(size)}, unk_token="2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.pad_token = "0"
    tokenizer.eos_token = "1"
    return tokenizer


def _time_trl(session: Session, work: Workload) -> Timing:
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    steps = session.config.repeats + 1
    prompts = [
        " ".join(map(str, ids)) for step in range(steps) for ids in random_prompts(session.dense, work, step)
    ]
    clocks: list[Clock] = []
    runs: list[float] = []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *arguments: Any, **options: Any) -> None:
            clocks.append(Clock(session.device))

        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            runs.append(clocks[-1].times()["time_step"])

    def varied_reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        check({len(ids) for ids in completion_ids} == {work.new_tokens}, "TRL's responses have other lengths")
        return [float(sum(ids) % 1009) for ids in completion_ids]

    model = _transformers_model(session)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        settings = trl.GRPOConfig(
            output_dir=scratch,
            per_device_train_batch_size=work.group_size // 2,
            gradient_accumulation_steps=2 * work.prompts,
            num_generations=work.group_size,
            max_completion_length=work.new_tokens,
            generation_kwargs={"min_new_tokens": work.new_tokens},
            # TRL recomputes layers by default. Half a group at a time fits without that extra pass.
            gradient_checkpointing=False,
            max_steps=steps,
            use_cpu=session.device.type == "cpu",
            bf16=model.dtype == torch.bfloat16,
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        data = Dataset.from_dict({"prompt": prompts})
        tokenizer = numbered_tokenizer(session.dense.vocabulary)
        trl.GRPOTrainer(
            model, varied_reward, settings, data, processing_class=tokenizer, callbacks=[Stopwatch()]
        ).train()
    return Timing(f"TRL {trl.__version__} without vLLM", runs[1:], peak_memory_gib(session.device))


def step_trl(session: Session) -> dict[str, Any]:
    """The control is the same forward pass with a BF16 backward pass and cache."""
    work = session.workload(session.sizes.step_trl)
    phases = time_steps(session, Arm(session.recipe()), work)
    controls = [time_steps(session, Arm("nvfp4-hopper"), work)["step"]] if session.config.controls else []
    release_memory()
    theirs = _time_trl(session, work)
    return speedup(phases["step"], theirs, controls) | {
        "phases": {name: t.seconds for name, t in phases.items()}
    }
