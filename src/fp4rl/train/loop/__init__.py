"""One RL step, and the loop around it."""
