"""Responses of several turns, in which the sampler alternates with tools and environments."""
