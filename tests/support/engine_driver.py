"""A synchronous driver that connects shards in memory and consumes their transitions and aggregates.

It uses the worker's partitioning, shard message encoding and transition serializer.
"""

import json
from collections import defaultdict, deque
from random import Random
from unittest.mock import patch

import numpy as np
from hypothesis import strategies as st

from stream.columnar.string_array import StringArray
from stream.common.time import MIN_TIME_US, to_microseconds
from stream.config.rules import CORE_FIELDS
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.shard import Shard
from stream.engine.state import event_history
from stream.engine.transitions import TransitionCollector
from stream.events.batch import EventBatch, decode_attribute_sets, encode_attribute_sets
from stream.events.decode import Decoder
from stream.protocol.partitioning import pack_by_shard
from stream.protocol.shard_messages import decode_messages, encode_messages, pack_rows
from stream.protocol.transition_json import TransitionSerializer
from tests.support.engine_scenarios import HOUR

GENERATION = 3
_RECEIVED_US = 4 * 10**15

seeds = st.integers(0, 2**32)


def decode_events(decoder, events):
    """Return the `EventBatch` of the dictionaries `events`, which must all be valid."""
    records = StringArray.from_strings(map(json.dumps, events))
    decoded = decoder.decode_json(records, np.full(len(events), _RECEIVED_US))
    assert decoded.rejected == []
    return decoded.events


def make_tie_breaker(rules):
    """Return the sort key function that the engine applies to events with equal timestamps."""
    decoder = Decoder(rules)

    def get_sort_key(event):
        events = decode_events(decoder, [event])
        row = events.rows[-1]
        core_fields = encode_attribute_sets(decode_attribute_sets(events.attribute_sets, len(CORE_FIELDS)))
        core_hash, full_hash = core_fields.compute_hashes()[0], events.attribute_sets.compute_hashes()[0]
        return core_hash, row["amount"], full_hash, row["event_key"], row["order_key"]

    return get_sort_key


