"""The decoder and its sampler: pure functions of weights, pages and a batch."""
