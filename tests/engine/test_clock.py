from stream.common.time import DAY_US, SECOND_US
from stream.config.rules import Rules
from stream.engine.matching.layout import TIMED_OUT
from stream.engine.measures.outcomes import JOURNEYS, OUTCOMES
from stream.engine.shard import Shard
from stream.events.decode import Decoder
from tests.support.engine_driver import decode_events

START_S = 1_767_225_600


def test_next_version_limits_timeouts_after_clock_jump_and_never_goes_back():
    shard, start_us = Shard(Rules()), START_S * SECOND_US
    entries = [{"state": "session", "user_id": i, "timestamp": START_S + i} for i in range(1_000)]
    shard.add_events(decode_events(Decoder(shard.rules), entries))
    shard.advance_to(shard.get_latest_version(start_us))
    timeout_counts, target_us = [], start_us + 365 * DAY_US
    while shard.current_version.as_of_us < target_us:
        shard.advance_to(shard.get_next_version(target_us, max_timeouts=299))
        groups = shard.aggregates.get_frame(OUTCOMES, "signup").filter(mode=JOURNEYS, outcome=TIMED_OUT)
        timeout_counts.append(groups["count"].sum())
    assert timeout_counts == [300, 600, 900, 1_000]
    assert shard.get_next_version(start_us, max_timeouts=299).as_of_us == target_us
