import json
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pytest

from stream.columnar.string_array import StringArray
from stream.common.time import to_datetime, to_microseconds
from stream.config.rules import Rules
from stream.events.batch import ALIAS, LINK, NO_PERSON_ID, decode_attribute_sets
from stream.events.decode import Decoder
from stream.events.readers.event_reader import read_events


class EventRow(NamedTuple):
    person: str
    other: str | None
    time: datetime
    amount: int
    attributes: dict | None  # None for a link or an alias.
    event_key: int
    order_key: int


class IngestionDriver:
    """Runs the decoder and the file readers at a fixed time, and returns their output as `EventRow`s."""

    now_us = to_microseconds(datetime(2026, 1, 1, tzinfo=UTC))

    def unpack_events(self, events, rules):
        ids, names = events.ids.to_list(), rules.attribute_fields
        columns = [column.to_list() for column in decode_attribute_sets(events.attribute_sets, len(names))]
        attribute_sets = [
            {name: value for name, value in zip(names, values, strict=True) if value}
            for values in zip(*columns, strict=True)
        ]
        return [
            EventRow(
                ids[row["person"]],
                None if row["other"] == NO_PERSON_ID else ids[row["other"]],
                to_datetime(row["time_us"]),
                int(row["amount"]),
                None if row["attribute_set_id"] in (LINK, ALIAS) else attribute_sets[row["attribute_set_id"]],
                int(row["event_key"]),
                int(row["order_key"]),
            )
            for row in events.rows
        ]

    def decode_records(self, *records, **settings):
        """Return the rows of `records` (bytes or dicts), and the rejection reasons by record index."""
        rules = Rules(**settings)
        encoded = [record if isinstance(record, bytes) else json.dumps(record).encode() for record in records]
        decoded = Decoder(rules).decode_json(
            StringArray.from_bytes(encoded), np.full(len(records), self.now_us)
        )
        return self.unpack_events(decoded.events, rules), dict(decoded.rejected)

    def read_source(self, source, **settings):
        """Return the rows of `source`, and its rejected records."""
        rules = Rules(**settings)
        chunks = list(read_events(source, rules, now_us=self.now_us))
        rows = [row for chunk in chunks for row in self.unpack_events(chunk.decoded.events, rules)]
        return rows, [record for chunk in chunks for record in chunk.iter_rejected_records()]


@pytest.fixture(scope="session")
def driver():
    return IngestionDriver()


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="events.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_file
