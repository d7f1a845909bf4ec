"""Paged attention and grouped matmul, each for Hopper, for CPUs and in plain JAX."""
