"""Inject faults into a cluster under load, and verify its counts. See `python -m tests.faults --help`."""
