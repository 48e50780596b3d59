"""The batch recipe runner: a YAML file of steps that read, transform, check and write files."""
