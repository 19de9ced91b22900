"""A model's tokenizer and chat template: from conversations to ids, and from ids to replies and tool calls."""

from fp4rl.chat.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
