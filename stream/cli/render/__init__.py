"""Terminal rendering of result objects."""
