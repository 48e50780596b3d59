"""Erase people from every generation, from raw records, and from the archive."""
