"""A run's records and files."""

from fp4rl.errors import require_supported_system
from fp4rl.runs.folder import FORMAT_VERSION, RunFolder

__all__ = ["FORMAT_VERSION", "RunFolder"]
require_supported_system()
