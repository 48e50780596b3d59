"""The data of each dashboard view, built from an aggregate snapshot. Used by the API and the HTML report."""
