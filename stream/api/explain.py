"""`stream.explain`: one person's history, and how it is counted."""

from typing import Any

from stream.analytics.explain import Explanation, build_explanation
from stream.analytics.loading import Sources
from stream.api.inputs import WarningCallback, load_input
from stream.config.loader import collect_setting_values
from stream.config.rules import Rules
from stream.engine.queries.identity_links import IdentityLink, find_person_links, find_roots
from stream.engine.queries.person_history import PersonHistory, build_person_history
from stream.engine.shard import Shard
from stream.errors import SettingError
from stream.events.models import encode_person_id
from stream.events.readers.event_reader import ProgressCallback


def explain(
    person: str | int,
    source: Sources = None,
    *,
    anonymous: bool = False,
    progress: ProgressCallback | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Any,
) -> Explanation:
    """Return the explanation for `person`, which is a user id or, with `anonymous`, an anonymous id.

    With no `source`, the workers are queried. `stream.api` describes `settings` and the callbacks.

    >>> import polars as pl
    >>> visits = pl.DataFrame({"who": [1, 1, 2], "page": ["cart", "paid", "cart"], "at": "2026-01-05"})
    >>> result = explain(2, visits, user="who", event="page", time="at", steps=["cart", "paid"])
    >>> result.funnels[0].user.outcome
    'pending'
    """
    person_id = encode_person_id(person, is_anonymous=anonymous)
    if source is None:
        return _explain_from_workers(person_id, settings)
    shard = load_input(source, settings, progress, on_warning).shard
    assert shard is not None
    return _explain_from_shard(person_id, shard)


def _explain_from_shard(person_id: str, shard: Shard) -> Explanation:
    links = find_person_links(shard, [person_id])
    history = build_person_history(shard, *find_roots([person_id], links))
    return build_explanation(shard.rules, person_id, links, history)


def _explain_from_workers(person_id: str, overrides: dict[str, Any]) -> Explanation:
    # Imported here so that explaining from files does not import the broker clients and the worker.
    from stream.admin.temporary_worker import open_query_broker
    from stream.client.shard_queries import query_person_history
    from stream.client.stored_settings import add_stored_values
    from stream.common.async_tasks import run_blocking
    from stream.transforms.settings_loader import parse_settings_with_recipe

    if overrides.get("as_of") is not None:
        raise SettingError("--as-of is for files; stored histories are as of the workers' clock")
    settings = parse_settings_with_recipe(add_stored_values(collect_setting_values(**overrides)))
    if not (settings.kafka or settings.is_embedded):
        raise SettingError("give a file of events, or a cluster's address with --kafka HOST:PORT")

    async def query_workers() -> tuple[Rules, list[IdentityLink], PersonHistory]:
        async with open_query_broker(settings) as broker:
            return await query_person_history(broker, person_id)

    rules, links, history = run_blocking(query_workers())
    return build_explanation(rules, person_id, links, history)
