"""Vectorized parsers of values as people write them, shared by the decoder and the event models."""
