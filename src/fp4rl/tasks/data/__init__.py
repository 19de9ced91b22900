"""From files, the hub and generators to problems and conversations."""
