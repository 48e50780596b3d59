"""Selection of a file's user, time and event columns for `init`, by their names and by a sample of their values."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from stream.config.mapping import Mapping
from stream.events.field_table import normalize_header
from stream.events.formats.dates import parse_timestamps
from stream.events.mapping.inference import COLUMN_ROLES, find_candidate_columns
from stream.events.validation.validator import EVENT_TYPES

_MAX_SEGMENT_CARDINALITY = 30
_MAX_EVENT_CARDINALITY = 500
# The minimum share of the records in which a user column or an event column has a value.
_MIN_FILL_RATE = 0.5
# An event column has several values for at least this share of the people with several records.
_MIN_EVENT_VARIATION = 0.1
# A choice is reported as uncertain if another column scores within this margin.
_MIN_SCORE_MARGIN = 0.5
_TIME_VALUE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|1\d{9}(\d{3}){0,2}(\.\d+)?$)"
_TIME_OF_DAY_VALUE = r"(?i)^\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?$"
# Other dates, such as `Jan 5, 2026` and `1/5/26`, are confirmed by parsing this many values.
_POSSIBLE_DATE_VALUE, _PARSED_VALUE_COUNT = r"\d[ ,/-]+\w+[ ,/-]+\d|[A-Za-z]{3}\.? \d", 50

# These patterns match the result of `split_words`.
_ID_NAME = re.compile(r"\b(id|uuid|guid|key|e ?mail)$")
_RECORD_ID_NAME = re.compile(
    r"^(id|uuid|index|n)$|\b(event|message|row|record|log|request|insert|hit) ?(uu)?id$"
)
_PERSON_NAME = re.compile(
    r"\b(user|customer|client|visitor|person|member|account|contact|lead|subscriber|applicant|patient|player|student"
    r"|buyer|case|e ?mail)( ?(id|uuid|key|name|number|no|ref|address|concept name))?$"
)
_SESSION_NAME = re.compile(
    r"\b(session|visit|cookie|anon\w*|device|browser) ?(id|uuid|key)$|^(session|cookie)$"
)
_EVENT_NAME = re.compile(r"\b(event|action|activity|step|stage|status|state|name|type|page|screen)\b")
_DIMENSION_NAME = re.compile(
    r"\b(device|browser|os|platform|country|city|region|language|channel|source|medium|campaign|plan|product)\b"
)
_TIME_NAME = re.compile(r"time|date|\b(at|ts)$")
_METADATA_TIME_NAME = re.compile(r"\b(updated|modified|birth\w*|dob|exported|synced|loaded)\b")

# The scores of a user column's name. A column with a different value in every record loses `_UNIQUE_PENALTY`.
_COMMON_NAME_SCORE, _PERSON_SCORE, _SESSION_SCORE, _ID_SCORE = 3.0, 2.5, 1.5, 0.75
_UNIQUE_PENALTY = 2.0


@dataclass
class InferredMapping:
    # The keyword arguments of a `Mapping`. A role with no candidate column has the value None.
    fields: dict[str, Any] = field(default_factory=dict)
    # A message for each uncertain choice.
    warnings: list[str] = field(default_factory=list)


def split_words(name: str) -> str:
    """Return the words of `name` in lower case, separated by spaces.

    >>> split_words("context.userID"), split_words("A_DECLINED")
    ('context user id', 'a declined')
    """
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().lower()


class FileSample:
    """The first `records` of the files at `paths` as strings, and the `mapping` that `report` infers for them."""

    def __init__(
        self, paths: list[str], records: list[dict[str, str]], columns: list[str], mapping: Mapping
    ) -> None:
        self.paths, self.mapping, self.record_count = paths, mapping, len(records)
        # The columns, in which a missing value is null.
        self.columns = {
            name: pl.Series("value", [record.get(name) for record in records], pl.String) for name in columns
        }
        self._values = {name: column.drop_nulls() for name, column in self.columns.items()}
        self._cardinalities = {name: values.n_unique() for name, values in self._values.items()}
        self._time_columns = [name for name in columns if self._is_time_column(name)]

    def list_categorical_columns(self) -> list[str]:
        """Return the columns with a few repeated values, other than times and ids."""
        return [
            name
            for name, cardinality in self._cardinalities.items()
            if 1 < cardinality <= _MAX_SEGMENT_CARDINALITY
            and not self._is_unique(name)
            and name not in self._time_columns
            and not _ID_NAME.search(split_words(name))
        ]

    def infer_mapping(self, shared_columns: Collection[str]) -> InferredMapping:
        """Return the file's mapping. `shared_columns` are those that it has in common with all other files."""
        if self.mapping.preset:
            return InferredMapping({"preset": self.mapping.preset})
        if not self.record_count:
            return InferredMapping(warnings=["there are no records, so no column is chosen"])
        if wide_mapping := self._infer_wide_mapping(shared_columns):
            return wide_mapping
        result = InferredMapping()
        if anonymous_column := self._find_column("anonymous_id"):
            # The user id may be missing from most of the records, so only its name identifies it.
            user_column: str | None = anonymous_column
            result.fields |= {"user": self.mapping.user} if self.mapping.user else {}
        else:
            user_column = self._select_column("user", self._score_user_columns(shared_columns), result)
            if user_column and self._is_unique(user_column):
                result.warnings.append(f"no value of the user column {user_column!r} occurs twice")
        time_column = self._select_column("time", self._score_time_columns(user_column), result)
        if time_column and not self._values[time_column].str.contains(r":|\d{10}").any():
            result.warnings += [
                f"the time column {time_column!r} has only dates; export it and {name!r} as one column"
                for name in self.columns
                if self._matches_pattern(name, _TIME_OF_DAY_VALUE)
            ][:1]
        if not self._has_native_types():
            scores = self._score_event_columns(user_column, excluded=(user_column, time_column))
            self._select_column("event", scores, result)
        return result

    def _infer_wide_mapping(self, shared_columns: Collection[str]) -> InferredMapping | None:
        """Return the mapping of a table with one record per person and a time column per step, or None."""
        time_columns = [
            name for name in self._time_columns if not _METADATA_TIME_NAME.search(split_words(name))
        ]
        scores = {name: self._score_user_name(name) for name in self._list_filled_columns()}
        keys = [
            name
            for name, score in scores.items()
            if self._is_unique(name) and (score or (len(time_columns) > 1 and split_words(name) == "id"))
        ]
        if not keys or not time_columns or self._has_native_types() or self._find_column("anonymous_id"):
            return None
        key = max(keys, key=lambda name: (name in shared_columns, scores[name]))
        has_repeated_people = any(
            score >= _SESSION_SCORE and not self._is_unique(name) for name, score in scores.items()
        )
        has_event_column = bool(find_candidate_columns("event", list(self.columns)))
        if (has_repeated_people and key not in shared_columns) or (
            has_event_column and len(time_columns) == 1
        ):
            return None
        if has_repeated_people and has_event_column:
            return None
        step_times = {re.sub(r"(?<=.)[_ ](date|time|at|on|ts)$", "", name): name for name in time_columns}
        result = InferredMapping({"user": key, "step_times": step_times})
        if scores[key] < _PERSON_SCORE and key not in shared_columns:
            result.warnings.append(f"each record is taken as one person, identified by {key!r}")
        return result

    def _select_column(
        self, column_role: str, scores: dict[str, float], result: InferredMapping
    ) -> str | None:
        """Return the column with the highest of `scores`, after adding it to `result` as that of `column_role`."""
        if not scores:
            result.fields[column_role] = None
            result.warnings.append(f"no column looks like the {column_role}; replace COLUMN with its name")
            return None
        column, *others = sorted(scores, key=lambda name: -scores[name])
        native_columns = [name for name in map(self._find_column, COLUMN_ROLES[column_role][0]) if name]
        if native_columns != [column] or getattr(self.mapping, column_role):
            result.fields[column_role] = column
        if rivals := [name for name in others if scores[column] - scores[name] < _MIN_SCORE_MARGIN]:
            result.warnings.append(
                f"the {column_role} column is {column!r}, but could be {' or '.join(map(repr, rivals[:3]))}"
            )
        elif column not in native_columns and not find_candidate_columns(column_role, [column]):
            result.warnings.append(
                f"the {column_role} column {column!r} has no usual name, and was chosen by its values"
            )
        return column

    def _score_user_name(self, name: str) -> float:
        words = split_words(name)
        if find_candidate_columns("user", [name]):
            return _COMMON_NAME_SCORE
        patterns = {
            _RECORD_ID_NAME: 0.0,
            _PERSON_NAME: _PERSON_SCORE,
            _SESSION_NAME: _SESSION_SCORE,
            _ID_NAME: _ID_SCORE,
        }
        return next((score for pattern, score in patterns.items() if pattern.search(words)), 0.0)

    def _score_user_columns(self, shared_columns: Collection[str]) -> dict[str, float]:
        scores = {}
        for name in self._list_filled_columns():
            score, is_unique = self._score_user_name(name), self._is_unique(name)
            is_other_role = _DIMENSION_NAME.search(split_words(name)) or _EVENT_NAME.search(split_words(name))
            if (is_unique and score < _SESSION_SCORE) or (is_other_role and not score):
                continue
            # People are more numerous than the values of a category, and than those of a constant such as a tenant id.
            diversity = (self._cardinalities[name] / self.record_count) ** 0.25
            is_constant = self._cardinalities[name] == 1
            scores[name] = (
                score
                + (0 if is_unique else diversity)
                - _UNIQUE_PENALTY * (is_unique or is_constant)
                + 0.25 * (name in shared_columns)
            )
        return scores

    def _score_time_columns(self, user_column: str | None) -> dict[str, float]:
        common_names = find_candidate_columns("time", list(self.columns))
        return {
            name: (name in common_names)
            + (name == self._find_column("timestamp"))
            + 0.5 * bool(_TIME_NAME.search(split_words(name)))
            - bool(_METADATA_TIME_NAME.search(split_words(name)))
            + 2 * (self._compute_variation(name, user_column) or 0)
            + self._cardinalities[name] / max(self.record_count, 1)
            for name in dict.fromkeys([*self._time_columns, *common_names])
            if not self._matches_pattern(name, _TIME_OF_DAY_VALUE)
        }

    def _score_event_columns(
        self, user_column: str | None, excluded: Collection[str | None]
    ) -> dict[str, float]:
        scores = {}
        for name in self._list_filled_columns():
            words, is_common_name = split_words(name), bool(find_candidate_columns("event", [name]))
            is_categorical = 1 < self._cardinalities[name] <= _MAX_EVENT_CARDINALITY and not self._is_unique(
                name
            )
            if name in excluded or not (
                is_categorical or is_common_name or name == self._find_column("state")
            ):
                continue
            variation = self._compute_variation(name, user_column)
            # A file may have one kind of event, but a column that differs only between people is a property.
            if variation is not None and variation < _MIN_EVENT_VARIATION and self._cardinalities[name] > 1:
                continue
            is_numeric = self._values[name].cast(pl.Float64, strict=False).null_count() == 0
            scores[name] = (
                2 * (variation or 0)
                + is_common_name
                + bool(_EVENT_NAME.search(words))
                - 1.5 * bool(_DIMENSION_NAME.search(words) or _ID_NAME.search(words))
                - is_numeric
            )
        return scores

    def _compute_variation(self, name: str, user_column: str | None) -> float | None:
        """Return the share of the people with several values of `name` whose values differ, or None if none has."""
        if user_column is None:
            return None
        records = pl.DataFrame({"user": self.columns[user_column], "value": self.columns[name]}).drop_nulls()
        people = (
            records.group_by("user").agg(pl.len(), varies=pl.n_unique("value") > 1).filter(pl.col("len") > 1)
        )
        return int(people["varies"].sum()) / people.height if people.height else None

    def _list_filled_columns(self) -> list[str]:
        """Return the columns, other than times, that have a value in most records."""
        return [
            name
            for name, values in self._values.items()
            if len(values) >= max(_MIN_FILL_RATE * self.record_count, 1) and name not in self._time_columns
        ]

    def _is_time_column(self, name: str) -> bool:
        # A ten-digit id looks like an epoch time.
        is_numeric_person_id = self._score_user_name(name) and self._matches_pattern(name, r"^\d+$")
        if is_numeric_person_id or _ID_NAME.search(split_words(name)):
            return False
        if self._matches_pattern(name, _TIME_VALUE):
            return True
        if not self._matches_pattern(name, _POSSIBLE_DATE_VALUE):
            return False
        parsed = parse_timestamps(self._values[name].head(_PARSED_VALUE_COUNT))
        return bool((parsed["timestamp"].is_not_null() | parsed["is_ambiguous"]).sum() > 0.9 * parsed.height)

    def _matches_pattern(self, name: str, pattern: str) -> bool:
        """Return whether nearly all values of the column `name` match `pattern`."""
        return bool(self._values[name].str.contains(pattern).sum() > 0.9 * len(self._values[name]))

    def _is_unique(self, name: str) -> bool:
        # An export may repeat a few records.
        return self._cardinalities[name] > 0.98 * len(self._values[name])

    def _find_column(self, native_name: str) -> str | None:
        return next(
            (name for name in self.columns if normalize_header(name) == normalize_header(native_name)), None
        )

    def _has_native_types(self) -> bool:
        column = self._find_column("type")
        return column is not None and bool(self._values[column].is_in(EVENT_TYPES).any())
