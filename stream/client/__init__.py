"""Clients of a running pipeline: progress, status, shard queries, and event producers."""
