"""The kernels that list the paths of orders and the non-converting paths, as facts for `attribution_paths.py`."""

import math
from typing import Any, NamedTuple

from stream.columnar.hashing import mix_hash
from stream.columnar.jit import Array, Ints, kernel, subkernel
from stream.columnar.swar import to_int64
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID, MILLION
from stream.engine.matching.last_click import NO_CLICK, is_within_lookback

# A longer path is truncated to its first click and its latest clicks.
MAX_TOUCHES = 12
# An order examines at most this many eligible clicks, so that a bot's history does not take quadratic time.
MAX_LOOKBACK_CLICKS = 1_000
# Paths and landing pages are hashed into this many stored rows.
BUCKET_COUNT = 64

# The columns common to all three kinds of fact, followed by those of a click, of a path and of a share.
PERSON, TIME, ATTRIBUTE_SET, AMOUNT = range(4)
CHANNEL, IS_LAST_TOUCH = 4, 5
BUCKET, LENGTH, IS_CONVERSION, TOUCHES = 4, 5, 6, 7
SHARE = 5
NO_PURCHASE = -1
# An order's amounts are summed in one fact only up to this magnitude, so that the sum cannot overflow.
_MAX_SUMMED_AMOUNT = 1 << 61


class OrderLines(NamedTuple):
    """Order `i` has the lines `order_bounds[i]:order_bounds[i + 1]`. The other fields have one entry per line."""

    people: Ints
    rows: Array
    order_bounds: Ints
    companies: Ints
    currency_set_ids: Ints
    currencies: Ints


class CompanyIndex(NamedTuple):
    """A linked list of the clicks for each company, so that an order never scans those for other companies."""

    companies: Ints  # By click.
    latest_clicks: Ints  # By company.
    previous_clicks: Ints  # By click.
    cursors: Ints  # Scratch space: a position in each list that is being merged.


@subkernel
def _compute_decay(half_lives: float) -> float:
    """Return `0.5 ** half_lives` from a Taylor series, since libm's result differs between machines."""
    if half_lives == 0:
        return 1.0
    halvings = min(int(half_lives), 62)
    exponent, power = -math.log(2) * min(half_lives - halvings, 1.0), 1.0
    for term in range(14, 0, -1):
        power = 1 + power * exponent / term
    return power / (1 << halvings)


@kernel
def _write_path(touches: Ints, touch_count: Any, clicks: Ints, channel_hashes: Ints, path: Ints) -> None:
    """Write the clicks `touches[:touch_count]`, which are latest first, to `path`. Truncate `touches` in place."""
    length, path_hash = min(touch_count, MAX_TOUCHES), 0
    if length:
        touches[length - 1] = touches[touch_count - 1]
    for index in range(MAX_TOUCHES):
        path[TOUCHES + index] = EMPTY_STRING_ID
    for index in range(length):
        click = touches[length - 1 - index]
        path[TOUCHES + index], path_hash = clicks[click, CHANNEL], mix_hash(path_hash, channel_hashes[click])
    path[BUCKET], path[LENGTH] = path_hash & (BUCKET_COUNT - 1), length


@kernel
def _write_shares(touches: Ints, clicks: Ints, half_life_us: int, path: Ints, shares: Ints) -> None:
    """Write a share for each touch of `path`. Cumulative sums are rounded, so the shares sum to the exact total."""
    length, total_weight, cumulative_weight, previous_share, previous_amount = path[LENGTH], 0.0, 0.0, 0, 0
    for i in range(length):
        total_weight += _compute_decay((clicks[touches[0], TIME] - clicks[touches[i], TIME]) / half_life_us)
    for i in range(length):
        cumulative_weight += _compute_decay(
            (clicks[touches[0], TIME] - clicks[touches[i], TIME]) / half_life_us
        )
        fraction = cumulative_weight / total_weight
        cumulative_share = round(fraction * MILLION)
        cumulative_amount = path[AMOUNT] if i == length - 1 else round(fraction * path[AMOUNT])
        for column in (PERSON, TIME, ATTRIBUTE_SET):
            shares[i, column] = path[column]
        shares[i, CHANNEL] = path[TOUCHES + length - 1 - i]
        shares[i, SHARE] = (cumulative_share - previous_share) * path[IS_CONVERSION]
        shares[i, AMOUNT] = cumulative_amount - previous_amount
        previous_share, previous_amount = cumulative_share, cumulative_amount


