"""Benchmarks. Run them from the repository's root; docs/performance.md has the figures."""
