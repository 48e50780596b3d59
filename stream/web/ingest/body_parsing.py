"""Decompress a request body and split it into the records that are written to the broker."""

import gzip
import io
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from stream.columnar.string_array import StringArray, to_byte_array
from stream.events.parsers.json_arrays import split_json_arrays
from stream.protocol.topics import MAX_MESSAGE_BYTES
from stream.web.asgi_responses import HttpError

MAX_RECORDS = 250_000
# The decoder rejects a longer record anyway, and a prefix of this length always fits in a broker message.
_MAX_RECORD_BYTES = MAX_MESSAGE_BYTES // 2
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"

# An escaped backslash, a surrogate pair, or a lone surrogate (group 1).
_SURROGATE_ESCAPE = re.compile(rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F]\w\w))")
_validate_json = msgspec.json.Decoder(msgspec.Raw).decode

RawRecord = bytes | msgspec.Raw
# What msgspec raises for input that is malformed or not of the requested type.
JSON_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


class ParsedBody(NamedTuple):
    records: StringArray
    # Empty unless the body itself contains one.
    write_key: str = ""


def decompress_gzip(body: bytes, max_bytes: int) -> bytes:
    """Return `body` decompressed, truncated to `max_bytes + 1`. Raise `HttpError` if it is not valid gzip."""
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_bytes + 1)
    except EOFError:
        raise HttpError(400, "the gzip body is truncated; send it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise HttpError(400, f"Content-Encoding is gzip, but the body is not valid gzip: {error}") from None


def parse_native_body(body: bytes) -> ParsedBody:
    """Return the records in `body`: a JSON array, JSON Lines, or one object that may span several lines.

    >>> parse_native_body(b'{"a": 1}\\r\\n\\nnot json').records.to_bytes()
    [b'{"a": 1}\\r', b'not json']
    """
    body = body.removeprefix(_BYTE_ORDER_MARK).strip()
    if not body:
        raise HttpError(400, "the body is empty; post a JSON array of events, or one event per line")
    is_array = body.startswith(b"[")
    try:
        _validate_json(replace_lone_surrogates(body))
    except JSON_ERRORS as error:
        if is_array:
            raise HttpError(400, f"the body starts with '[' but is not a valid JSON array: {error}") from None
        # The limit allows one blank line per event.
        lines = body.split(b"\n", 2 * MAX_RECORDS)
        check_record_count((len(lines) + 1) // 2)
        return ParsedBody(pack_records(list(filter(bytes.strip, lines))))
    document = StringArray(to_byte_array(body), np.zeros(1, np.int64), np.array([len(body)]))
    return ParsedBody(_enforce_limits(split_json_arrays(document)[0] if is_array else document))


def replace_lone_surrogates(body: bytes) -> bytes:
    r"""Return `body` with each escaped lone surrogate replaced by U+FFFD.

    Browsers produce them when truncating a string, and msgspec would reject the whole body for one.

    >>> print(replace_lone_surrogates(rb'"\ud83d\ude00 \ud83d \\ud83d"').decode())
    "\ud83d\ude00 \ufffd \\ud83d"
    """
    return _SURROGATE_ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)


def pack_records(records: Sequence[RawRecord]) -> StringArray:
    """Return `records` as one array, truncating oversized ones. Raise `HttpError` if there are too many."""
    return _enforce_limits(StringArray.from_bytes(records))


def check_record_count(record_count: int) -> None:
    """Raise `HttpError` if `record_count` exceeds `MAX_RECORDS`."""
    if record_count > MAX_RECORDS:
        raise HttpError(413, f"the request has more than {MAX_RECORDS:,} events; split it into several")


def _enforce_limits(records: StringArray) -> StringArray:
    check_record_count(records.size)
    if len(records.data) <= _MAX_RECORD_BYTES:
        return records
    return records._replace(ends=records.starts + records.lengths.clip(max=_MAX_RECORD_BYTES))
