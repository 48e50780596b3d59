"""The schema of the records in the `transitions` topic. `transition_json.py` writes them."""

from datetime import datetime
from typing import Annotated

import msgspec

from stream.common.time import SECOND_US, to_microseconds
from stream.events.batch import ANONYMOUS_PREFIX, USER_PREFIX


class Transition(msgspec.Struct, frozen=True, rename={"source": "from", "target": "to"}):
    """One transition of one journey."""

    id: Annotated[str, msgspec.Meta(description="Identifies the transition, in any generation.")]
    funnel: str
    source: Annotated[str | None, msgspec.Meta(description="The previous step. Null on entry.")]
    target: Annotated[str, msgspec.Meta(description="A step, an exit, (timed out) or (interrupted).")]
    user_id: str | None
    anonymous_id: Annotated[str | None, msgspec.Meta(description="Set only if user_id is null.")]
    timestamp: Annotated[datetime, msgspec.Meta(tz=True)]
    wait_s: Annotated[
        float | None, msgspec.Meta(description="Seconds since the previous step. Null on entry.")
    ]
    segment: dict[str, str]
    generation: int
    retracted: Annotated[
        bool, msgspec.Meta(description="Whether it retracts the earlier record with its id.")
    ]
    held: Annotated[dict[str, str] | None, msgspec.Meta(description="The value of the held property.")] = None

    @property
    def person_id(self) -> bytes:
        """The user id or anonymous id with its prefix, as a shard stores it."""
        prefix = USER_PREFIX if self.user_id else ANONYMOUS_PREFIX
        return bytes([prefix]) + (self.user_id or self.anonymous_id or "").encode()

    @property
    def source_time_us(self) -> int:
        """The time of the previous step, or of the transition itself for an entry."""
        return to_microseconds(self.timestamp) - round((self.wait_s or 0) * SECOND_US)


_transition_decoder = msgspec.json.Decoder(Transition)
_raw_members_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])


def decode_transition(record: bytes) -> Transition:
    return _transition_decoder.decode(record)


def retract_record(record: bytes) -> bytes:
    """Return the retraction of a stored `record`, whose columns no longer exist. Other members are copied verbatim."""
    return msgspec.json.encode({**_raw_members_decoder.decode(record), "retracted": True})
