"""Published checkpoints in, device weights out."""
