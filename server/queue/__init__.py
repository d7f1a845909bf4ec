"""The durable queue: batches, their items and their files, in SQLite or PostgreSQL. It knows nothing of models."""
