"""The graph of explicit aliases, and the id under which each of its components is counted.

One shard receives every alias, so a component is resolved in one step however long its chains are. That shard is the
only sender of merges, so they reach each id in order and the last one applies. Events never pass through it.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.common.time import MAX_TIME_US, MIN_TIME_US
from stream.engine.state.event_history import FIRST_ROW, EventHistory
from stream.events.batch import ALIAS, ALIAS_LINK, ANONYMOUS_PREFIX, EVENT_DTYPE, LINK, MERGE, EventBatch

# Each new end of a chain moves all of its events, which is quadratic. In a larger component the root is chosen by
# hash instead, so it changes O(log n) times in any arrival order.
MAX_CHAIN_IDS = 1_000


class AliasGraph:
    """An index of the alias rows of `history`, built on first use. A node is the string id of a user id."""

    def __init__(self, history: EventHistory) -> None:
        self._history = history
        self._end_row = FIRST_ROW
        # Edges point from the previous id to the user id.
        self._targets: dict[int, set[int]] = defaultdict(set)
        self._sources: dict[int, set[int]] = defaultdict(set)
        self._explicit_edges: set[tuple[int, int]] = set()
        self._implied_targets: dict[int, int] = {}
        # Per node: the first and last time of its explicit aliases, and the first time that it was their user id.
        self._first_times_us: dict[int, int] = {}
        self._last_times_us: dict[int, int] = {}
        self._target_times_us: dict[int, int] = {}
        self._ids: dict[int, bytes] = {}
        # Only the nodes that are not their own root.
        self._roots: dict[int, int] = {}

    def resolve_new_aliases(self, first_new_row: int) -> EventBatch:
        """Return the merges and links that the history's aliases from `first_new_row` on require."""
        changed_nodes, _ = self._index_rows(first_new_row)
        self._update_roots(changed_nodes)
        changed_nodes, earlier_nodes = self._index_rows(self._history.end_row)
        return self._build_outputs(self._update_roots(changed_nodes), earlier_nodes)

    def resolve_all_aliases(self, people: Ints) -> EventBatch:
        """Return the merges and links of the components of `people`, whether or not they were sent before."""
        changed_nodes, _ = self._index_rows(self._history.end_row)
        self._update_roots(changed_nodes)
        components = self._find_components(node for node in people.tolist() if node in self._ids)
        nodes = [node for component in components for node in component]
        return self._build_outputs(nodes, [node for node in nodes if node in self._first_times_us])

    def _index_rows(self, end_row: int) -> tuple[set[int], list[int]]:
        """Index the rows up to `end_row`. Return the nodes that they affect, and those with a new first time."""
        rows = self._history.rows[self._end_row : end_row]
        rows, self._end_row = rows[rows["attribute_set_id"] <= ALIAS], end_row
        nodes = np.union1d(rows["person"], rows["other"])
        self._ids.update(zip(nodes.tolist(), self._history.ids.strings.take(nodes).to_bytes(), strict=True))
        changed_nodes: set[int] = set()
        earlier_nodes: dict[int, None] = {}
        for kind, source, target, time_us in rows[
            ["attribute_set_id", "person", "other", "time_us"]
        ].tolist():
            is_changed = target not in self._targets[source]
            if kind == ALIAS:
                self._explicit_edges.add((source, target))
                if time_us < self._target_times_us.get(target, MAX_TIME_US):
                    self._target_times_us[target], is_changed = time_us, True
                for node in (source, target):
                    if time_us < self._first_times_us.get(node, MAX_TIME_US):
                        self._first_times_us[node], earlier_nodes[node] = time_us, None
            else:
                changed_nodes.update(self._replace_implied_edge(source, target))
            for node in (source, target):
                self._last_times_us[node] = max(time_us, self._last_times_us.get(node, MIN_TIME_US))
            if source != target:
                self._targets[source].add(target)
                self._sources[target].add(source)
                if is_changed:
                    changed_nodes.add(source)
        return changed_nodes, list(earlier_nodes)

    def _replace_implied_edge(self, source: int, target: int) -> tuple[int, ...]:
        """Make `target` the implied target of `source`. Return the ends of the edge that this removes, if any."""
        old_target = self._implied_targets.get(source, source)
        self._implied_targets[source] = target
        if old_target in (source, target) or (source, old_target) in self._explicit_edges:
            return ()
        self._targets[source].remove(old_target)
        self._sources[old_target].remove(source)
        return source, old_target

    def _find_components(self, nodes: Iterable[int]) -> Iterator[list[int]]:
        """Yield each connected component that has one of `nodes`."""
        visited: set[int] = set()
        for start in nodes:
            if start not in visited:
                visited.add(start)
                component = [start]
                for node in component:
                    for neighbors in (self._targets.get(node, ()), self._sources.get(node, ())):
                        component += (neighbor for neighbor in neighbors if neighbor not in visited)
                        visited.update(neighbors)
                yield component

    def _update_roots(self, nodes: Iterable[int]) -> list[int]:
        """Choose the root of each component of `nodes`, and return the nodes whose root changed."""
        moved_nodes = []
        for component in self._find_components(nodes):
            rank = self._rank_by_chain_end if len(component) <= MAX_CHAIN_IDS else self._rank_by_hash
            root = min(component, key=rank)
            moved_nodes += [node for node in component if self._roots.get(node, node) != root]
            self._roots.update(dict.fromkeys(component, root))
            del self._roots[root]
        return moved_nodes

    def _rank_by_chain_end(self, node: int) -> tuple[bool, int, bytes]:
        """Return a sort key of `node`: first the ids aliased to no other, and among those the earliest alias target."""
        return bool(self._targets.get(node)), self._target_times_us.get(node, MAX_TIME_US), self._ids[node]

    def _rank_by_hash(self, node: int) -> tuple[bool, int, bytes]:
        """Return a sort key of `node`: first the ids that several others are aliased to, and among those by hash."""
        return len(self._sources.get(node, ())) < 2, zlib.crc32(self._ids[node]), self._ids[node]

    def _build_outputs(self, moved_nodes: list[int], linked_nodes: list[int]) -> EventBatch:
        """Return a merge for each of `moved_nodes`, and an implied link for each of `linked_nodes`."""
        merges = _build_rows(MERGE, [self._last_times_us[node] for node in moved_nodes])
        merges["person"], merges["other"] = moved_nodes, [self._roots.get(node, node) for node in moved_nodes]
        links = _build_rows(LINK, [self._first_times_us[node] for node in linked_nodes])
        links["person"], links["other"] = np.arange(len(links)), len(links) + np.arange(len(links))
        links["amount"] = ALIAS_LINK
        user_ids = [self._ids[node] for node in linked_nodes]
        anonymous_ids = [bytes([ANONYMOUS_PREFIX]) + user_id[1:] for user_id in user_ids]
        link_ids = StringArray.from_bytes(anonymous_ids + user_ids)
        merge_events = self._history.to_events(merges).to_contiguous()
        return EventBatch.concat([merge_events, EventBatch(links, link_ids, StringArray.from_strings([]))])


def _build_rows(kind: int, times_us: list[int]) -> Array:
    rows = np.zeros(len(times_us), EVENT_DTYPE)
    rows["attribute_set_id"], rows["time_us"] = kind, times_us
    return rows


def resolve_retained_aliases(history: EventHistory, is_erased: Array) -> EventBatch:
    """Return the merges and links of the ids that lose an alias to the row mask `is_erased`, but retain another."""
    is_alias = history.rows["attribute_set_id"] <= ALIAS
    erased_rows, retained_rows = history.rows[is_alias & is_erased], history.rows[is_alias & ~is_erased]
    if not (len(erased_rows) and len(retained_rows)):
        return EventBatch.empty()
    retained = EventHistory(history.attribute_sets, None)
    retained.append_rows(retained.encode_events(history.to_events(retained_rows)))
    affected_ids = history.ids.strings.take(np.union1d(erased_rows["person"], erased_rows["other"]))
    return AliasGraph(retained).resolve_all_aliases(retained.ids.find_ids(affected_ids))
