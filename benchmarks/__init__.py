"""Comparisons with peers. docs/benchmarks.md says how to run them."""
