"""Exceptions for failures that a user can correct. The CLI prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class FunnelstreamError(Exception):
    """Base class of all expected errors."""


class SettingError(FunnelstreamError):
    """A setting or an argument is invalid."""


class InputError(FunnelstreamError):
    """A file or a data frame cannot be read as events."""


class ServerError(FunnelstreamError):
    """Kafka or Cassandra is unreachable, or rejected a request."""


class StateError(FunnelstreamError):
    """Stored data is missing or was written under different rules. The error is not retriable."""


def find_closest_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return the item of `known_names` most similar to `name`, ignoring case, or None if none is close."""
    names_by_key = {known_name.casefold(): known_name for known_name in known_names}
    matches = get_close_matches(name.casefold(), names_by_key, n=1)
    return names_by_key[matches[0]] if matches else None


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return an error message suffix that suggests a correction for `name`, or "" if there is none.

    >>> format_suggestion("windw", ["window", "zone"])
    "; did you mean 'window'?"
    """
    closest_name = find_closest_name(name, known_names)
    return f"; did you mean {closest_name!r}?" if closest_name else ""
