"""Rewards: the graders, users' functions, and sums of them."""
