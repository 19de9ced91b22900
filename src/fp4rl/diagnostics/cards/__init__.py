"""Model cards: the README.md that makes a model's folder ready to publish."""

from fp4rl.diagnostics.cards.names import code, data_name, data_names, model_name
from fp4rl.diagnostics.cards.origin import Origin
from fp4rl.diagnostics.cards.page import Stage, write_card

__all__ = ["Origin", "Stage", "code", "data_name", "data_names", "model_name", "write_card"]
