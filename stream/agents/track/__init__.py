"""The `track` stage: keep per-person state, and emit transitions and aggregates."""
