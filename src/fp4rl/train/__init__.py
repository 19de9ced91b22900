"""The training loops, their optimizer and their checkpoints."""

from fp4rl.train.config import TrainConfig
from fp4rl.train.engine import Engine
from fp4rl.train.trainer import Trainer
from fp4rl.train.warmstart import WarmStart, WarmStartConfig

__all__ = ["Engine", "TrainConfig", "Trainer", "WarmStart", "WarmStartConfig"]
