"""Training as several processes."""
