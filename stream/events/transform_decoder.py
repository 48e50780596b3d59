"""The decoder factory, and the decoder that applies a live recipe's steps between validation and packing.

`Rules` holds only a digest of the steps. The caller supplies the code from its local configuration, so nothing
read from a catalog or a topic is ever executed.

The steps receive events after mapping, with the same columns from a file as from a topic. Their output is
validated again, like any other input.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.config.mapping import Mapping
from stream.config.rules import Rules
from stream.errors import StateError
from stream.events.decode import DecodedBatch, Decoder
from stream.events.field_table import (
    ANONYMOUS_ID_COLUMN,
    COST_COLUMN,
    EVENT_ID_COLUMN,
    NATIVE_COLUMNS,
    STATE_COLUMN,
    USER_ID_COLUMN,
    VALUE_COLUMN,
    list_event_columns,
)
from stream.events.parsers.dataframe import DataFrameParser
from stream.events.validation.normalize import FIRST_KEYWORD
from stream.events.validation.pipeline import Rejection, ValidatedBatch, ValidationPipeline
from stream.events.validation.validator import EVENT_TYPES

# Identifies an event across the steps, by its row index in the validated batch.
ROW_INDEX_COLUMN = "_row"
MONEY_DTYPE = pl.Decimal(38, 6)
_AMOUNT_COLUMNS = {"cost": COST_COLUMN, "value": VALUE_COLUMN}

# Returns the output rows, and a rejection reason for each row that a step failed on, keyed by ROW_INDEX_COLUMN.
LiveTransform = Callable[[pl.DataFrame], tuple[pl.DataFrame, dict[int, str]]]


def build_event_schema(rules: Rules) -> pl.Schema:
    """Return the schema of the data frame that live steps and checks receive under `rules`."""
    names = [name for name in (*NATIVE_COLUMNS, *rules.decoding_rules.properties) if name != "event"]
    typed_columns = {
        "timestamp": pl.Datetime("us", "UTC"),
        **dict.fromkeys(_AMOUNT_COLUMNS, MONEY_DTYPE),
        ROW_INDEX_COLUMN: pl.Int64(),
    }
    return pl.Schema(dict.fromkeys(names, pl.String()) | typed_columns)


def create_decoder(
    rules: Rules, transform: LiveTransform | None = None, *, require_transform: bool = True
) -> Decoder:
    """Return the decoder that decides which records are accepted under `rules`.

    `transform` implements `rules.live_steps`. If `rules` has no live steps, `transform` is still called, for its
    checks, and its result is ignored.

    If `rules` has live steps and `transform` is None, the decoder raises `StateError` at the first valid event.
    A caller that only predicts the worker's decision can pass `require_transform=False` to skip the steps instead.
    """
    if transform or (rules.live_steps and require_transform):
        return _TransformDecoder(rules, transform)
    return Decoder(rules)


class _TransformDecoder(Decoder):
    """Validates under `rules.decoding_rules`, which add the properties that the steps read; packs under `rules`."""

    def __init__(self, rules: Rules, transform: LiveTransform | None) -> None:
        super().__init__(rules.decoding_rules)
        self._transform, self._has_live_steps = transform, rules.live_steps is not None
        self._schema = build_event_schema(rules)
        self._columns = list_event_columns(rules.decoding_rules.properties)
        self._output_pipeline, self._output_decoder = ValidationPipeline(rules, Mapping()), Decoder(rules)

    def pack_events(self, batches: list[ValidatedBatch], received_us: Ints) -> DecodedBatch:
        return self._output_decoder.pack_events(batches, received_us)

    def apply_transform(self, batch: ValidatedBatch, received_us: Ints) -> ValidatedBatch:
        """Return `batch` after the live steps. Raise `StateError` if it has valid events and no transform is set."""
        accepted_rows = np.flatnonzero(batch.validation.error_codes == 0)
        if not len(accepted_rows):
            return batch
        if self._transform is None:
            raise StateError(
                "the rules have live steps whose code is not loaded in this process; "
                "set live_recipe to the same recipe and transform files"
            )
        input_frame, amount_texts = self._build_frame(batch, accepted_rows)
        output_frame, failures = self._transform(input_frame)
        if not self._has_live_steps:
            return batch
        output_frame = _format_amounts(output_frame, input_frame, amount_texts)
        output = self._validate_output(output_frame, batch, received_us)
        failed_records = {int(batch.record_indexes[row]): reason for row, reason in failures.items()}
        invalid_records = {
            int(output.record_indexes[row]): f"after the live steps, {reason}"
            for row, reason in output.rejected
        }
        reasons = invalid_records | failed_records | dict(batch.rejected)
        dropped_records = np.setdiff1d(
            batch.record_indexes[accepted_rows], np.r_[output.record_indexes, list(reasons)]
        )
        rejected = [Rejection(record, reason) for record, reason in reasons.items()]
        return replace(output, rejected=rejected, filtered=batch.filtered + len(dropped_records))

    def _validate_output(
        self, frame: pl.DataFrame, input_batch: ValidatedBatch, received_us: Ints
    ) -> ValidatedBatch:
        """Return `frame` validated. The indexes in the result's `rejected` are rows of `frame`, not records."""
        record_indexes = input_batch.record_indexes[frame[ROW_INDEX_COLUMN].to_numpy()]
        parser = DataFrameParser(
            "the live steps' result", frame.columns, frame.dtypes, self._output_pipeline.layout
        )
        output = self._output_pipeline.validate_fields(parser.parse_frame(frame), received_us[record_indexes])
        invalid_values = input_batch.invalid_values + output.remap_records(record_indexes).invalid_values
        return replace(
            output,
            record_indexes=record_indexes,
            filtered=input_batch.filtered,
            invalid_values=invalid_values,
        )

    def _build_frame(self, batch: ValidatedBatch, rows: Ints) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the events at `rows` of `batch`, and the original text of their amounts."""
        fields, validation = batch.fields, batch.validation
        used_columns, text_columns = validation.used_columns[rows], []
        for column, name in enumerate(self._columns):
            if name in self._schema and name not in ("type", "timestamp"):
                flags, (data, starts, ends) = fields.flags[rows, column], fields.get_column(column, rows)
                is_valid = (flags == 0) | (flags >= FIRST_KEYWORD)
                if column in (EVENT_ID_COLUMN, USER_ID_COLUMN, ANONYMOUS_ID_COLUMN, STATE_COLUMN):
                    is_valid = used_columns >> column & 1 == 1
                strings = StringArray(data, starts, np.where(is_valid, ends, starts))
                text_columns.append(strings.to_series().alias(name))
        text_frame = pl.DataFrame(text_columns)
        parsed_amounts = pl.lit(pl.Series(validation.amounts[rows])).cast(MONEY_DTYPE) / 1_000_000
        amounts = {
            name: pl.when(pl.Series(used_columns >> column & 1 == 1))
            .then(parsed_amounts)
            .otherwise(pl.col(name).cast(MONEY_DTYPE, strict=False))
            for name, column in _AMOUNT_COLUMNS.items()
        }
        typed_frame = text_frame.with_columns(
            pl.Series(ROW_INDEX_COLUMN, rows),
            type=pl.Series(EVENT_TYPES).gather(validation.types[rows]),
            timestamp=pl.Series(validation.times_us[rows]).cast(self._schema["timestamp"]),
            **amounts,
        )
        return typed_frame.select(self._schema.names()), text_frame.select(*_AMOUNT_COLUMNS)


def _format_amounts(
    output_frame: pl.DataFrame, input_frame: pl.DataFrame, amount_texts: pl.DataFrame
) -> pl.DataFrame:
    """Return `output_frame` with its amounts as text.

    An unchanged amount keeps its text from `amount_texts`, because a segment or a step filter may compare it.
    """
    input_rows = input_frame[ROW_INDEX_COLUMN].search_sorted(output_frame[ROW_INDEX_COLUMN])
    return output_frame.with_columns(
        pl.when(pl.col(name).eq_missing(input_frame[name].gather(input_rows)))
        .then(amount_texts[name].gather(input_rows))
        .otherwise(pl.col(name).cast(pl.String))
        .alias(name)
        for name in _AMOUNT_COLUMNS
    )
