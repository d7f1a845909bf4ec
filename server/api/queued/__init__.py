"""The routes of the durable queue, in both dialects."""
