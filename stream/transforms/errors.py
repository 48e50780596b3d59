"""Exceptions raised while validating or running a recipe."""

from stream.errors import FunnelstreamError, InputError, SettingError


class RecipeError(SettingError):
    """A recipe is invalid. No step has run."""


class RecipeStepError(FunnelstreamError):
    """A step's function raised an exception or returned an unusable value."""


class UserAssertionError(RecipeStepError):
    """An `assert` failed in a user-defined function."""


class MissingColumnError(InputError):
    """An argument names a column that the frame does not have."""
