"""General-purpose utilities with no knowledge of funnels: time, concurrency, retries, files and TLS."""
