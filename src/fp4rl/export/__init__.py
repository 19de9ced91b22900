"""Checkpoints for other programs."""

from fp4rl.export.config import ExportConfig
from fp4rl.export.exporter import export_model

__all__ = ["ExportConfig", "export_model"]
