"""User-defined transforms and data checks, shared by batch recipes and live recipes."""
