"""`stream.waits`: each step's transition rate and duration."""

from typing import Any

from stream.analytics.loading import Sources
from stream.analytics.step_durations import Waits, summarize_step_durations
from stream.api.inputs import WarningCallback, load_input
from stream.events.readers.event_reader import ProgressCallback
from stream.models.fitting import fit_model


def waits(
    source: Sources = None,
    *,
    funnel: str | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Any,
) -> Waits:
    """Return the fitted rate and duration of each step of `funnel`, overall and by segment.

    `funnel` defaults to the first. `stream.api` describes `source`, `settings` and the callbacks.

    >>> from stream.traffic import Traffic
    >>> first = waits(Traffic(people=5_000).events(), by="device").steps[0]
    >>> first.to, first.check.passes, first.segments[0].values
    ('lead', True, {'device': 'mobile'})
    """
    snapshot = load_input(source, settings, progress, on_warning).snapshot
    return summarize_step_durations(fit_model(snapshot, snapshot.rules.get_funnel(funnel)), seed)
