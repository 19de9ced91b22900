"""What the presets have Hydra call for the actor's and the reference model's settings.

verl's driver does so before it starts Ray, so a refusal comes at once.
"""

import warnings
from typing import Any

from hydra.utils import instantiate

from fp4rl.errors import require_choice
from fp4rl.integrations.verl.job import ACTOR, NAME, Job
from fp4rl.integrations.verl.stock_engine import STOCK_ENGINE

_STOCK_CONFIGS = {"fsdp": "FSDPActorConfig", "fsdp2": "FSDPActorConfig", "megatron": "McoreActorConfig"}


def _config(settings: dict[str, Any], job: Job) -> Any:
    """verl's own, whose engine is then looked up under one of our names."""
    stock = f"verl.workers.config.{_STOCK_CONFIGS[settings['strategy']]}"
    config = instantiate(settings | {"_target_": stock}, _convert_="partial")
    config.engine.job = job
    # verl freezes the field, and sets it in the same way.
    object.__setattr__(config.engine, "strategy", NAME if job.has_our_engine else STOCK_ENGINE)
    return config


def _job(job: dict[str, Any], **actor: Any) -> Job:
    return Job(job | {"actor_rollout_ref": job["actor_rollout_ref"] | {"actor": actor}})


def actor_config(job: dict[str, Any], **settings: Any) -> Any:
    require_choice(f"{ACTOR}.strategy", settings["strategy"], _STOCK_CONFIGS)
    whole = _job(job, **settings)
    whole.check()
    if settings["strategy"] == "megatron":
        warnings.warn("fp4rl's losses have never run in verl's Megatron engine", stacklevel=2)
    return _config(settings, whole)


def reference_config(actor: dict[str, Any], **settings: Any) -> Any:
    return _config(settings, _job(**actor))
