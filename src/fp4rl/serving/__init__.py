"""A model's replies as text: in a terminal, and over OpenAI's API. Only `app` and `server` need the `serve` extra."""
