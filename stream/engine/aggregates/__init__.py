"""Additive aggregate tables and their stored form."""
