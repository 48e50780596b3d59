"""Decoding of a topic's records into an `EventBatch`: parse, map, validate, then pack the accepted events."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stream.columnar.hashing import compute_stable_hash, load_partial_word
from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import StringArray, to_byte_array
from stream.columnar.string_dictionary import StringDictionary
from stream.columnar.swar import PADDING_BYTES, copy_words, get_byte_range, load_byte, store_word, to_int64
from stream.common.time import MAX_TIME_US, MIN_TIME_US
from stream.config.mapping import Mapping
from stream.config.rules import Rules
from stream.events.alias_rows import pack_aliases
from stream.events.batch import (
    ANONYMOUS_PREFIX,
    EVENT_DTYPE,
    FULL_REFUND,
    LINK,
    NO_PERSON_ID,
    REFERRER_BITS,
    TOUCH_BIT,
    USER_PREFIX,
    EventBatch,
)
from stream.events.field_table import (
    ANONYMOUS_ID_COLUMN,
    EVENT_ID_COLUMN,
    IS_REFUND_COLUMN,
    IS_TOUCH_COLUMN,
    ORDER_ID_COLUMN,
    REFERRER_HOST_COLUMN,
    USER_ID_COLUMN,
    VALUE_COLUMN,
    list_event_columns,
)
from stream.events.marking import (
    MARKERS,
    NATIVE_MARKER,
    SEGMENT_MARKER,
    TABLE_MARKER,
    UNMARKED,
    detect_markers,
)
from stream.events.order_keys import compute_order_key
from stream.events.validation.field_errors import InvalidValues
from stream.events.validation.pipeline import Rejection, ValidatedBatch, ValidationPipeline
from stream.events.validation.validator import ALIAS_TYPE, EVENT_TYPES, IDENTIFY, PURCHASE, SIGNUP_STATE

# Each event type as the first field of an attribute set, padded to `_TYPE_STRIDE` bytes.
_TYPE_STRIDE = 16
_ENCODED_TYPES = to_byte_array(
    b"".join((len(name).to_bytes(2, "little") + name.encode()).ljust(_TYPE_STRIDE) for name in EVENT_TYPES)
)
# The literals that mean true, as little-endian words with the lower-case bit set in all eight bytes.
_LOWER_CASE_BITS = np.uint64(0x2020202020202020)
_TRUE_WORDS = np.frombuffer(b"".join(text.ljust(8) for text in (b"true", b"t", b"yes", b"y", b"1")), "<u8")


@dataclass(frozen=True)
class DecodedBatch:
    events: EventBatch
    record_count: int
    rejected: list[Rejection]
    # The maximum time of an accepted event, capped at its receipt time; MIN_TIME_US if there is none.
    max_event_time_us: int
    # Per record: the minimum of its receipt time and its accepted events' times; MAX_TIME_US if it has none.
    times_us: Ints
    filtered: int  # The number of records that produced no event and were not rejected.
    invalid_values: list[InvalidValues]  # The optional fields that were cleared from accepted events.


class Decoder:
    """Decodes records under `rules`, without live steps; `create_decoder` returns one that applies them.

    A decoder retains no records between calls, so threads may share it.
    """

    def __init__(self, rules: Rules, *, keeps_filtered: bool = False) -> None:
        """If `keeps_filtered` is set, `check_json` also returns a row with the ids of each filtered record."""
        self._rules, self._keeps_filtered = rules, keeps_filtered
        self._pipelines: dict[tuple[str, int], ValidationPipeline] = {}
        columns = list_event_columns(rules.properties)
        self._attribute_columns = np.array([columns.index(name) for name in rules.attribute_fields[1:]])

    def decode_json(self, records: StringArray, received_us: Ints, topic: str = "") -> DecodedBatch:
        """Return the events in `records`, each of which should be one JSON object. `records` is not modified.

        `received_us` is each record's receipt time, and `topic` selects the mapping for unmarked records.
        """
        return self.pack_events(self.check_json(records, received_us, topic), received_us)

    def find_errors(
        self, records: StringArray, received_us: Ints, topic: str = ""
    ) -> tuple[list[Rejection], list[InvalidValues]]:
        """Return the `rejected` and `invalid_values` of `decode_json`, without the cost of packing events."""
        batches = self.check_json(records, received_us, topic)
        return _merge_rejections(batches), [group for batch in batches for group in batch.invalid_values]

    def check_json(self, records: StringArray, received_us: Ints, topic: str = "") -> list[ValidatedBatch]:
        """Validate `records` as `decode_json` does, and return one batch for each mapping that they use."""
        markers = detect_markers(records)
        if not len(markers) or markers.min() == markers.max():
            pipeline = self._get_pipeline(topic, int(markers.max(initial=UNMARKED)))
            batch = pipeline.validate_fields(pipeline.parse_records(records), received_us)
            return [self.apply_transform(batch, received_us)]
        batches = []
        for marker in np.unique(markers).tolist():
            pipeline, indexes = self._get_pipeline(topic, marker), np.flatnonzero(markers == marker)
            batch = pipeline.validate_fields(
                pipeline.parse_records(records.take(indexes)), received_us[indexes]
            )
            batches.append(self.apply_transform(batch.remap_records(indexes), received_us))
        return batches

    def apply_transform(self, batch: ValidatedBatch, received_us: Ints) -> ValidatedBatch:
        """Return `batch` after the live steps. This class has none."""
        return batch

    def pack_events(self, batches: list[ValidatedBatch], received_us: Ints) -> DecodedBatch:
        """Return the accepted events of `batches`. `received_us` has one entry per source record."""
        event_batches, max_event_time_us = [], MIN_TIME_US
        min_times_us = np.full(len(received_us), MAX_TIME_US)
        for batch in batches:
            if (is_alias := batch.validation.types == ALIAS_TYPE).any():
                aliases, used_columns = pack_aliases(batch.fields, batch.validation, is_alias)
                event_batches.append(aliases)
                batch = replace(batch, validation=replace(batch.validation, used_columns=used_columns))
            events, batch_max_time_us = self._pack_batch(batch, received_us, min_times_us)
            event_batches.append(events)
            max_event_time_us = max(max_event_time_us, batch_max_time_us)
        return DecodedBatch(
            events=EventBatch.concat(event_batches),
            record_count=len(received_us),
            rejected=_merge_rejections(batches),
            max_event_time_us=max_event_time_us,
            times_us=min_times_us,
            filtered=sum(batch.filtered for batch in batches),
            invalid_values=[group for batch in batches for group in batch.invalid_values],
        )

    def _get_pipeline(self, topic: str, marker_index: int) -> ValidationPipeline:
        marker = None if marker_index == UNMARKED else MARKERS[marker_index]
        key = ("" if marker else topic, marker_index)
        if key not in self._pipelines:
            if marker in (NATIVE_MARKER, TABLE_MARKER):
                mapping = Mapping()
            elif marker == SEGMENT_MARKER:
                mapping = self._rules.segment_mapping
            else:
                mapping = self._rules.get_mapping(topic)
            self._pipelines[key] = ValidationPipeline(
                self._rules,
                mapping,
                normalize_keys=marker == TABLE_MARKER,
                keeps_filtered=self._keeps_filtered,
            )
        return self._pipelines[key]

    def _pack_batch(
        self, batch: ValidatedBatch, received_us: Ints, min_times_us: Ints
    ) -> tuple[EventBatch, int]:
        """Return the events of `batch` and their maximum time, and update `min_times_us` for their records."""
        fields, validation = batch.fields, batch.validation
        # An event with both ids also produces a link row.
        rows = np.empty(2 * fields.row_count, EVENT_DTYPE)
        id_bytes, set_bytes = _compute_capacities(
            fields.ranges, validation.error_codes, self._attribute_columns
        )
        id_data, id_offsets = np.empty(id_bytes, np.uint8), np.empty(2 * fields.row_count + 1, np.int64)
        set_data, set_offsets = np.empty(set_bytes, np.uint8), np.empty(fields.row_count + 1, np.int64)
        row_count, id_count, set_count, max_event_time_us = _pack_rows(
            fields.data,
            fields.ranges,
            validation.error_codes,
            validation.types,
            validation.used_columns,
            validation.times_us,
            validation.amounts,
            batch.record_indexes,
            received_us,
            self._attribute_columns,
            _ENCODED_TYPES,
            rows,
            id_data,
            id_offsets,
            set_data,
            set_offsets,
            min_times_us,
        )
        # Shrinking in place releases the unused capacity without a copy.
        rows.resize(row_count, refcheck=False)
        id_data.resize(id_offsets[id_count], refcheck=False)
        dictionary = StringDictionary()
        attribute_sets = StringArray(set_data, set_offsets[:set_count], set_offsets[1 : set_count + 1])
        rows["attribute_set_id"][rows["attribute_set_id"] != LINK] = dictionary.intern_strings(attribute_sets)
        ids = StringArray(id_data, id_offsets[:id_count], id_offsets[1 : id_count + 1])
        return EventBatch(rows, ids, dictionary.strings.to_contiguous()), max_event_time_us


def _merge_rejections(batches: list[ValidatedBatch]) -> list[Rejection]:
    return sorted(rejection for batch in batches for rejection in batch.rejected)


@subkernel
def _set_row(row: Any, time_us: int, amount: int, event_key: int, order_key: int, person: int) -> None:
    row.time_us, row.amount, row.event_key, row.order_key = time_us, amount, event_key, order_key
    row.person, row.other, row.attribute_set_id, row.previous = person, NO_PERSON_ID, 0, 0


@subkernel
def _is_true(data: Bytes, ranges: Array, event: int, column: int) -> bool:
    start, end = get_byte_range(ranges, event, column)
    word, is_true = load_partial_word(data, start, min(end, start + 7)) | _LOWER_CASE_BITS, False
    for true_word in _TRUE_WORDS:
        is_true |= word == true_word
    return is_true


@kernel
def _compute_capacities(ranges: Array, error_codes: Bytes, attribute_columns: Ints) -> tuple[int, int]:
    """Return upper bounds on the bytes that `_pack_rows` writes to `id_data` and `set_data`."""
    id_bytes = PADDING_BYTES + 2 * len(error_codes)
    set_bytes = PADDING_BYTES + len(error_codes) * (_TYPE_STRIDE + 2 * len(attribute_columns))
    for event in range(len(error_codes)):
        if not error_codes[event]:
            for column in (USER_ID_COLUMN, ANONYMOUS_ID_COLUMN):
                start, end = get_byte_range(ranges, event, column)
                id_bytes += end - start
            for column in attribute_columns:
                start, end = get_byte_range(ranges, event, column)
                set_bytes += end - start
    return id_bytes, set_bytes


@kernel
def _pack_rows(
    data: Bytes,
    ranges: Array,
    error_codes: Bytes,
    types: Bytes,
    used_columns: Ints,
    times_us: Ints,
    amounts: Ints,
    record_indexes: Ints,
    received_us: Ints,
    attribute_columns: Ints,
    encoded_types: Bytes,
    rows: Array,
    id_data: Bytes,
    id_offsets: Ints,
    set_data: Bytes,
    set_offsets: Ints,
    min_times_us: Ints,
) -> tuple[int, int, int, int]:
    """Fill `rows` and the arrays after it. Return the row, id and attribute set counts, and the maximum time."""
    row_count = id_count = set_count = id_offsets[0] = set_offsets[0] = 0
    max_event_time_us = MIN_TIME_US
    for event in range(len(error_codes)):
        if error_codes[event]:
            continue
        used_mask, time_us, person, zero = used_columns[event], times_us[event], id_count, to_int64(0)
        record = np.uint64(record_indexes[event])
        capped_us = min(time_us, received_us[record])
        min_times_us[record] = min(min_times_us[record], capped_us)
        max_event_time_us = max(max_event_time_us, capped_us)
        for column, prefix in ((USER_ID_COLUMN, USER_PREFIX), (ANONYMOUS_ID_COLUMN, ANONYMOUS_PREFIX)):
            if used_mask >> column & 1:
                offset = id_offsets[id_count]
                id_data[offset] = prefix
                start, end = get_byte_range(ranges, event, column)
                id_count += 1
                id_offsets[id_count] = copy_words(data, start, end, id_data, offset + 1)
        if id_count == person + 2:
            _set_row(rows[row_count], time_us, zero, zero, zero, person + 1)
            rows[row_count].other, rows[row_count].attribute_set_id = person, LINK
            row_count += 1
        if types[event] >= IDENTIFY:
            continue

        amount, event_key, order_key = amounts[event], zero, zero
        if used_mask >> EVENT_ID_COLUMN & 1:
            start, end = get_byte_range(ranges, event, EVENT_ID_COLUMN)
            event_key = compute_stable_hash(data, start, end, zero) or 1
        # The type is tested as well as `used_mask`, since any column can also be a property.
        if types[event] == PURCHASE:
            if used_mask >> ORDER_ID_COLUMN & 1:
                order_key = compute_order_key(data, ranges, event)
            if used_mask >> IS_REFUND_COLUMN & 1 and _is_true(data, ranges, event, IS_REFUND_COLUMN):
                amount = -abs(amount) if used_mask >> VALUE_COLUMN & 1 else FULL_REFUND
                # A refund of 0 changes no count, and its row would be read as a purchase.
                if not amount:
                    continue
        elif types[event] == SIGNUP_STATE:
            if used_mask >> IS_TOUCH_COLUMN & 1:
                order_key = TOUCH_BIT * _is_true(data, ranges, event, IS_TOUCH_COLUMN)
            if used_mask >> REFERRER_HOST_COLUMN & 1:
                start, end = get_byte_range(ranges, event, REFERRER_HOST_COLUMN)
                order_key |= compute_stable_hash(data, start, end, zero) & REFERRER_BITS or REFERRER_BITS
        _set_row(rows[row_count], time_us, amount, event_key, order_key, person)
        row_count += 1

        # This writes the same bytes as `encode_attribute_sets`, without one pass over the events per field.
        start = _TYPE_STRIDE * types[event]
        end = start + 2 + load_byte(encoded_types, start)
        offset = copy_words(encoded_types, start, end, set_data, set_offsets[set_count])
        for column in attribute_columns:
            start, end = get_byte_range(ranges, event, column)
            store_word(set_data, offset, np.uint64(end - start))
            offset = copy_words(data, start, end, set_data, offset + 2)
        set_count += 1
        set_offsets[set_count] = offset
    return row_count, id_count, set_count, max_event_time_us
