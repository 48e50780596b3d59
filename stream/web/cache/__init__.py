"""Caches of aggregates, fitted models and encoded responses for the read API."""
