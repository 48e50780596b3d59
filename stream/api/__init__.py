"""The public functions that `stream` exports. Each loads its input and passes it to `stream.analytics`.

These parameters are common to all of them:

- `source`: a path, a data frame or a list of them. If it is None, the function reads the stored aggregates of the
  cluster or data directory in the settings.
- `progress`: called with the fraction of `source` that has been read.
- `on_warning`: called with each warning about rejected records or unmatched settings. By default they are issued
  with `warnings.warn`.
- `settings`: those of the command line, such as `steps`, `window`, `by`, `as_of` and `cassandra`.
"""
