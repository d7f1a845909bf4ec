"""The tower that turns an image into embeddings."""
