"""Selection of a funnel's steps and exits for `init`, from the order in which people produce events."""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.cli.column_inference import split_words

_MAX_STEPS = 6
_MAX_NAMES = 100
# The last step is reached by at least this share of the people.
_MIN_GOAL_SHARE = 0.005
# The share of people who take two consecutive steps in order: the minimum, and the minimum without a warning.
_MIN_ORDER_SHARE, _CERTAIN_ORDER_SHARE = 0.65, 0.9
# People loop if they have each of their events this many times on average.
_MIN_LOOP_RATIO = 1.5
# In a loop, a step has at least this many people for each person at the next step.
_MIN_PREDECESSOR_RATIO = 0.95
# An event is terminal if it is the last one for this share of the people who have it.
_MIN_TERMINAL_SHARE = 0.8
# At most this share of the people with an exit go on to the last step.
_MAX_EXIT_CONVERSION_SHARE = 0.1

# These patterns match the result of `split_words`.
_EXIT_NAME = re.compile(
    r"\b(declin|cancel|reject|churn|abandon|lost\b|unsubscrib|refus|denied|expire|withdr|disqualif|uninstall|dropped)"
)
_FAILURE_NAME = re.compile(r"\b(error|fail|bug\b|refund|log ?out|sign ?out|pageleave|session end)")
_GOAL_NAME = re.compile(
    r"\b(purchase|paid|pay$|buy|bought|won\b|complete|subscribe|convert|activated|success|hired)"
)


class InferredFunnel(NamedTuple):
    steps: list[str]
    exits: list[str]
    # The remaining event names, those with the most people first.
    other_names: list[str]
    # A message for each uncertain choice.
    warnings: list[str]


class _EventOrder:
    """Statistics of `events`, as `infer_funnel` takes them. A name is an index in `names`."""

    def __init__(self, events: pl.DataFrame) -> None:
        events = events.with_row_index("position")
        first_events = events.group_by("person", "name").agg(pl.min("position"))
        totals = first_events.group_by("name").agg(pl.len(), pl.min("position"))
        totals = totals.sort("len", "position", descending=[True, False]).head(_MAX_NAMES)
        self.names: list[str] = totals["name"].to_list()
        self.people_counts = totals["len"].to_numpy().astype(np.int64)
        self.total_people = events["person"].n_unique()

        indexes = totals.select("name").with_row_index("index")
        first_events = first_events.join(indexes, "name")
        pairs = first_events.join(first_events, "person").filter(
            pl.col("position") < pl.col("position_right")
        )
        # Element [a, b] is the number of people whose first `a` precedes their first `b`.
        self.precedence = np.zeros((len(self.names),) * 2, np.int64)
        np.add.at(self.precedence, (pairs["index"].to_numpy(), pairs["index_right"].to_numpy()), 1)
        # Element [a, b] is the number of times that `b` is a person's next event after `a`.
        self._successions = np.zeros_like(self.precedence)
        successions = (
            events.join(indexes, "name", maintain_order="left")
            .select("index", next_index=pl.col("index").shift(-1).over("person"))
            .drop_nulls()
        )
        np.add.at(self._successions, tuple(successions.to_numpy().T), 1)
        self.has_loops = events.height > _MIN_LOOP_RATIO * first_events.height
        last_events = events.group_by("person").agg(pl.last("name")).join(indexes, "name")
        last_counts = np.bincount(last_events["index"].to_numpy(), minlength=len(self.names))
        self.is_terminal = last_counts >= _MIN_TERMINAL_SHARE * self.people_counts

    def match_names(self, pattern: re.Pattern[str]) -> set[int]:
        return {index for index, name in enumerate(self.names) if pattern.search(split_words(name))}

    def count_people_with_both(self, first: int, second: int) -> int:
        return int(self.precedence[first, second] + self.precedence[second, first])

    def compute_order_share(self, first: int, second: int) -> float:
        """Return the share of the people with both events for whom `first` precedes `second`."""
        return int(self.precedence[first, second]) / max(self.count_people_with_both(first, second), 1)

    def build_path(self, goal: int, candidates: list[int]) -> list[int]:
        """Return the `candidates` that most people take before `goal` in a consistent order, followed by `goal`."""
        earlier = [name for name in candidates if 2 * self.precedence[name, goal] > self.people_counts[goal]]
        earlier.sort(key=lambda name: -sum(self.compute_order_share(name, other) for other in earlier))
        path = [goal]
        for name in reversed(earlier):
            if self.compute_order_share(name, path[0]) >= _MIN_ORDER_SHARE:
                path.insert(0, name)
        return path

    def build_succession_path(self, goal: int, candidates: list[int]) -> list[int]:
        """Return a path to `goal` in which each step is the one of `candidates` that most often leads to the next.

        Successions are counted in excess of those that a random order would give.
        """
        counts = self._successions
        excess = counts - np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        path = [goal]
        while len(path) < _MAX_STEPS and (
            predecessors := [
                name
                for name in candidates
                if name not in path
                and excess[name, path[0]] > 0
                and self.people_counts[name] >= _MIN_PREDECESSOR_RATIO * self.people_counts[path[0]]
            ]
        ):
            path.insert(0, max(predecessors, key=lambda name: excess[name, path[0]]))
        return path


