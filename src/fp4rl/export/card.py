"""What an export's model card says."""

from collections.abc import Mapping
from typing import Any

from fp4rl.diagnostics.cards import Origin, Stage
from fp4rl.export.config import ExportConfig
from fp4rl.export.plan import Plan
from fp4rl.preparation.card import kl_facts


def export_stage(config: ExportConfig, plan: Plan, record: Mapping[str, Any]) -> Stage:
    errors = [
        f"{way['gap_mean_abs']:.4g} in {way['computes']} (cards: {way['cards']})" for way in record["served"]
    ]
    facts = {
        "Format": plan.format,
        "Adapter": {"apart": "beside its base", "merged": "merged"}.get(record.get("adapter", ""), ""),
        **(kl_facts(record["preparation"]) if record["preparation"] else {}),
        f"Mean change of a log-prob by the conversion, over {record['checked_tokens']:,} tokens": "; ".join(
            errors
        ),
    }
    only_rounds = not plan.source.adapter and plan.format != "bf16"
    return Stage(
        "Export",
        Origin.of(plan.source),
        plan.recipe,
        config.data,
        facts,
        is_export=True,
        only_rounds=only_rounds,
    )
