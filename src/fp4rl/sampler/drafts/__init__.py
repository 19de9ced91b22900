"""Guessing the next tokens. A wrong guess costs time, and never changes a token."""
