"""verl's own engine for a job's strategy, with what our losses need."""

from typing import Any

from verl.workers.engine import BaseEngine, EngineRegistry

from fp4rl.integrations.verl.job import ACTOR, NAME
from fp4rl.integrations.verl.updates import WholeUpdates

STOCK_ENGINE = f"{NAME}-stock"


@EngineRegistry.register("language_model", STOCK_ENGINE, ["cuda", "cpu"])
class StockEngine(BaseEngine):
    def __new__(cls, engine_config: Any, **configs: Any) -> Any:
        strategy = engine_config.job[f"{ACTOR}.strategy"]
        object.__setattr__(engine_config, "strategy", strategy)
        stock = EngineRegistry.get_engine_cls("language_model", strategy)
        return type(stock.__name__, (WholeUpdates, stock), {})(engine_config=engine_config, **configs)
