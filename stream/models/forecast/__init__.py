"""Conversion and revenue forecasts for pending people, and the baselines that they are compared with."""
