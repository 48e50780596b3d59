"""The operations of mapping values. Each takes and returns packed byte ranges, where 0 is a missing value."""

import json
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from stream.columnar.hashing import compute_stable_hash, mix_hash
from stream.columnar.jit import Array, Bytes, Ints, kernel
from stream.columnar.string_array import StringArray
from stream.columnar.swar import unpack_range
from stream.config.mapping import Conversion
from stream.events.field_table import FieldTable
from stream.events.formats.money import FACTOR_SEPARATOR, multiply_decimals
from stream.events.json_writer import JsonFragment, join_json_fragments
from stream.events.mapping.referrers import classify_host, select_external_host
from stream.events.parsers.decimals import (
    DECIMAL_POINT,
    INTEGER,
    NOT_A_NUMBER,
    classify_numbers,
    parse_millionths,
)
from stream.events.parsers.string_ranges import append_strings, find_distinct, get_strings

_MILLION = 10**6


def _convert_to_lowercase(text: bytes) -> bytes:
    return text.decode(errors="surrogateescape").lower().encode(errors="surrogateescape")


def _get_list_item(text: bytes, index: int) -> bytes:
    """Return item `index` of the JSON list `text`, or `b""` if that is not a string or an integer."""
    try:
        items = json.loads(text)
        item = items[index] if isinstance(items, list) else None
        return str(item).encode() if type(item) in (str, int) else b""
    except ValueError, IndexError:
        return b""


CONVERSIONS: dict[Conversion, Callable[[bytes], bytes]] = {
    "lowercase": _convert_to_lowercase,
    "channel": lambda host: classify_host(host.decode(errors="replace")).encode(),
    "first": lambda text: _get_list_item(text, 0),
    "last": lambda text: _get_list_item(text, -1),
}


def select_external_hosts(
    fields: FieldTable, referrer_hosts: Ints, page_hosts: Ints, site_hosts: Sequence[str]
) -> Ints:
    """Return `select_external_host` of each pair of `referrer_hosts` and `page_hosts`."""
    (referrers, referrer_indexes), (pages, page_indexes) = (
        find_distinct(fields, ranges) for ranges in (referrer_hosts, page_hosts)
    )
    pairs, pair_indexes = np.unique(referrer_indexes * len(pages) + page_indexes, return_inverse=True)
    hosts = [
        select_external_host(referrers[pair // len(pages)], pages[pair % len(pages)], site_hosts)
        for pair in pairs.tolist()
    ]
    return append_strings(fields, StringArray.from_bytes(hosts))[pair_indexes]


def multiply_amounts(fields: FieldTable, amounts: Ints, factors: Ints) -> Ints:
    """Update and return the packed ranges `amounts`, multiplied by `factors`. A missing factor is 1.

    An operand that is not an unambiguous plain number is joined to the other by `FACTOR_SEPARATOR`, for validation
    to parse under the column's decimal mark.
    """
    left, right = get_strings(fields, amounts), get_strings(fields, factors)
    rows = np.flatnonzero((left.lengths > 0) & (right.lengths > 0))
    rows = rows[(right.lengths[rows] > 1) | (fields.data[right.starts[rows]] != ord("1"))]
    if not len(rows):
        return amounts
    left, right = left.take(rows), right.take(rows)
    is_plain = np.isin(classify_numbers(left), (INTEGER, DECIMAL_POINT))
    is_plain &= np.isin(classify_numbers(right), (INTEGER, DECIMAL_POINT))
    products = multiply_decimals(left.take(is_plain).to_series(), right.take(is_plain).to_series())
    is_plain[is_plain] = products.is_not_null().to_numpy()
    fragments = [
        JsonFragment("", left.take(~is_plain)),
        JsonFragment(FACTOR_SEPARATOR, right.take(~is_plain)),
    ]
    for selected_rows, texts in (
        (rows[is_plain], StringArray.from_series(products.drop_nulls().cast(pl.String))),
        (rows[~is_plain], join_json_fragments(fragments, int((~is_plain).sum()))),
    ):
        amounts[selected_rows] = append_strings(fields, texts)
    return amounts


def compute_remainders(fields: FieldTable, totals: Ints, item_amounts: Ints, item_rows: Ints) -> Ints:
    """Return each of `totals` less its `item_amounts`. `item_rows` has each item's index in `totals`.

    A remainder is missing unless it is positive, some item has no amount, and the other items' amounts are valid.
    """

    def count_items(is_counted: Array) -> Ints:
        return np.bincount(item_rows[is_counted], minlength=len(totals))

    remainders = np.where(count_items(item_amounts == 0), totals, 0)
    rows = np.flatnonzero(remainders * (count_items(item_amounts != 0) > 0))
    if len(rows):
        parsed_items = np.where(item_amounts, _parse_amounts(fields, item_amounts), 0)
        parsed_totals = _parse_amounts(fields, totals)
        is_valid = (parsed_totals != NOT_A_NUMBER) & (count_items(parsed_items == NOT_A_NUMBER) == 0)
        np.subtract.at(parsed_totals, item_rows, parsed_items)
        remainders[rows], rows = 0, rows[is_valid[rows] & (parsed_totals[rows] > 0)]
        remainders[rows] = _append_amounts(fields, pl.Series(parsed_totals[rows]))
    return remainders


def mix_text_hashes(fields: FieldTable, ranges: Ints, rows: Ints, key: int, hashes: Ints) -> None:
    """Mix the text of each non-empty range, under `key`, into the entry of `hashes` that `rows` gives."""
    _mix_text_hashes(fields.data, ranges, rows, key, hashes)


def append_hashes(fields: FieldTable, hashes: Ints) -> Ints:
    """Append `hashes` to `fields.data` as hexadecimal text, and return their ranges."""
    return append_strings(fields, StringArray.from_hashes(hashes))


def _parse_amounts(fields: FieldTable, ranges: Ints) -> Ints:
    return parse_millionths(get_strings(fields, ranges))


def _append_amounts(fields: FieldTable, millionths: pl.Series) -> Ints:
    amounts = millionths.cast(pl.Decimal(38, 6)) / _MILLION
    return append_strings(fields, StringArray.from_series(amounts.cast(pl.String)))


@kernel
def _mix_text_hashes(data: Bytes, ranges: Ints, rows: Ints, key: int, hashes: Ints) -> None:
    for i in range(len(ranges)):
        if ranges[i]:
            start, end = unpack_range(ranges[i])
            hashes[rows[i]] = mix_hash(hashes[rows[i]], compute_stable_hash(data, start, end, key))
