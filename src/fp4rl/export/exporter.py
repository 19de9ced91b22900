"""Writing a model for other programs, and measuring what the conversion changed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fp4rl.diagnostics.cards import write_card
from fp4rl.diagnostics.served import EXPERTS_IN_W4A16, load_export
from fp4rl.errors import required
from fp4rl.export.calibration import Calibration, calibrate
from fp4rl.export.card import export_stage
from fp4rl.export.config import ExportConfig
from fp4rl.export.gguf_file import read_gguf, write_gguf
from fp4rl.export.merging import Merger, refuse_lossy_merge
from fp4rl.export.mixed_layout import write_mixed_layout
from fp4rl.export.plan import Plan, plan_export
from fp4rl.export.preparing import prepared_model
from fp4rl.json_files import write_json
from fp4rl.learner import Learner
from fp4rl.models import Decoder, ModelConfig, load_model, locate, prompt_room, save_model
from fp4rl.models.files.calibration import write_calibration
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.hub import EXPORT_FILE
from fp4rl.models.files.identity import identify
from fp4rl.models.files.layouts import WeightOf, as_held, write_layout
from fp4rl.models.files.lineage import write_lineage
from fp4rl.publishing import published_place, publishing, require_unused
from fp4rl.recipes import get_recipe
from fp4rl.response import Response
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.tasks import Prompt, load_prompts

EXPORT_VERSION = 1
# One prompt in this many is kept out of calibration, so that the check can see clipping.
_CHECKED_ONE_IN = 4
_MOST_SAMPLED_AT_ONCE = 256

Notify = Callable[[str], None]


def _all_prompts(config: ExportConfig, plan: Plan, notify: Notify) -> list[Prompt]:
    if config.data is None:
        return []
    room = prompt_room(plan.source.base, config.max_new_tokens)
    return load_prompts(config.load(config.data, False, notify), plan.tokenizer, config, room, notify)


def _drawn(prompts: Sequence[Prompt], config: ExportConfig, plan: Plan) -> list[tuple[int, ...]]:
    """For calibration and the check. Without data, the model writes from an empty prompt."""
    if not prompts:
        room = prompt_room(plan.source.base, config.max_new_tokens)
        (ids,) = plan.tokenizer.encode_prompts([[{"role": "user", "content": ""}]])
        return [ids[:room] or (0,)] * _CHECKED_ONE_IN
    order = np.random.default_rng(config.seed).permutation(len(prompts))
    # Calibration and the check need one each, so a lone prompt is repeated.
    count = max(min(config.prompts, len(prompts)), 2)
    return [prompts[index].ids for index in np.resize(order, count).tolist()]


def _load(plan: Plan) -> Decoder:
    """The model as its sampler holds it. Master weights are read a tensor at a time, and never all held."""
    return load_model(
        plan.source,
        plan.recipe,
        plan.device,
        plan.backend,
        trainable=False,
        storage=plan.storage,
        trained_scales=plan.has_static_scales,
    )


def _adapter_handling(model: Decoder, config: ExportConfig, plan: Plan) -> tuple[WeightOf, dict[str, Any]]:
    """What to write for each weight, and what the record says of an adapter. Refuses a merge that loses it."""
    if model.lora is None:
        return as_held, {}
    if not config.merge:
        return as_held, {"adapter": "apart"}
    merger = Merger(model, to_bf16=plan.decodes)
    survival = merger.survival()
    if not config.allow_lossy_merge:
        refuse_lossy_merge(survival, plan.format, plan.decodes)
    return merger.weight_of, {"adapter": "merged", **survival._asdict()}


def _sample(
    model: Decoder, prompts: Sequence[tuple[int, ...]], config: ExportConfig, plan: Plan
) -> tuple[list[Response], list[Response]]:
    """Responses to calibrate on, and others to check on."""
    requests = group_requests(prompts, 1, config.seed, 0)
    stop_ids = plan.tokenizer.stop_ids if config.data else ()
    sampler = Sampler(model, min(len(requests), _MOST_SAMPLED_AT_ONCE))
    responses = sampler.generate(requests, Sampling(config.max_new_tokens, stop_ids))
    seen = [response for index, response in enumerate(responses) if index % _CHECKED_ONE_IN != 0]
    return seen, responses[::_CHECKED_ONE_IN]


def _calibrate(model: Decoder, responses: Sequence[Response], plan: Plan, notify: Notify) -> Calibration:
    if not plan.with_input_scales:
        return Calibration({}, {})
    calibration = calibrate(model, responses, plan.with_input_scales)
    for layer, experts in calibration.idle_experts.items():
        notify(
            f"{layer}: no calibration token chose experts {experts}. They take the scale of the layer's others."
        )
    return calibration


def _write_weights(
    folder: Path, model: Decoder, plan: Plan, calibration: Calibration, weight_of: WeightOf
) -> None:
    if plan.format == "gguf":
        write_gguf(folder, model, plan.tokenizer, weight_of, plan.decodes)
        return
    write = write_mixed_layout if plan.is_mixed else write_layout
    write(folder, model, plan.format, calibration.amax, weight_of)
    write_calibration(folder, model)
    plan.tokenizer.save(folder)


def _write_apart(folder: Path, model: Decoder, plan: Plan, calibration: Calibration) -> None:
    base = folder / "base"
    base.mkdir()
    _write_weights(base, model, plan, calibration, as_held)
    write_lineage(base, plan.source.base)
    assert model.base is not None
    origin = model.base.original or model.base.name
    # PEFT's config gets published, so it names the hub's model where there is one, and no local folder.
    original = None if Path(origin).is_absolute() else origin
    model.base = identify("../base", base)._replace(folder=published_place(base), original=original)
    recipe = stored_recipe(base) or get_recipe("bf16")
    save_model(model, plan.tokenizer, folder / "adapter", recipe=recipe)


def _logprobs(model: Decoder, responses: Sequence[Response]) -> np.ndarray:
    scored = Learner(model).run(responses).logprobs.cpu().numpy()
    return np.concatenate([row[: len(response)] for row, response in zip(scored, responses, strict=True)])


def _load_back(folder: Path, computes: str, shape: ModelConfig, plan: Plan) -> Decoder:
    if plan.format == "gguf":
        return read_gguf(folder, shape, plan.device, plan.backend)
    return load_export(locate(folder), computes, plan.device, plan.backend, plan.storage)


def _conversion_errors(
    folder: Path, shape: ModelConfig, plan: Plan, checked: Sequence[Response], trained: np.ndarray
) -> dict[str, Any]:
    """The record's gaps from the `trained` log-probs: as the file describes itself, and as it is served."""

    @functools.cache
    def error(computes: str) -> dict[str, float]:
        gap = np.abs(_logprobs(_load_back(folder, computes, shape, plan), checked) - trained)
        return {"gap_mean_abs": float(gap.mean()), "gap_max_abs": float(gap.max())}

    as_described = plan.served[0].computes.replace(EXPERTS_IN_W4A16, "W4A4")
    served = [way._asdict() | error(way.computes) for way in plan.served]
    return {"checked_tokens": len(trained), **error(as_described), "served": served}


