"""Planning and execution of the mappings that turn records in another schema into events."""
