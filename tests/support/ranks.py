"""Run by torchrun: trains each job of a JSON file, and saves what each rank saw."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from fp4rl.models.files.static_scales import static_amax
from fp4rl.runs.reproducibility import seeded
from fp4rl.train import TrainConfig, Trainer

COLLECTIVES = (
    *("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_gather", "reduce_scatter"),
    *("broadcast", "all_to_all", "all_to_all_single", "gather", "scatter", "reduce", "send", "recv"),
    *(
        "all_gather_object",
        "broadcast_object_list",
        "gather_object",
        "all_gather_single",
        "reduce_scatter_single",
    ),
)


def comparable(field, part):
    """Stored forms as bytes. Expanded values as numbers, since only those made from codes keep a zero's sign."""
    return (part.float() if field == "values" else part.view(torch.uint8)).to("cpu", copy=True)


def replica(trainer):
    return {
        f"{role}.{name}.{field}": comparable(field, part)
        for role, model in {"learner": trainer.policy.model, "sampler": trainer.policy.sampler_model}.items()
        for name, layer in model.quantized_layers()
        for field, part in layer.quantized_weight()._asdict().items()
        if part is not None and not part.is_meta
    } | {
        f"input.{name}": amax.to("cpu", copy=True) for name, amax in static_amax(trainer.policy.model).items()
    }


def observed_run(settings):
    """The quantized bytes after a sync at the start and at the end, and the first gradients and last weights."""
    trainer = Trainer(TrainConfig(**settings), lambda _: None)
    masters, optimizer = trainer.policy.masters, trainer.policy.optimizer
    with seeded(trainer.config.seed, trainer.progress.step, "sync"):
        masters.sync()
    seen, step = {f"start.{name}": part for name, part in replica(trainer).items()}, optimizer.step
    seen["held"] = torch.tensor(
        sum(
            p.untyped_storage().nbytes()
            for p in {*masters.parameters.values(), *trainer.policy.model.parameters()}
        )
    )

    def step_after_looking(*arguments):
        for name, gradient in masters.whole((name, p.grad) for name, p in masters.parameters.items()):
            seen.setdefault(f"gradient.{name}", gradient.to("cpu", copy=True))
        step(*arguments)

    if not settings.get("save_every"):
        optimizer.step = step_after_looking
    calls = []
    for _ in trainer.run():
        calls.append(list(CALLS))
        CALLS.clear()
    return seen | {f"end.{name}": part for name, part in replica(trainer).items()}, calls


CALLS = []


def counting(name, collective):
    def counted(*arguments, **options):
        CALLS.append((name, max(tensor.nbytes for tensor in arguments if isinstance(tensor, torch.Tensor))))
        return collective(*arguments, **options)

    return counted


if __name__ == "__main__":
    warnings.filterwarnings("error", r".*torch\.distributed.*deprecated")
    for collective in (name for name in COLLECTIVES if hasattr(dist, name)):
        setattr(dist, collective, counting(collective, getattr(dist, collective)))
    for job in json.loads(Path(sys.argv[1]).read_text()):
        tensors, calls = observed_run(job)
        save_file(tensors, f"{job['out']}-{os.environ['RANK']}.safetensors", {"calls": json.dumps(calls)})
    dist.destroy_process_group()
