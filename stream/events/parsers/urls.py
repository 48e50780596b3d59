"""Extraction of the host, path, hash route, query or one parameter from URLs."""

import re

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream.columnar.intrinsics import SIMD_BLOCK_BYTES, mask_bytes_equal
from stream.columnar.jit import Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import to_byte_array
from stream.columnar.swar import HEX_DIGITS, load_byte, load_prefix, pack_range, to_int64, unpack_range
from stream.events.field_table import FieldTable, sum_range_lengths
from stream.events.parsers.string_ranges import convert_distinct

_SLASH, _COLON, _QUESTION_MARK, _HASH, _AMPERSAND, _PERCENT, _PLUS, _SPACE = b"/:?#&%+ "
_UPPERCASE_A, _UPPERCASE_Z = b"AZ"
_HOST, _PATH, _ROUTE, _QUERY, _PARAMETER = range(5)
_PART_CODES = {"host": _HOST, "path": _PATH, "route": _ROUTE, "query": _QUERY}
# What remains of `&amp;` in a link that was HTML-escaped twice.
_ENTITY_SUFFIX = np.uint64(int.from_bytes(b"amp;", "little"))
_ESCAPE_RUN = re.compile(rb"(?:%[0-9a-fA-F]{2})+")


def extract_url_parts(fields: FieldTable, url_ranges: Ints, url_part: str) -> Ints:
    """Return the packed range in `fields.data` of `url_part` of each URL in the packed `url_ranges`.

    `url_part` is `host`; `query`, for the text from the first `?` or `#`; or one of these, which are percent-decoded:
    `path`, without trailing slashes; `route`, for the path and fragment of a URL that has a fragment; `?name`.
    """
    part = _PART_CODES.get(url_part, _PARAMETER)
    prefix = to_byte_array(f"{url_part[1:]}=".encode().lower())
    raw_ranges = np.zeros(len(url_ranges), np.int64)
    _locate_parts(fields.data, url_ranges, part, prefix, raw_ranges)
    if part in (_HOST, _QUERY) or not raw_ranges.any():
        return raw_ranges
    offset = fields.reserve_bytes(sum_range_lengths(raw_ranges) + len(raw_ranges))
    part_ranges = np.zeros(len(url_ranges), np.int64)
    end = _decode_parts(fields.data, raw_ranges, part == _PARAMETER, offset, part_ranges)
    fields.release_bytes(end)
    try:
        fields.data[offset:end].tobytes().decode()
    except UnicodeDecodeError:
        space = b" " if part == _PARAMETER else b"+"
        part_ranges = convert_distinct(
            fields, raw_ranges, lambda text: _ESCAPE_RUN.sub(_decode_escape_run, text.replace(b"+", space))
        )
    return convert_distinct(fields, part_ranges, normalize_route) if part == _ROUTE else part_ranges


def normalize_route(route: bytes) -> bytes:
    """Return the path and fragment `route` without its query, the `!` of `#!`, and trailing slashes.

    >>> normalize_route(b"/app/?a=1#!/plans/"), normalize_route(b"/#/")
    (b'/app#/plans', b'/#')
    """
    path, _, fragment = route.partition(b"#")
    return (path.partition(b"?")[0].rstrip(b"/") or b"/") + b"#" + fragment.removeprefix(b"!").rstrip(b"/")


def _decode_escape_run(match: re.Match[bytes]) -> bytes:
    """Return the consecutive escapes of `match` as UTF-8, reading them as Windows-1252 if they are not UTF-8."""
    escapes = match[0]
    decoded = bytes.fromhex(escapes.replace(b"%", b"").decode())
    try:
        return decoded.decode().encode()
    except UnicodeDecodeError:
        # In `20%deal`, the percent sign was never an escape.
        if match.string[: match.start()][-1:].isdigit() and escapes[1:].isalpha():
            return escapes
        return decoded.decode("cp1252", "replace").encode()


@subkernel
def _find_byte(data: Bytes, offset: int, end: int, delimiter: int) -> int:
    """Return the offset of the first `delimiter` or `#` in `data[offset:end]`, or `end`."""
    while offset < end:
        matches = mask_bytes_equal(data, offset, delimiter) | mask_bytes_equal(data, offset, to_int64(_HASH))
        if matches:
            return min(offset + to_int64(trailing_zeros(matches)), end)
        offset += SIMD_BLOCK_BYTES
    return end


