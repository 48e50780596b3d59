"""Normalization and validation of events, shared by every input source."""
