"""How a model lays out a conversation, and so how its replies are read and constrained."""
