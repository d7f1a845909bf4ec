"""Pictures, from a client's file to the engine's pixels. A prompt is laid out from their headers alone."""
