"""Event types and identity events, which all presets share."""

from typing import Any

# The settings of a mapping, an event or a value, before validation.
type Settings = dict[str, Any]

STATE, CLICK, PURCHASE, IDENTIFY, ALIAS = (
    {"type": {"constant": name}} for name in ("signup_state", "ad_click", "purchase", "identify", "alias")
)
TRUE = {"constant": "true"}


def replace_present(value: Any, text: str) -> Settings:
    """Return a value that is `text` wherever `value` is present."""
    return {"field": [value], "patterns": {"*": text}}


def build_identify_event(where: Settings, **ids: Any) -> Settings:
    """Return an event that links a visitor to a user. `ids` replace the mapping's id fields."""
    return {"where": where, "fields": IDENTIFY | ids, "needs": "user_id, anonymous_id"}


def build_alias_event(where: Settings, user_id: Any, previous_id: Any) -> Settings:
    """Return an event that makes `user_id` and `previous_id` one person.

    If they are equal, the id is a known user's unless another event links it to a different user.
    """
    fields = ALIAS | {"user_id": user_id, "previous_id": previous_id, "anonymous_id": {"constant": ""}}
    return {"where": where, "fields": fields, "needs": "user_id, previous_id"}
