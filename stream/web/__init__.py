"""The HTTP server: event ingestion, the read API and the dashboard."""
