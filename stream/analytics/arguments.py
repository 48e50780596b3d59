"""Validation of the arguments that several analyses share."""

from stream.errors import SettingError


def validate_seed(seed: int) -> None:
    """Raise `SettingError` unless `seed` is a non-negative 64-bit signed integer."""
    if not 0 <= seed < 2**63:
        raise SettingError(f"seed must be from 0 to 2**63 - 1, not {seed}")
