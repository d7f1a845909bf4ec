"""Keeps pages in host memory, on disk and in a shared store. docs/tiers.md has the design. Only the leader has them."""
