"""The same job on other stream processors. Each runs in a separate virtual environment or JVM."""
