"""Which projections cost a calibrated model most, and what sparing them gains."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fp4rl.diagnostics.kl import layer_harm, mean_kl, sparing_recipe
from fp4rl.models import Decoder
from fp4rl.response import Response

_MOST_LISTED, _WEIGHED_RESPONSES = 8, 32


def _with_whole_experts(student: Decoder, names: Sequence[str]) -> list[str]:
    """Engines run a layer's experts in one kernel, so their projections are spared together or not at all."""
    of_experts = [name for name, linear in student.config.projections.items() if linear.experts]
    mlps = {name.rpartition(".")[0] for name in names if name in of_experts}
    return [*names, *(name for name in of_experts if name.rpartition(".")[0] in mlps and name not in names)]


def costliest_projections(teacher: Decoder, student: Decoder, held_out: Sequence[Response]) -> dict[str, Any]:
    """Shares are estimates. `kl_spared` is measured, and compares with `kl_calibrated`."""
    harm = layer_harm(teacher, student, held_out[:_WEIGHED_RESPONSES])
    layers = student.projections()
    sizes = {name: layer.weight.numel() for name, layer in layers.items()}
    shares = {name: own / sum(harm.values()) for name, own in harm.items()}
    by_kind = defaultdict[str, float](float)
    for name, share in shares.items():
        by_kind[name.rpartition(".")[2]] += share
    chosen = _with_whole_experts(student, list(harm)[: min(_MOST_LISTED, max(len(sizes) // 4, 1))])
    # FP8 runs on the same cores as a recipe with FP8-exact scales, so there it costs no speed.
    replacement = "fp8" if student.recipe.weight.scales == "fp8_exact" else "bf16"
    spared, written = sparing_recipe(student.recipe, student.config, chosen, replacement)
    return {
        "projections": [
            {
                "name": name,
                "share_of_kl": shares.get(name, 0.0),
                "share_of_weights": sizes[name] / sum(sizes.values()),
            }
            for name in chosen
        ],
        "share_of_kl_by_kind": dict(sorted(by_kind.items(), key=lambda entry: -entry[1])),
        "sparing_recipe": written,
        "kl_spared": mean_kl(teacher, student.twin(spared), held_out),
    }
