"""From a pretrained model to a good 4-bit start: calibration, compensation and distillation."""

from fp4rl.preparation.config import PrepareConfig
from fp4rl.preparation.stages import KL_BY_STAGE, REPORT_FILE, Preparation, Tick, read_report

__all__ = ["KL_BY_STAGE", "REPORT_FILE", "Preparation", "PrepareConfig", "Tick", "read_report"]
