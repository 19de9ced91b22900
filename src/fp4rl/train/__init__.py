"""Whole runs on top of a Policy: RL with `Trainer`, and supervised training with `WarmStart`."""

from fp4rl.train.callbacks import Callback
from fp4rl.train.config import TrainConfig
from fp4rl.train.trainer import Trainer
from fp4rl.train.warmstart import WarmStart, WarmStartConfig

__all__ = ["Callback", "TrainConfig", "Trainer", "WarmStart", "WarmStartConfig"]
