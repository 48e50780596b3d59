"""The per-person state of a shard: event histories, identity links and timers."""
