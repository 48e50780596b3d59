"""The `route` stage: decode input records and partition the events by person."""
