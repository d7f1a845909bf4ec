"""Keeps pages in host memory, on disk and in a shared store. docs/cache.md has the design. Only the leader has them."""
