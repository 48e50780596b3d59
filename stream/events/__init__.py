"""Event ingestion: parse records, apply mappings, validate events and pack them into batches.

    bytes ─ parsers ─> FieldTable ─ mapping ─> FieldTable ─ validation ─> ValidatedBatch ─ decode ─> EventBatch

`decode` drives these stages for records from a topic, and `readers` for files and data frames.
"""
