"""A model's replies as text: in a terminal, and over OpenAI's API. Only `server` needs the `serve` extra."""
