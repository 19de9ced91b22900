"""Supervised training on worked solutions or whole conversations, of a given model or of a fresh small one."""

from fp4rl.train.warmstart.config import WarmStartConfig
from fp4rl.train.warmstart.loop import WarmStart

__all__ = ["WarmStart", "WarmStartConfig"]
