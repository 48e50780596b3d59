"""Multi-touch attribution models over channel paths."""
