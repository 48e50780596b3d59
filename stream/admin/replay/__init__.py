"""Recount the inputs into a new generation, and cut over to it."""
