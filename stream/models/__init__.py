"""Statistical models fitted from additive aggregates. This package does no I/O and reads no clock.

Conventions shared by the subpackages:

- A duration is a fraction of the funnel's window, unless its name has a unit suffix.
- A step duration belongs to the step that it starts from, indexed from 0.
- An outcome is how a step duration ended: `ADVANCED`, `EXITED` or `CENSORED`.
- Array shapes are written as their axes, such as (outcome, step, bin).
"""

from stream.models.fitting import fit_model
from stream.models.forecast.conversions import Forecast, fit_and_forecast, forecast_conversions
from stream.models.funnel_model import FunnelModel

__all__ = ["Forecast", "FunnelModel", "fit_and_forecast", "fit_model", "forecast_conversions"]
