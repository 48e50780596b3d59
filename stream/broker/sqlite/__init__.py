"""The embedded broker implementation, on a SQLite file in the data directory."""
