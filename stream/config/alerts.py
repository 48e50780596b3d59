"""Alert settings: thresholds, drop and silence detection, and the webhook."""

from datetime import timedelta
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import FiniteFloat, SecretStr, field_validator, model_validator

from stream.common.time import format_duration
from stream.config.field_types import Duration, FrozenModel, Name
from stream.config.funnel import Funnel, normalize_step_name

_HOUR = timedelta(hours=1)
_MAX_THRESHOLD_PERIOD = timedelta(days=7)


class Threshold(FrozenModel):
    """A bound on the journeys that reached `step` in the last complete hours, which span `over`.

    It applies to their count, or to their ratio to the journeys that reached the previous step.
    """

    step: Name
    funnel: Name | None = None
    of: Literal["rate", "count"] = "rate"
    below: FiniteFloat | None = None
    above: FiniteFloat | None = None
    over: Duration = timedelta(days=1)

    @model_validator(mode="after")
    def _validate_bound(self) -> Self:
        if (self.below is None) == (self.above is None):
            raise ValueError("set exactly one of below and above")
        bound = self.below or self.above or 0
        if self.of == "rate" and not 0 <= bound <= 1:
            raise ValueError(
                f"a rate must be from 0 to 1, not {bound:g}; for a number of journeys, add `of: count`"
            )
        if self.over % _HOUR or self.over > _MAX_THRESHOLD_PERIOD:
            raise ValueError(
                f"`over` must be a multiple of 1h, up to {_MAX_THRESHOLD_PERIOD.days} days, "
                f"not {format_duration(self.over)}"
            )
        return self

    def find_step_index(self, funnel: Funnel) -> int | None:
        """Return the index of `step` in `funnel`, or None if this threshold does not apply to `funnel`."""
        if self.funnel not in (None, funnel.name):
            return None
        # The first step has no previous step, and so no rate.
        min_index = 1 if self.of == "rate" else 0
        for index, name in enumerate(funnel.steps):
            if index >= min_index and normalize_step_name(name) == normalize_step_name(self.step):
                return index
        return None


class AlertSettings(FrozenModel):
    alert_drops: bool = True
    alert_rejects: bool = True
    alert_thresholds: tuple[Threshold, ...] = ()
    # If None, the limit is derived from the expected traffic at that hour.
    alert_silence: Duration | None = None
    # The URL is a secret, because it is all that is needed to post to the webhook.
    alert_webhook: SecretStr | None = None

    @field_validator("alert_webhook")
    @classmethod
    def _validate_webhook(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not _is_http_url(url.get_secret_value()):
            raise ValueError("it must be an http or https URL")
        return url

    def validate_thresholds(self, funnels: tuple[Funnel, ...]) -> None:
        """Raise `ValueError` if a threshold applies to none of `funnels`."""
        for threshold in self.alert_thresholds:
            if all(threshold.find_step_index(funnel) is None for funnel in funnels):
                reason = (
                    f"the funnel {threshold.funnel!r} does not have" if threshold.funnel else "no funnel has"
                )
                qualifier = " after its first step" if threshold.of == "rate" else ""
                raise ValueError(
                    f"alert_thresholds names the step {threshold.step!r}, which {reason}{qualifier}"
                )


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