def infer_funnel(events: pl.DataFrame) -> InferredFunnel:
    """Return the funnel that `events` suggest. They have a `person` and a `name`, each person's in time order.

    The last step is the event at the end of the longest path. Exits are events after which people do not reach it.
    """
    order = _EventOrder(events)
    names, exit_names, goal_names = order.names, order.match_names(_EXIT_NAME), order.match_names(_GOAL_NAME)
    candidates = sorted(set(range(len(names))) - exit_names - order.match_names(_FAILURE_NAME))
    paths = [
        path
        for goal in candidates
        if order.people_counts[goal] >= _MIN_GOAL_SHARE * order.total_people
        and len(path := order.build_path(goal, candidates)) > 1
    ]
    if not paths:
        warning = "the sample shows no order among the events, so the steps are a guess"
        steps = [names[index] for index in candidates[:_MAX_STEPS]]
        return InferredFunnel(steps, [], [name for name in names if name not in steps], [warning])

    def score_path(path: list[int]) -> float:
        # The factor discounts a path that is long by chance, because few people reach its end.
        people_count = int(order.people_counts[path[-1]])
        return (len(path) + 2 * (path[-1] in goal_names)) * people_count / (people_count + 0.5)

    full_path = max(paths, key=score_path)
    goal, warnings = full_path[-1], []
    order_shares = {pair: order.compute_order_share(*pair) for pair in pairwise(full_path)}
    if (
        order.has_loops
        and min(order_shares.values()) < _CERTAIN_ORDER_SHARE
        and len(succession_path := order.build_succession_path(goal, candidates)) > 1
    ):
        full_path = succession_path
        warnings.append("people repeat events in varying order, so the steps follow their most common moves")
    path = _shorten_path(order, full_path)
    exits = [
        name
        for name in range(len(names))
        if name not in full_path and _is_exit(order, name, goal, exit_names)
    ]

    warnings = warnings or [
        f"only {share:.0%} of the people with both take {names[first]!r} before {names[second]!r}"
        for first, second in pairwise(path)
        if (share := order.compute_order_share(first, second)) < _CERTAIN_ORDER_SHARE
    ]
    warnings += [
        f"{names[name]!r} is taken as an exit, since people stop there and do not reach {names[goal]!r}"
        for name in exits
        if name not in exit_names
    ]
    other_names = [name for index, name in enumerate(names) if index not in (*path, *exits)]
    if other_names and goal not in goal_names:
        warnings.append(f"{names[goal]!r} is taken as the last step, since it ends the longest path")
    return InferredFunnel(
        [names[name] for name in path], [names[name] for name in exits], other_names, warnings
    )


def _shorten_path(order: _EventOrder, path: list[int]) -> list[int]:
    """Return `path` with at most `_MAX_STEPS` steps, without the inner steps at which the fewest drop off."""
    path = path.copy()
    while len(path) > _MAX_STEPS:
        counts = order.people_counts[path[:-1]]
        del path[1 + int(np.argmax(counts[1:] / counts[:-1]))]
    return path


def _is_exit(order: _EventOrder, name: int, goal: int, exit_names: set[int]) -> bool:
    max_count = _MAX_EXIT_CONVERSION_SHARE * order.people_counts[name]
    if name in exit_names:
        return bool(order.precedence[name, goal] <= max_count)
    follows_other_events = 2 * order.precedence[:, name].max() > order.people_counts[name] > 1
    return bool(
        order.is_terminal[name]
        and follows_other_events
        and order.count_people_with_both(name, goal) <= max_count
    )
