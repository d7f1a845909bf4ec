"""The durable queue's batches and files, and stored responses, in SQLite or PostgreSQL. It knows nothing of models."""