class EngineDriver:
    """`shard_count` shards. Events forwarded between them are queued until the test delivers them."""

    def __init__(self, rules, shard_count=1):
        self.shards = [Shard(rules) for _ in range(shard_count)]
        # The transitions that were emitted and not retracted, by id.
        self.net_transitions = {}
        self.retraction_count = 0
        self._rules = rules
        self._decoder = Decoder(rules)
        self._serializer = TransitionSerializer(rules, GENERATION)
        self._clocks_us = [MIN_TIME_US] * shard_count
        self._queues = defaultdict(deque)
        self._published_rows = {}

    def send_events(self, events):
        for shard_index, batch in self._partition_events(decode_events(self._decoder, events)):
            self._add_events(shard_index, batch)

    def get_routes_in_flight(self):
        """Return the `(sender, receiver)` pairs that have undelivered batches."""
        return [route for route, queue in self._queues.items() if queue]

    def deliver_batch(self, route):
        """Deliver the oldest batch of `route`."""
        self._add_events(route[1], self._queues[route].popleft())

    def advance_shard(self, shard_index, as_of, *, defer_aggregation=False):
        shard = self.shards[shard_index]
        self._clocks_us[shard_index] = max(self._clocks_us[shard_index], to_microseconds(as_of))
        version, collector = (
            shard.get_latest_version(self._clocks_us[shard_index]),
            TransitionCollector(shard),
        )
        shard.advance_to(version, collector, defer_aggregation=defer_aggregation)
        self._consume_transitions(collector.take_batches())

    def flush_long_histories(self, shard_index):
        collector = TransitionCollector(self.shards[shard_index])
        self.shards[shard_index].flush_long_histories(collector)
        self._consume_transitions(collector.take_batches())

    def publish_aggregates(self, shard_index, *, high_priority):
        rows = self.shards[shard_index].aggregates.take_changed_rows(high_priority=high_priority)
        self._published_rows |= {(shard_index, key): row for key, row in rows.items()}

    def apply_erasure(self, shard_index, plan):
        """Send the outputs of the `ErasurePlan`, and restore the shard from a snapshot of its retained rows."""
        self._consume_transitions(plan.transitions)
        self._forward_events(shard_index, plan.forwarded_events)
        old_shard, new_shard = self.shards[shard_index], Shard(self._rules)
        history = old_shard.history
        all_events = EventBatch(history.rows, history.ids.strings, history.attribute_sets.strings)
        for message in pack_rows(all_events, plan.retained_rows, self._rules.attribute_fields):
            new_shard.load_events(self._transmit_message(message))
        new_shard.advance_to(new_shard.get_latest_version(old_shard.current_version.as_of_us))
        new_shard.aggregates.add_rows(plan.retained_aggregates.take_all_rows().items())
        self.shards[shard_index] = new_shard
        # A restored shard publishes all of its rows, and these replace the earlier ones.
        self._published_rows = {
            key: row for key, row in self._published_rows.items() if key[0] != shard_index
        }

    def catch_up(self, as_of):
        """Deliver all batches, advance every shard to `as_of`, publish all aggregates, and return the driver."""
        while routes := self.get_routes_in_flight():
            for route in routes:
                self.deliver_batch(route)
        for shard_index in range(len(self.shards)):
            self.advance_shard(shard_index, as_of)
            self.flush_long_histories(shard_index)
            self.publish_aggregates(shard_index, high_priority=True)
            self.publish_aggregates(shard_index, high_priority=False)
        return self

    def read_published_aggregates(self):
        """Return the sum of the latest published version of every row."""
        aggregates = AggregateSet()
        aggregates.add_rows((key, row) for (_, key), row in self._published_rows.items())
        return aggregates

    def _transmit_message(self, message):
        (received,) = decode_messages(encode_messages([message]))
        return received.to_events(self._rules.attribute_fields)

    def _partition_events(self, events):
        if not len(events):
            return []
        messages_by_shard = pack_by_shard(events, len(self.shards), self._rules.attribute_fields)
        return [
            (shard_index, self._transmit_message(message))
            for shard_index, messages in messages_by_shard.items()
            for message in messages
        ]

    def _add_events(self, shard_index, events):
        self._forward_events(shard_index, self.shards[shard_index].add_events(events))

    def _forward_events(self, sender, events):
        for receiver, batch in self._partition_events(events):
            self._queues[sender, receiver].append(batch)

    def _consume_transitions(self, batches):
        for records in map(self._serializer.serialize, batches):
            for key, value in zip(records.keys.to_list(), records.values.to_bytes(), strict=True):
                transition = json.loads(value)
                transition_id, is_retracted = transition.pop("id"), transition.pop("retracted")
                assert key == (transition["user_id"] or transition["anonymous_id"])
                assert transition.pop("generation") == GENERATION
                if is_retracted:
                    retracted = self.net_transitions.pop(transition_id, None)
                    assert retracted == transition, "the retraction matches no current transition"
                    self.retraction_count += 1
                else:
                    assert transition_id not in self.net_transitions, "the transition was emitted twice"
                    self.net_transitions[transition_id] = transition


def run_in_order(scenario):
    """Return a driver that has processed `scenario` as one batch on one shard."""
    driver = EngineDriver(scenario.rules)
    driver.send_events(scenario.events)
    return driver.catch_up(scenario.as_of)


def run_shuffled(scenario, seed):
    """Return a driver that has processed `scenario` shuffled, in small batches, on independently advancing shards."""
    rng = Random(seed)
    driver, events = EngineDriver(scenario.rules, rng.randint(1, 4)), list(scenario.events)
    rng.shuffle(events)
    long_history_rows = rng.choice([1, 2, 5, event_history.LONG_HISTORY_ROWS])
    with patch.object(event_history, "LONG_HISTORY_ROWS", long_history_rows):
        while events:
            driver.send_events([events.pop() for _ in range(min(len(events), rng.choice([1, 1, 2, 8])))])
            while driver.get_routes_in_flight() and rng.random() < 0.5:
                driver.deliver_batch(rng.choice(driver.get_routes_in_flight()))
            for shard_index, shard in enumerate(driver.shards):
                if rng.random() < 0.5:
                    as_of = scenario.as_of - rng.randint(0, 2 + len(events)) * HOUR
                    driver.advance_shard(shard_index, as_of, defer_aggregation=rng.random() < 0.7)
                if rng.random() < 0.2:
                    shard.flush_aggregates()
                if rng.random() < 0.2:
                    driver.flush_long_histories(shard_index)
                if rng.random() < 0.2:
                    driver.publish_aggregates(shard_index, high_priority=rng.random() < 0.5)
        return driver.catch_up(scenario.as_of)


def collect_groups(aggregates):
    """Return the set of nonzero groups in all tables of `aggregates`."""
    return {
        (table.name, funnel, group)
        for table, funnel in list(aggregates._aggregators)
        for group in aggregates.get_frame(table, funnel).iter_rows()
    }
