"""What a prepared model's card says."""

from collections.abc import Mapping
from typing import Any

from fp4rl.diagnostics.cards import Origin, Stage
from fp4rl.models import Source
from fp4rl.preparation.config import PrepareConfig


def kl_facts(report: Mapping[str, Any]) -> dict[str, str]:
    """A compensation or a distillation that did not help was undone."""
    stages = (report["kl_calibrated"], report["kl_compensated"], report["kl_distilled"])
    kl = min(each for each in stages if each is not None)
    result = f"{kl:.4g} a token, where rounding alone gives {report['kl_rounded']:.4g}"
    return {"Held-out KL from the base in BF16": result}


def preparation_stage(config: PrepareConfig, start: Source, report: Mapping[str, Any]) -> Stage:
    work = ["calibration"]
    if report["is_compensated"]:
        work.append("compensation")
    if report["is_distilled"]:
        work.append(f"{config.distill_steps:,} steps of distillation")
    facts = {"Work": ", ".join(work), **kl_facts(report)}
    return Stage("Preparation for low precision", Origin.of(start), config.with_cache(), config.data, facts)
