"""What the benchmarks share: processes, peers, pictures, workers and tables."""