@kernel
def _find_eligible_clicks(
    lines: OrderLines,
    order: int,
    index: CompanyIndex,
    clicks: Ints,
    click_end: int,
    lookback_us: int,
    touches: Ints,
) -> int:
    """Write the eligible clicks of `order` before `click_end` to `touches`, latest first, and return their number."""
    first_line, cursors, cursor_count, accepts_any_company = (
        lines.order_bounds[order],
        index.cursors,
        1,
        False,
    )
    cursors[0] = index.latest_clicks[EMPTY_STRING_ID]
    for line in range(first_line, lines.order_bounds[order + 1]):
        accepts_any_company |= lines.companies[line] == EMPTY_STRING_ID
        cursors[cursor_count] = index.latest_clicks[lines.companies[line]]
        cursor_count += cursors[cursor_count] != cursors[cursor_count - 1]
    click, touch_count = click_end, 0
    while touch_count < MAX_LOOKBACK_CLICKS:
        if accepts_any_company:
            click -= 1
        else:
            previous_click, click = click, NO_CLICK
            for i in range(cursor_count):
                if cursors[i] == previous_click:
                    cursors[i] = index.previous_clicks[previous_click]
                click = max(click, cursors[i])
        # The lists are never reset, so they continue with the clicks of other people.
        if click == NO_CLICK or clicks[click, PERSON] != lines.people[first_line]:
            break
        if not is_within_lookback(clicks[click, TIME], lines.rows[first_line].time_us, lookback_us):
            break
        touches[touch_count] = click
        touch_count += 1
    return touch_count


@kernel
def list_paths(
    lines: OrderLines,
    index: CompanyIndex,
    channel_hashes: Ints,
    lookback_us: int,
    half_life_us: int,
    is_converting: Array,
    touches: Ints,
    clicks: Ints,
    paths: Ints,
    shares: Ints,
) -> tuple[int, int]:
    """Fill `paths` and `shares`, set IS_LAST_TOUCH in `clicks`, and return the number of paths and of shares.

    An order has a path fact for each run of lines in one currency. Only the first is a conversion.
    """
    click_end = order = path_count = share_count = to_int64(0)
    order_count = len(lines.order_bounds) - 1
    while click_end < len(clicks) or order < order_count:
        person = lines.people[lines.order_bounds[order]] if order < order_count else clicks[click_end, PERSON]
        if click_end < len(clicks):
            person = min(person, clicks[click_end, PERSON])
        first_click = click_end
        while order < order_count and lines.people[lines.order_bounds[order]] == person:
            first_line, end_line = lines.order_bounds[order], lines.order_bounds[order + 1]
            time_us = lines.rows[first_line].time_us
            while (
                click_end < len(clicks)
                and clicks[click_end, PERSON] == person
                and clicks[click_end, TIME] <= time_us
            ):
                index.previous_clicks[click_end] = index.latest_clicks[index.companies[click_end]]
                index.latest_clicks[index.companies[click_end]] = click_end
                click_end += 1
            touch_count = _find_eligible_clicks(lines, order, index, clicks, click_end, lookback_us, touches)
            for i in range(touch_count):
                is_converting[touches[i]] = True
            if touch_count:
                clicks[touches[0], IS_LAST_TOUCH] = True
            line = first_line
            while line < end_line:
                path, currency = paths[path_count], lines.currencies[line]
                path[PERSON], path[TIME], path[ATTRIBUTE_SET] = person, time_us, lines.currency_set_ids[line]
                path[AMOUNT], path[IS_CONVERSION] = 0, line == first_line
                while (
                    line < end_line
                    and lines.currencies[line] == currency
                    and abs(path[AMOUNT]) < _MAX_SUMMED_AMOUNT
                ):
                    path[AMOUNT] += lines.rows[line].amount
                    line += 1
                _write_path(touches, touch_count, clicks, channel_hashes, path)
                _write_shares(touches, clicks, half_life_us, path, shares[share_count:])
                path_count, share_count = path_count + 1, share_count + path[LENGTH]
            order += 1
        while click_end < len(clicks) and clicks[click_end, PERSON] == person:
            click_end += 1

        # The person's remaining clicks form the non-converting paths.
        click = click_end - 1
        while click >= first_click:
            touch_count = to_int64(0)
            while click >= first_click and (
                touch_count == 0
                or is_within_lookback(
                    clicks[click, TIME], clicks[touches[touch_count - 1], TIME], lookback_us
                )
            ):
                if not is_converting[click]:
                    touches[touch_count] = click
                    touch_count += 1
                click -= 1
            if touch_count:
                path = paths[path_count]
                path[PERSON], path[TIME], path[ATTRIBUTE_SET], path[AMOUNT] = person, 0, NO_PURCHASE, 0
                path[IS_CONVERSION] = False
                _write_path(touches, touch_count, clicks, channel_hashes, path)
                path_count += 1
    return path_count, share_count
