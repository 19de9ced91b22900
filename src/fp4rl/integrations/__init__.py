"""fp4rl inside other trainers."""
