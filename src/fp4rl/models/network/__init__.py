"""The decoder that learner and sampler share."""
