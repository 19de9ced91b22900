"""Decoding with a paged cache."""

from fp4rl.sampler.sampler import Sampler
from fp4rl.sampler.settings import Request, Sampling, group_requests

__all__ = ["Request", "Sampler", "Sampling", "group_requests"]
