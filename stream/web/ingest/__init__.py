"""HTTP ingestion: parse posted events and write them to the input topic."""
