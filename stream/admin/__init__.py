"""Operator commands that run outside the workers: replay, erasure, audit, provisioning and preflight checks."""
