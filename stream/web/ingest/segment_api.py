"""Parse requests of Segment's HTTP Tracking API.

Messages are enriched as Segment's servers would enrich them. The Segment mapping later turns them into events.
"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.json import decode, encode

from stream.events.marking import mark_segment
from stream.web.asgi_responses import HttpError
from stream.web.ingest.body_parsing import (
    JSON_ERRORS,
    ParsedBody,
    RawRecord,
    check_record_count,
    pack_records,
    replace_lone_surrogates,
)

_CALLS = ("batch", "track", "page", "identify", "alias", "screen", "group")
# Segment's browser library abbreviates a call to its first letter, and its Java library posts to `/v1/import/`.
_CALL_BY_NAME = {name: call for call in _CALLS for name in (call, call[0])} | {"import": "batch"}
CALL_BY_PATH = {f"/v1/{name}{slash}": call for name, call in _CALL_BY_NAME.items() for slash in ("", "/")}

# A smaller skew may be network latency, and correcting for that could reorder a person's events.
_MIN_CLOCK_SKEW = timedelta(minutes=1)
_NULL = Raw(b"null")

JsonMembers = dict[str, Raw]


class _Envelope(msgspec.Struct, rename="camel"):
    batch: Raw = _NULL
    write_key: str | None = None
    sent_at: Raw = _NULL
    context: JsonMembers | None = None


class _CompleteMessage(msgspec.Struct, rename="camel", gc=False):
    """Decoding to this type succeeds only for a message that needs no enrichment."""

    timestamp: str
    sent_at: None = None
    write_key: None = None


def parse_segment_body(call: str, body: bytes) -> ParsedBody:
    """Return the enriched messages and the write key in `body`. Raise `HttpError` if it is not a valid `call`."""
    now = datetime.now(UTC)
    body = replace_lone_surrogates(body)
    try:
        envelope = decode(body, type=_Envelope)
        if call != "batch":
            message = _enrich_message(body, _Envelope(), now, call)
            return ParsedBody(mark_segment(pack_records([message])), envelope.write_key or "")
        if envelope.batch == _NULL:
            raise HttpError(400, "the body has no `batch`; put the messages in an array of that name")
        messages: list[Any] = decode(envelope.batch, type=list[Raw])
    except JSON_ERRORS as error:
        raise HttpError(400, f"the body is not a valid Segment {call} call: {error}") from None
    check_record_count(len(messages))
    if envelope.context or _compute_clock_skew(envelope.sent_at, now) or not _is_complete(envelope.batch):
        messages = [_enrich_message(message, envelope, now) for message in messages]
    return ParsedBody(mark_segment(pack_records(messages)), envelope.write_key or "")


def _is_complete(batch: Raw) -> bool:
    with suppress(*JSON_ERRORS):
        return bool(decode(batch, type=list[_CompleteMessage]))
    return False


def _enrich_message(
    message: RawRecord, envelope: _Envelope, now: datetime, call: str | None = None
) -> RawRecord:
    """Return `message` with its type, the context of `envelope` and a corrected timestamp, and no write key."""
    try:
        # Values stay raw, so that amounts keep their exact digits.
        members: dict[str, Any] = decode(message, type=JsonMembers)
    except JSON_ERRORS:
        # The decoder rejects it with a reason, like any other invalid record.
        return message
    # The secret must not be stored.
    members.pop("writeKey", None)
    if call:
        members["type"] = call
    if envelope.context:
        with suppress(*JSON_ERRORS):
            message_context = decode(members.get("context", _NULL), type=JsonMembers | None)
            members["context"] = envelope.context | (message_context or {})
    if members.get("timestamp", _NULL) == _NULL:
        members["timestamp"] = members.get("originalTimestamp", _NULL)
    if members["timestamp"] == _NULL:
        members["timestamp"] = now
    # A message with `receivedAt` has passed through a collector, which has already corrected its timestamp.
    elif "receivedAt" not in members:
        sent_at = members.get("sentAt", _NULL) if envelope.sent_at == _NULL else envelope.sent_at
        if skew := _compute_clock_skew(sent_at, now):
            with suppress(*JSON_ERRORS, OverflowError):
                original_timestamp = members["timestamp"]
                members |= {
                    "timestamp": decode(original_timestamp, type=datetime) + skew,
                    "originalTimestamp": original_timestamp,
                }
    return encode(members)


def _compute_clock_skew(sent_at: Raw, now: datetime) -> timedelta | None:
    """Return `now - sent_at`, or None if `sent_at` is invalid or within `_MIN_CLOCK_SKEW` of `now`."""
    try:
        sent_time = decode(sent_at, type=datetime)
    except JSON_ERRORS:
        return None
    return now - sent_time if sent_time.tzinfo and abs(now - sent_time) > _MIN_CLOCK_SKEW else None
