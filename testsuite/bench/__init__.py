"""Benchmarks. `make bench` runs them; docs/performance.md gives their method."""
