"""Benchmarks of funnelstream, and comparisons with other tools."""
