"""Decoding with a paged cache."""

from fp4rl.old_paths import keep_old_paths
from fp4rl.sampler.sampler import Generator, Sampler
from fp4rl.sampler.settings import Request, Sampling, group_requests

__all__ = ["Generator", "Request", "Sampler", "Sampling", "group_requests"]
keep_old_paths(__name__)
