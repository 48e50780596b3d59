"""The records of the `audits` topic, through which `funnelstream audit` has the leader verify the store."""

import msgspec

from stream.protocol import codec

AUDIT_FORMAT = 1
MAX_LISTED_DISCREPANCIES = 50


class Discrepancy(msgspec.Struct, frozen=True):
    # A table in the store, or "tallies" or "inputs" in the results of a deep audit.
    location: str = msgspec.field(name="where")
    description: str = msgspec.field(name="what")
    # Set if a full publication of this shard's aggregates repairs the discrepancy.
    shard: int | None = msgspec.field(name="shard", default=None)


class DiscrepancySummary(msgspec.Struct):
    """The number of discrepancies, the first `MAX_LISTED_DISCREPANCIES` of them, and the affected shards."""

    count: int = msgspec.field(name="count", default=0)
    listed: list[Discrepancy] = msgspec.field(name="listed", default_factory=list)
    shards: set[int] = msgspec.field(name="shards", default_factory=set)

    def add(self, discrepancy: Discrepancy) -> None:
        self.count += 1
        if len(self.listed) < MAX_LISTED_DISCREPANCIES:
            self.listed.append(discrepancy)
        if discrepancy.shard is not None:
            self.shards.add(discrepancy.shard)


class AuditRequest(msgspec.Struct, tag="request"):
    id: str = msgspec.field(name="id")
    generation: int = msgspec.field(name="generation")


class AuditResponse(msgspec.Struct, tag="audited"):
    id: str = msgspec.field(name="id")
    discrepancies: DiscrepancySummary = msgspec.field(name="found")


def encode_audit_message(message: AuditRequest | AuditResponse) -> bytes:
    return codec.encode_record([message], AUDIT_FORMAT)


def decode_audit_message(record: bytes) -> AuditRequest | AuditResponse:
    return codec.decode_record(record, list[AuditRequest | AuditResponse], AUDIT_FORMAT)[0]
