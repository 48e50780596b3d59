"""Event histories, funnel matching and additive aggregates. This package does no I/O and reads no clock."""
