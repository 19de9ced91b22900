"""Checkpoints for other programs."""

from fp4rl.export.exporter import ExportConfig, export_model

__all__ = ["ExportConfig", "export_model"]
