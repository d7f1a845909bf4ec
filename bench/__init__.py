"""Benchmarks. Each module runs with `python -m ascua.bench.NAME`."""
