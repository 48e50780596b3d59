"""Read-only queries on the state of one shard."""
