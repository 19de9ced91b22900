"""One policy spread over several processes."""
