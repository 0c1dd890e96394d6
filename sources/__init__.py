"""Ways to get clips: simulators, recordings and published benchmarks. NumPy only."""
