"""Users' tools and environments: describing them, and running them apart from the trainer."""
