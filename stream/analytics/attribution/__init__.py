"""Multi-touch attribution of conversions and revenue to channels."""