def _input_positions(responses: Sequence[Response]) -> int:
    return sum(len(response.prompt_ids) + len(response) - 1 for response in responses)


def _export(
    folder: Path, config: ExportConfig, plan: Plan, prompts: Sequence[Prompt], notify: Notify
) -> dict[str, Any]:
    drawn = _drawn(prompts, config, plan)
    if plan.prepares:
        model, preparation = prepared_model(config, plan, prompts, notify)
    else:
        model, preparation = _load(plan), None
    weight_of, of_adapter = _adapter_handling(model, config, plan)
    seen, checked = _sample(model, drawn, config, plan)
    calibration = _calibrate(model, seen, plan, notify)
    trained = _logprobs(model, checked)

    if model.lora is not None and not config.merge:
        _write_apart(folder, model, plan, calibration)
    else:
        _write_weights(folder, model, plan, calibration, weight_of)
    if model.lora is None and plan.format != "gguf":
        write_lineage(folder, plan.source.base)
    other_base = plan.source.other_base()
    shape = model.config
    # The export is loaded back next, and there may be room for only one model. A merger holds it too.
    del model, weight_of
    return {
        "format_version": EXPORT_VERSION,
        "format": plan.format,
        "recipe": dataclasses.asdict(plan.recipe),
        "calibration_tokens": _input_positions(seen) if plan.calibrates else 0,
        "idle_experts": calibration.idle_experts,
        **_conversion_errors(folder, shape, plan, checked, trained),
        "preparation": preparation,
        "warnings": [*plan.warnings, other_base] if other_base else plan.warnings,
        **of_adapter,
    }


def export_model(config: ExportConfig, notify: Notify = print) -> dict[str, Any]:
    """Returns what fp4rl_export.json holds."""
    out = Path(required("out", config.out)).expanduser().resolve()
    require_unused(out)
    plan = plan_export(config, notify)
    prompts = _all_prompts(config, plan, notify)
    with publishing(out) as folder:
        record = _export(folder, config, plan, prompts, notify)
        write_json(folder / EXPORT_FILE, record)
        write_card(folder, export_stage(config, plan, record))
    return record
