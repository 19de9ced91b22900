"""Reinforcement learning of language models in NVFP4."""

__version__ = "0.1.0"
