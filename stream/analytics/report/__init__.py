"""The funnel and ad report."""
