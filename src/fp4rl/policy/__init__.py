"""The model under training: its weights, its optimizer, and sampling and learning with them."""

from fp4rl.policy.loading import Models
from fp4rl.policy.policy import NotFiniteError, Policy
from fp4rl.policy.settings import PolicySettings

__all__ = ["Models", "NotFiniteError", "Policy", "PolicySettings"]
