"""Read the person ids and the times of raw input records, whether they are accepted, filtered or rejected."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.common.time import MAX_TIME_US
from stream.engine.late_links import reverse_links
from stream.errors import SettingError
from stream.events.batch import ALIAS, ANONYMOUS_PREFIX, EVENT_DTYPE, LINK, NO_PERSON_ID, USER_PREFIX
from stream.events.decode import Decoder
from stream.events.field_table import ANONYMOUS_ID_COLUMN, PREVIOUS_ID_COLUMN, USER_ID_COLUMN
from stream.events.json_writer import JsonFragment, join_json_fragments
from stream.events.models import encode_person_id
from stream.events.validation.pipeline import ValidatedBatch
from stream.events.validation.validator import IDENTIFY
from stream.protocol.dead_letters import TRUNCATED_RECORD_BYTES

_ID_COLUMNS = {
    USER_ID_COLUMN: USER_PREFIX,
    ANONYMOUS_ID_COLUMN: ANONYMOUS_PREFIX,
    PREVIOUS_ID_COLUMN: USER_PREFIX,
}
# A short id, such as 7, is recognized only after a key that denotes a person, since any field could equal it.
_ID_MEMBER = re.compile(
    r"""(?:user|anonymous|distinct|customer|person|visitor)[ _-]?(?:id)?["']?\s*[:=][\s\[]*"""
    r"""(?:"([^"]+)|'([^']+)|([^\s,&}\]]+))""",
    re.IGNORECASE,
)
_LONG_TOKEN = re.compile(r"""([^\s"'\\,;:=&\[\]{}]{8,})""")


class RecordIds(NamedTuple):
    """`rows` has only times, and ids as indexes in `ids`. `record_indexes` and `is_rejected` describe each row."""

    rows: Array
    ids: StringArray
    record_indexes: Ints
    is_rejected: Array
    # The accepted links, and the accepted aliases in both directions.
    links: Array


def read_record_ids(
    decoder: Decoder, records: StringArray, received_us: Ints, topic: str
) -> Iterator[RecordIds]:
    """Yield the ids in `records` of `topic`. `decoder` must have been created with `keeps_filtered=True`.

    The text of a rejected record is searched for ids if it is malformed or has no valid id field.
    """
    has_id, is_rejected = np.zeros((2, records.size), np.bool_)
    for validated in decoder.check_json(records, received_us, topic):
        record_ids = _read_id_fields(validated)
        id_lengths = record_ids.ids.lengths.reshape(len(_ID_COLUMNS), -1)
        is_parsed = (id_lengths > 1).any(axis=0) & (validated.fields.error_codes == 0)
        validation = validated.validation
        is_parsed &= (validation.error_codes == 0) | ~np.isin(validation.error_columns, list(_ID_COLUMNS))
        has_id[validated.record_indexes[is_parsed]] = True
        is_rejected[[rejection.index for rejection in validated.rejected]] = True
        yield record_ids
    if len(unparsed_indexes := np.flatnonzero(is_rejected & ~has_id)):
        yield _search_ids(records, unparsed_indexes)


def _read_id_fields(validated: ValidatedBatch) -> RecordIds:
    fields, validation = validated.fields, validated.validation
    row_count = fields.row_count
    row_indexes = np.arange(row_count)
    ids = StringArray.concat(
        [
            join_json_fragments(
                [JsonFragment(chr(prefix), fields.get_column(column, row_indexes))], row_count
            )
            for column, prefix in _ID_COLUMNS.items()
        ]
    )
    is_rejected = validation.error_codes != 0
    has_user_id, has_anonymous_id, is_alias = (
        ~is_rejected & (validation.used_columns >> column & 1 == 1) for column in _ID_COLUMNS
    )
    rows = np.zeros(row_count, EVENT_DTYPE)
    rows["person"], rows["other"], rows["time_us"] = row_indexes, row_indexes + row_count, validation.times_us
    links, aliases = reverse_links(rows[has_user_id & has_anonymous_id]), rows[is_alias]
    links["attribute_set_id"], aliases["attribute_set_id"] = LINK, ALIAS
    aliases["other"] += row_count
    # An event with a user id is retained if only the anonymous id of its device is erased.
    rows["other"][has_user_id & (validation.types != IDENTIFY)] = NO_PERSON_ID
    has_previous_id = is_alias | (is_rejected & (ids.lengths[2 * row_count :] > 1))
    previous_rows = rows[has_previous_id]
    previous_rows["person"] += 2 * row_count
    source_rows = np.append(row_indexes, row_indexes[has_previous_id])
    return RecordIds(
        np.concatenate([rows, previous_rows]),
        ids,
        validated.record_indexes[source_rows],
        is_rejected[source_rows],
        np.concatenate([links, aliases, reverse_links(aliases)]),
    )


def _search_ids(records: StringArray, indexes: Ints) -> RecordIds:
    """Return an undated row for each value in the `records` at `indexes` that could be a person id."""
    ids, record_indexes = [], []
    for index, record in zip(indexes.tolist(), records.take(indexes).to_bytes(), strict=True):
        text = record[:TRUNCATED_RECORD_BYTES].decode(errors="replace")
        for value in {*map("".join, _ID_MEMBER.findall(text)), *_LONG_TOKEN.findall(text)}:
            with suppress(SettingError):
                ids += [encode_person_id(value, is_anonymous=is_anonymous) for is_anonymous in (False, True)]
                record_indexes.append(index)
    rows = np.zeros(len(record_indexes), EVENT_DTYPE)
    rows["person"], rows["other"] = np.arange(len(ids)).reshape(-1, 2).T
    rows["time_us"] = MAX_TIME_US
    is_rejected = np.ones(len(rows), np.bool_)
    return RecordIds(
        rows, StringArray.from_strings(ids), np.array(record_indexes, np.int64), is_rejected, rows[:0]
    )
