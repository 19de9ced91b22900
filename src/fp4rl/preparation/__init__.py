"""From a pretrained model to a good 4-bit start: calibration, then distillation."""

from fp4rl.preparation.config import PrepareConfig
from fp4rl.preparation.stages import Preparation, read_report

__all__ = ["Preparation", "PrepareConfig", "read_report"]
