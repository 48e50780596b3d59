"""`stream.chances`: each pending person's probability of converting."""

from typing import Any

import polars as pl

from stream.analytics.loading import Sources
from stream.analytics.scoring import Chances, score_pending_people
from stream.api.inputs import WarningCallback, load_input
from stream.config.loader import collect_setting_values
from stream.engine.queries.pending_people import list_pending_people
from stream.errors import SettingError
from stream.events.readers.event_reader import ProgressCallback


def chances(
    source: Sources = None,
    *,
    funnel: str | None = None,
    progress: ProgressCallback | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Any,
) -> Chances:
    """Return the conversion probability of each person who is pending in `funnel`, by default the first.

    `settings` are those of the command line, such as `steps`, `by`, `traits`, `as_of`, `kafka` and `cassandra`.
    `stream.api` describes `source` and the callbacks.

    >>> from stream.traffic import Traffic
    >>> result = chances(Traffic(people=5_000).events(), traits="device")
    >>> result.people["step"][0], result.properties[0].value
    ('opportunity', 'desktop')
    """
    loaded = load_input(source, settings, progress, on_warning)
    rules = loaded.snapshot.rules
    selected_funnel = rules.get_funnel(funnel)
    if loaded.shard is None:
        pending = _query_pending_people(selected_funnel.name, settings)
    else:
        pending = list_pending_people(loaded.shard, rules.funnels.index(selected_funnel))
    return score_pending_people(loaded.snapshot, selected_funnel, pending)


def _query_pending_people(funnel_name: str, overrides: dict[str, Any]) -> pl.DataFrame:
    # Imported here so that scoring files does not import the broker clients and the worker.
    from stream.admin.temporary_worker import query_live_shards
    from stream.client.stored_settings import add_stored_values
    from stream.protocol.queries import PENDING_PEOPLE_QUERY
    from stream.transforms.settings_loader import parse_settings_with_recipe

    settings = parse_settings_with_recipe(add_stored_values(collect_setting_values(**overrides)))
    if not (settings.kafka or settings.is_embedded):
        raise SettingError("only the workers can list pending people; also give --kafka HOST:PORT")
    return pl.concat(
        map(pl.read_ipc, query_live_shards(settings, PENDING_PEOPLE_QUERY, funnel_name.encode()))
    )
