"""Validated, immutable settings, and their loading from YAML, the environment and flags."""
