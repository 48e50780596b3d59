"""Checks that a file has the required columns, so that a misspelled name is an error instead of a zero count."""

from collections.abc import Sequence

from stream.config.mapping import Mapping, Value, parse_list_path
from stream.config.rules import Rules
from stream.errors import InputError, format_suggestion
from stream.events.field_table import EVENT_NAME_FIELD
from stream.events.mapping.inference import COLUMN_ROLES, find_candidate_columns
from stream.events.readers.record_chunk import SourceChunk
from stream.events.validation.pipeline import ValidationPipeline

_MAX_LISTED_COLUMNS = 60

# Each requirement is satisfied by any one of its paths.
type _Requirements = dict[str, list[str]]


class RequiredColumns:
    """Tracks the required columns that one source has not yet been observed to have."""

    def __init__(self, source_name: str, pipeline: ValidationPipeline, segments: Sequence[str]) -> None:
        self._source_name = source_name
        self.column_names: Sequence[str] = ()
        self._is_table = False
        self._missing: _Requirements = {}  # Keyed by error message.
        for column_role, (native_names, _) in COLUMN_ROLES.items():
            field_names = (*native_names, EVENT_NAME_FIELD) if column_role == "event" else native_names
            if path := getattr(pipeline.mapping, column_role):
                self._missing[f"no column {path!r} (given as --{column_role})"] = [path]
            elif paths := pipeline.get_source_paths(field_names):
                self._missing[f"no {' or '.join(paths)} column (name another with --{column_role})"] = paths
        self.missing_segments = {
            name: paths for name in segments if (paths := pipeline.get_source_paths([name]))
        }
        # A JSON field may be too rare to occur in every file, so `UnobservedPaths` checks those.
        self._table_requirements = _build_mapping_requirements(pipeline.configured_mapping)

    def observe_chunk(self, chunk: SourceChunk) -> None:
        """Remove the requirements that `chunk` satisfies."""
        if chunk.is_table and self._table_requirements:
            self._missing, self._table_requirements = self._table_requirements | self._missing, {}
        self._missing = _find_unsatisfied(self._missing, chunk)
        self.missing_segments = _find_unsatisfied(self.missing_segments, chunk)
        self.column_names, self._is_table = self.column_names or chunk.get_column_names(), chunk.is_table

    def raise_if_missing(self, *, include_segments: bool) -> None:
        """Raise `InputError` if a required column, or with `include_segments` a segment's, was not observed."""
        missing = dict(self._missing)
        if include_segments:
            missing |= {f"no column {name!r} (given as --by)": [name] for name in self.missing_segments}
        if not missing:
            return
        listing = _format_columns(self.column_names)
        hint = format_suggestion(next(iter(missing.values()))[0], self.column_names)
        if (
            self._is_table
            and not any(
                find_candidate_columns(column_role, self.column_names) for column_role in COLUMN_ROLES
            )
            and not hint
        ):
            hint = "; if it has no header, name its columns with --columns"
        raise InputError(f"{self._source_name} has {' and '.join(missing)}; its columns are: {listing}{hint}")


class UnobservedPaths:
    """Tracks the paths that a mapping names and that none of its sources has had."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        # By configured mapping: the unsatisfied requirements, and the name and the keys of its first source.
        self._entries: dict[Mapping, tuple[_Requirements, str, Sequence[str]]] = {}

    def observe_chunk(self, source_name: str, chunk: SourceChunk) -> None:
        """Remove the requirements that `chunk` satisfies."""
        if not (keys := chunk.get_column_names()):
            return
        mapping = self._rules.get_mapping(source_name)
        if mapping not in self._entries:
            self._entries[mapping] = _build_mapping_requirements(mapping), source_name, keys
        missing, source_name, first_keys = self._entries[mapping]
        # A key whose values are all null has no field, but it is among the sampled keys.
        missing = {
            message: paths
            for message, paths in _find_unsatisfied(missing, chunk).items()
            if not {*paths} & {*keys}
        }
        self._entries[mapping] = missing, source_name, first_keys

    @property
    def has_missing_paths(self) -> bool:
        """Whether `raise_if_any` would raise now."""
        return any(missing for missing, _, _ in self._entries.values())

    def list_messages(self) -> list[str]:
        """Return a message for each mapping that names an unobserved path."""
        return [
            f"{source_name} has {' and '.join(missing)}; its columns are: {_format_columns(keys)}"
            + format_suggestion(next(iter(missing.values()))[0], keys)
            for missing, source_name, keys in self._entries.values()
            if missing
        ]

    def raise_if_any(self) -> None:
        """Raise `InputError` with the first of `list_messages`, if there is one."""
        for message in self.list_messages():
            raise InputError(message)


def _format_columns(column_names: Sequence[str]) -> str:
    names = [name if name.isprintable() else repr(name) for name in column_names if name]
    listing = ", ".join(name[:80] for name in names[:_MAX_LISTED_COLUMNS]) or "none"
    return listing + ", ..." * (len(names) > _MAX_LISTED_COLUMNS)


def _build_mapping_requirements(mapping: Mapping) -> _Requirements:
    """Return a requirement for each value, condition and factor in `mapping`."""
    values = [Value(field=path) for path in (*mapping.step_times.values(), *filter(None, [mapping.url]))]
    for event in mapping.all_events:
        values += [*event.fields.values(), *(Value(field=path) for path in (*event.where, *event.unless))]
    alternatives = [value.source_paths for value in values if value.source_paths]
    alternatives += [[path] for value in values for path in value.paths if path not in value.source_paths]
    return {f"no column {paths[0]!r} (named in the mapping)": paths for paths in alternatives}


def _find_unsatisfied(requirements: _Requirements, chunk: SourceChunk) -> _Requirements:
    return {
        key: paths for key, paths in requirements.items() if not any(_has_path(chunk, path) for path in paths)
    }


def _has_path(chunk: SourceChunk, path: str) -> bool:
    """Return whether `chunk` may have `path`.

    For a path into a list or into JSON text, only the outer column can be checked before mapping.
    """
    path = parsed.list_path if (parsed := parse_list_path(path)) else path
    if chunk.has_column(path) or "." not in path[1:]:
        return chunk.has_column(path)
    return chunk.may_contain_json(path[: path.index(".", 1)])
