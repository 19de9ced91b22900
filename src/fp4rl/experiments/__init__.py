"""Whatever drives whole runs: the demo and the benchmarks."""
