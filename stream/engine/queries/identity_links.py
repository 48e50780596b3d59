"""Query the links that make several ids one person. A person's links form a tree, and its root is counted."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import NO_STRING_ID
from stream.engine.shard import Shard
from stream.events.person_ids import list_case_variants


class IdentityLink(NamedTuple):
    """Both ids include their `ANONYMOUS_PREFIX` or `USER_PREFIX`."""

    # An anonymous id, or a user id that an alias merged into `user`.
    source: str
    user: str
    time_us: int


class LinkSearch:
    """A breadth-first search for all ids and links of the people who have one of `ids`. It does no I/O.

    While there are `pending_ids`, the caller passes their links to `add_links`.
    """

    def __init__(self, ids: Sequence[str]) -> None:
        self.pending_ids = list_case_variants(list(ids))
        self._visited_ids = set(self.pending_ids)
        self._links: dict[str, IdentityLink] = {}

    @property
    def links(self) -> list[IdentityLink]:
        return sorted(self._links.values())

    def add_links(self, links: Sequence[IdentityLink]) -> None:
        self._links |= {link.source: link for link in links}
        ids = list_case_variants([person_id for link in links for person_id in (link.source, link.user)])
        self.pending_ids = [person_id for person_id in ids if person_id not in self._visited_ids]
        self._visited_ids.update(self.pending_ids)


def find_roots(ids: Sequence[str], links: Sequence[IdentityLink]) -> list[str]:
    """Return the id under which each of `ids` is counted, given the `links` of their people."""
    users, roots = {link.source: link.user for link in links}, []
    for person_id in ids:
        # Shards that respond at different stages of a merge can report a cycle.
        path = [person_id]
        while path[-1] in users and users[path[-1]] not in path:
            path.append(users[path[-1]])
        roots.append(path[-1])
    return roots


def select_person_links(root_id: str, links: Sequence[IdentityLink]) -> list[IdentityLink]:
    """Return those of `links` that lead to `root_id`."""
    roots = find_roots([link.source for link in links], links)
    return [link for link, root in zip(links, roots, strict=True) if root == root_id]


def find_links(shard: Shard, ids: Sequence[str]) -> list[IdentityLink]:
    """Return the effective links of `shard` that have one of `ids` at either end."""
    history = shard.history
    people = history.ids.find_ids(StringArray.from_strings(ids))
    is_requested = np.zeros(history.ids.size, np.bool_)
    is_requested[people[people != NO_STRING_ID]] = True
    linked_people = np.flatnonzero(history.people["link"])
    is_match = is_requested[linked_people] | is_requested[history.get_linked_users(linked_people)]
    rows = history.rows.take(history.people["link"][linked_people[is_match]])
    id_columns = (history.ids.strings.take(rows[column]).to_list() for column in ("person", "other"))
    return list(map(IdentityLink, *id_columns, rows["time_us"].tolist(), strict=True))


def find_person_links(shard: Shard, ids: Sequence[str]) -> list[IdentityLink]:
    """Return all links of the people who have one of `ids`. `shard` must be the only shard."""
    search = LinkSearch(ids)
    while search.pending_ids:
        search.add_links(find_links(shard, search.pending_ids))
    return search.links


def handle_links_query(shard: Shard, encoded_ids: bytes) -> bytes:
    """Return the result of `find_links`. `encoded_ids` and the result are MessagePack."""
    return msgspec.msgpack.encode(find_links(shard, msgspec.msgpack.decode(encoded_ids)))
