"""One module per command. A command's docstring is its `--help` text; `stream.cli` registers its name."""
