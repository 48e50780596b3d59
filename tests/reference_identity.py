"""The identity rules of the naive reference: which person each event counts for."""

from collections import defaultdict
from datetime import datetime

_MAX_TIME = datetime.fromisoformat("9999-01-01T00:00Z")


def _get_time(event):
    return datetime.fromisoformat(event["timestamp"])


def _find_linked_users(events):
    """Return the user of each linked anonymous id. An alias links the anonymous ids with the text of its two ids."""
    links = defaultdict(list)
    for event in events:
        user_id, anonymous_id, time = event.get("user_id"), event.get("anonymous_id"), _get_time(event)
        alias_ids = {user_id, event["previous_id"]} if event["type"] == "alias" else set()
        is_self_alias = len(alias_ids) == 1
        for alias_id in alias_ids:
            links[alias_id].append((is_self_alias, time, alias_id))
        if user_id and anonymous_id and not (is_self_alias and anonymous_id == user_id):
            links[anonymous_id].append((False, time, user_id))
    return {anonymous_id: min(candidates)[-1] for anonymous_id, candidates in links.items()}


def _find_root(user_id, aliases, linked_users):
    """Return the id that `user_id` is reported under."""
    edges = {(alias["previous_id"], alias["user_id"]) for alias in aliases}
    edges |= {(end, linked_users[end]) for edge in edges for end in edge if linked_users[end] != end}
    component = {user_id}
    for _ in edges:
        component |= {end for edge in edges if component.intersection(edge) for end in edge}

    def rank(candidate):
        times = [_get_time(alias) for alias in aliases if alias["user_id"] == candidate]
        return any(source == candidate for source, _ in edges), min(times, default=_MAX_TIME), candidate

    return min(component, key=rank)


def group_by_person(events):
    """Return the counted events by `(user_id, anonymous_id)`, of which exactly one is None."""
    linked_users = _find_linked_users(events)
    aliases = [
        event for event in events if event["type"] == "alias" and event["previous_id"] != event["user_id"]
    ]
    people = defaultdict(list)
    for event in events:
        if event["type"] in ("identify", "alias"):
            continue
        if user_id := event.get("user_id") or linked_users.get(event["anonymous_id"]):
            people[_find_root(user_id, aliases, linked_users), None].append(event)
        else:
            people[None, event["anonymous_id"]].append(event)
    return people
