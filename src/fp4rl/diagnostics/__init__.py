"""Tools that say what a machine can do, and where a gap comes from."""
