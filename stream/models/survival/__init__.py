"""Competing-risks survival analysis of the time spent in each funnel step."""
