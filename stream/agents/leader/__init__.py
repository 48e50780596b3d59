"""The singleton work of the owner of shard 0: `count`, `refit`, `simulate` and alerts.

None of it needs a transaction. What it writes is absolute and versioned, so a repeated write is harmless.
"""
