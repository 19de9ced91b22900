"""Decoding with a paged cache."""

from fp4rl.errors import require_supported_system
from fp4rl.sampler.sampler import Generator, Sampler
from fp4rl.sampler.settings import Request, Sampling, group_requests

__all__ = ["Generator", "Request", "Sampler", "Sampling", "group_requests"]
require_supported_system()
