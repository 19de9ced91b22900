"""A run's records and files."""

from fp4rl.runs.folder import FORMAT_VERSION, RunFolder
from fp4rl.runs.response import Response

__all__ = ["FORMAT_VERSION", "Response", "RunFolder"]
