"""Compiles the keys of a mapping's value that follow its source, such as `where`, `url_part` and `times`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from stream.columnar.jit import Ints
from stream.config.mapping import Value, find_iterated_lists
from stream.events.mapping.operations import (
    CONVERSIONS,
    append_hashes,
    compute_remainders,
    mix_text_hashes,
    multiply_amounts,
    select_external_hosts,
)
from stream.events.mapping.row_selection import Getter, RowPredicate, RowSelection
from stream.events.parsers.glob_matcher import NO_MATCH, GlobMatcher
from stream.events.parsers.string_ranges import convert_distinct, get_strings
from stream.events.parsers.urls import extract_url_parts

# Takes rows and their packed ranges, which it may modify, and returns the new ranges.
Transform = Callable[[RowSelection, Ints], Ints]


class OperandCompiler(Protocol):
    def compile_getter(self, value: Value) -> Getter: ...
    def compile_predicate(self, path: str, patterns: Sequence[str]) -> RowPredicate: ...
    def compile_constants(self, constants: Sequence[str]) -> Getter: ...


def compile_transforms(value: Value, compiler: OperandCompiler) -> Iterator[Transform]:
    """Yield the transforms of `value`, in the order in which they apply."""
    for path, patterns in value.where.items():
        yield _compile_condition(compiler.compile_predicate(path, patterns))
    if value.requires:
        get_required = compiler.compile_getter(value.requires)
        yield lambda rows, ranges: ranges * (get_required(rows) != 0)
    if value.without:
        get_excluded = compiler.compile_getter(value.without)
        yield _skip_missing(lambda rows, ranges: ranges * (get_excluded(rows) == 0))
    if value.differs_from:
        yield _skip_missing(_compile_comparison(compiler.compile_getter(value.differs_from)))
    if value.strip_prefix:
        yield _compile_prefix_removal(value.strip_prefix)
    if url_part := value.url_part:
        yield lambda rows, ranges: extract_url_parts(rows.batch.fields, ranges, url_part)
    if value.external_to:
        get_page_hosts = compiler.compile_getter(Value(field=(value.external_to,), url_part="host"))
        yield _skip_missing(
            lambda rows, hosts: select_external_hosts(
                rows.batch.fields, hosts, get_page_hosts(rows), value.site_hosts
            )
        )
    if value.convert:
        convert = CONVERSIONS[value.convert]
        yield lambda rows, ranges: convert_distinct(rows.batch.fields, ranges, convert)
    if value.patterns:
        yield _compile_lookup(value.patterns, compiler, is_glob=True)
    if value.table:
        yield _compile_lookup(value.table, compiler, is_glob=False)
    if value.factor:
        get_factors = compiler.compile_getter(value.factor)
        yield lambda rows, ranges: multiply_amounts(rows.batch.fields, ranges, get_factors(rows))
    if value.minus_items:
        yield _compile_remainder(value.minus_items, compiler)
    if value.hash_with:
        yield _skip_missing(_compile_hash(value.hash_with, compiler))


def _skip_missing(transform: Transform) -> Transform:
    """Return `transform` restricted to the rows that have a value, so that its operands are evaluated only there."""

    def transform_present(rows: RowSelection, ranges: Ints) -> Ints:
        indexes = np.flatnonzero(ranges)
        ranges[indexes] = transform(rows.take(indexes), ranges[indexes])
        return ranges

    return transform_present


def _compile_condition(predicate: RowPredicate) -> Transform:
    return lambda rows, ranges: ranges * predicate(rows)


def _compile_comparison(get_other: Getter) -> Transform:
    def remove_equal(rows: RowSelection, ranges: Ints) -> Ints:
        hashes, other_hashes = (
            get_strings(rows.batch.fields, operand).compute_hashes() for operand in (ranges, get_other(rows))
        )
        return np.where(hashes == other_hashes, 0, ranges)

    return remove_equal


def _compile_prefix_removal(prefix: str) -> Transform:
    # The exact key takes priority, so a text that is only the prefix matches key 0.
    matcher, length = GlobMatcher([prefix, f"{prefix}*"], has_wildcards=True), len(prefix.encode())

    def remove_prefix(rows: RowSelection, ranges: Ints) -> Ints:
        matches = matcher.match_ranges(rows.batch.fields.data, ranges)
        return np.select([matches == NO_MATCH, matches == 1], [ranges, ranges + length], 0)

    return remove_prefix


def _compile_lookup(table: dict[str, str], compiler: OperandCompiler, *, is_glob: bool) -> Transform:
    matcher = GlobMatcher(list(table), has_wildcards=is_glob)
    get_replacements = compiler.compile_constants(list(table.values()))

    def replace_matches(rows: RowSelection, ranges: Ints) -> Ints:
        matches = matcher.match_ranges(rows.batch.fields.data, ranges)
        return np.where(matches != NO_MATCH, get_replacements(rows)[matches], 0 if is_glob else ranges)

    return replace_matches


def _compile_aggregate_operand(
    operand: Value, compiler: OperandCompiler
) -> Callable[[RowSelection], tuple[Ints, Ints]]:
    """Return a function that gives the ranges of `operand`, per item if it iterates, and each one's record."""
    getter, list_paths = compiler.compile_getter(operand), find_iterated_lists(operand.paths)

    def get_ranges(records: RowSelection) -> tuple[Ints, Ints]:
        rows, indexes = records.select_items(list_paths[0]) if list_paths else records.select_records()
        return getter(rows), indexes

    return get_ranges


def _compile_remainder(item_amount: Value, compiler: OperandCompiler) -> Transform:
    get_items = _compile_aggregate_operand(item_amount, compiler)

    def subtract_items(rows: RowSelection, ranges: Ints) -> Ints:
        records, indexes = rows.select_records()
        totals = np.zeros(len(records), np.int64)
        totals[indexes] = ranges
        return compute_remainders(rows.batch.fields, totals, *get_items(records))[indexes]

    return subtract_items


def _compile_hash(operands: Sequence[Value], compiler: OperandCompiler) -> Transform:
    """Return the transform that hashes a value with `operands`.

    Histories store the resulting ids, so the algorithm must not change.
    """
    getters = [_compile_aggregate_operand(operand, compiler) for operand in operands]

    def hash_values(rows: RowSelection, ranges: Ints) -> Ints:
        fields, (records, indexes) = rows.batch.fields, rows.select_records()
        record_hashes = np.zeros(len(records), np.int64)
        for key, get_operand in enumerate(getters, 1):
            mix_text_hashes(fields, *get_operand(records), key, record_hashes)
        return append_hashes(fields, record_hashes[indexes] ^ get_strings(fields, ranges).compute_hashes())

    return hash_values
