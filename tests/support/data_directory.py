"""Create an empty data directory, for tests of the SQLite broker and store."""

from stream.broker.sqlite.broker import SqliteBroker
from stream.config.loader import load_settings


def create_data_directory(directory):
    """Create the broker's file in `directory`, and return settings that use it."""
    settings = load_settings(data_dir=directory)
    SqliteBroker.create_file(settings)
    return settings
