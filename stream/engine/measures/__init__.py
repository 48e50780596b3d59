"""Measures, which turn changed funnel matches into updates of aggregate tables."""
