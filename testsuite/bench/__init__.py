"""Benchmarks. `make bench` runs them; docs/reference/performance.md gives their method."""