@subkernel
def _find_host(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return the range of the text after `//` and before the path. It is empty if the URL has no `//`."""
    slash = _find_byte(data, start, end, to_int64(_SLASH))
    has_scheme = slash == start or load_byte(data, slash - 1) == _COLON
    if has_scheme and slash + 1 < end and load_byte(data, slash + 1) == _SLASH:
        return slash + 2, _find_byte(data, slash + 2, end, to_int64(_SLASH))
    return start, start


@subkernel
def _find_path(data: Bytes, start: int, end: int) -> tuple[int, int]:
    host_start, path_start = _find_host(data, start, end)
    if path_start == end and host_start > start:
        return host_start - 1, host_start
    while end > path_start + 1 and load_byte(data, end - 1) == _SLASH:
        end -= 1
    return path_start, end


@subkernel
def _load_lowercase_byte(data: Bytes, offset: int) -> int:
    byte = load_byte(data, offset)
    return to_int64(byte + 32 * (_UPPERCASE_A <= byte <= _UPPERCASE_Z))


@subkernel
def _find_parameter(data: Bytes, offset: int, end: int, prefix: Bytes) -> tuple[int, int]:
    """Return the first non-empty value after the lower-case `prefix`, in the query at `offset` or the fragment."""
    while offset < end:
        start, i = offset + 1, 0
        is_fragment = load_byte(data, offset) == _HASH
        offset = _find_byte(data, start, end, to_int64(_AMPERSAND))
        if is_fragment:  # A hash route has its own query.
            offset = _find_byte(data, start, offset, to_int64(_QUESTION_MARK))
        if offset - start > 4 and load_prefix(data, start, start + 4) == _ENTITY_SUFFIX:
            start += 4
        if offset - start > len(prefix):
            while i < len(prefix) and _load_lowercase_byte(data, start + i) == load_byte(prefix, i):
                i += 1
            if i == len(prefix):
                return start + i, offset
    return 0, 0


@kernel
def _locate_parts(data: Bytes, url_ranges: Ints, part: int, prefix: Bytes, raw_ranges: Ints) -> None:
    for i in range(len(url_ranges)):
        if not url_ranges[i]:
            continue
        start, end = unpack_range(url_ranges[i])
        query = _find_byte(data, start, end, to_int64(_QUESTION_MARK))
        if part == _PARAMETER:
            start, end = _find_parameter(data, query, end, prefix)
        elif part == _QUERY:
            start = query
        elif part == _PATH:
            start, end = _find_path(data, start, query)
        elif part == _HOST:
            host_start, host_end = _find_host(data, start, query)
            # Without a scheme, as in `example.com/a`, the host is the text before the first slash.
            end = host_end if host_start > start else _find_byte(data, start, query, to_int64(_SLASH))
            start = host_start
        else:
            fragment = _find_byte(data, query, end, to_int64(_HASH))
            start = _find_host(data, start, query)[1]
            end = _find_byte(data, fragment + 1, end, to_int64(_QUESTION_MARK)) if fragment < end else start
        raw_ranges[i] = pack_range(start, end) if start < end else 0


@kernel
def _decode_parts(
    data: Bytes, raw_ranges: Ints, is_plus_a_space: bool, output_offset: int, part_ranges: Ints
) -> int:
    """Write the percent-decoded `raw_ranges` from `output_offset` on, and return the final offset."""
    for i in range(len(raw_ranges)):
        offset, end = unpack_range(raw_ranges[i])
        output_start = output_offset
        while offset < end:
            byte = load_byte(data, offset)
            if byte == _PERCENT and offset + 2 < end:
                code = 16 * HEX_DIGITS[load_byte(data, offset + 1)] + HEX_DIGITS[load_byte(data, offset + 2)]
                if code >= 0:
                    byte, offset = code, offset + 2
            elif byte == _PLUS and is_plus_a_space:
                byte = _SPACE
            data[output_offset], offset, output_offset = byte, offset + 1, output_offset + 1
        if output_start < output_offset:
            part_ranges[i] = pack_range(output_start, output_offset)
            # The separator keeps the bytes of two parts from forming one valid character.
            data[output_offset], output_offset = _SPACE, output_offset + 1
    return output_offset
