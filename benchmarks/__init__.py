"""Speed and accuracy benchmarks. `make benchmark` runs them; see docs/benchmarks.md."""
