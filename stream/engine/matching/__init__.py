"""Matching of timelines against funnels, segments and ad clicks."""
