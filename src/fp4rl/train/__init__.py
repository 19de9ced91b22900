"""The training loops, their optimizer and their checkpoints."""

from fp4rl.train.callbacks import Callback
from fp4rl.train.config import TrainConfig
from fp4rl.train.loop.batch import Sample
from fp4rl.train.loop.engine import Engine
from fp4rl.train.loop.trainer import Trainer
from fp4rl.train.warmstart import WarmStart, WarmStartConfig

__all__ = ["Callback", "Engine", "Sample", "TrainConfig", "Trainer", "WarmStart", "WarmStartConfig"]
