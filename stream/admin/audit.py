"""Compare the store with the broker, and repair it.

The command never writes aggregates or counters. The `count` agent is the only writer, so the command asks it to compare
and repair, and starts a temporary worker if none is running.
"""

import asyncio
import time
import uuid
from dataclasses import dataclass

from stream.admin.deep_audit import read_published_rows, request_full_publication, run_deep_audit
from stream.admin.temporary_worker import ensure_worker
from stream.agents.leader.store_audit import find_store_discrepancies
from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog
from stream.client.bootstrap import supersede_stored_catalog
from stream.client.progress import has_workers, read_progress
from stream.common.time import get_current_time_us
from stream.config.settings import Settings
from stream.errors import ServerError
from stream.protocol.audit import (
    AuditRequest,
    AuditResponse,
    Discrepancy,
    DiscrepancySummary,
    decode_audit_message,
    encode_audit_message,
)
from stream.protocol.catalog import Catalog
from stream.protocol.records import OutputBatch, TopicPartition
from stream.store.base import Store

_RESPONSE_TIMEOUT_S = 300
_RESEND_INTERVAL_S = 2
_MAX_REPAIR_ATTEMPTS = 3
_MAX_STORE_POLLS = 50
_STORE_POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class AuditResult:
    generation: int
    # The number of discrepancies, and the first few of them.
    difference_count: int
    differences: list[Discrepancy]
    # The same for those that remain after the repair.
    unrepaired_count: int
    unrepaired: list[Discrepancy]
    # The reason why a deep audit did not recount the inputs, or None.
    inputs_skipped: str | None


async def run_audit(settings: Settings, broker: Broker, store: Store, *, is_deep: bool) -> AuditResult:
    """Audit and repair the live generation, and return the discrepancies that were found and those that remain.

    With `is_deep`, also recompute its aggregates from its sources.
    """
    stored_catalog = await asyncio.to_thread(store.read_catalog)
    catalog = await supersede_stored_catalog(broker, store, await read_catalog(broker), stored_catalog)
    # A worker repairs many discrepancies as it starts, so compare before starting one.
    detected = await _compare_without_worker(broker, store, catalog)
    unrepaired, skip_reason = DiscrepancySummary(), None
    if detected is None or detected.count or is_deep:
        async with ensure_worker(settings, broker, store, catalog.live_number):
            detected = detected or await _request_audit(broker, catalog.live_number)
            if detected.count:
                unrepaired = await _repair_store(broker, store, catalog)
            if is_deep:
                discrepancies, skip_reason = await run_deep_audit(settings, broker, catalog)
                for discrepancy in discrepancies:
                    detected.add(discrepancy)
                if shards := {
                    discrepancy.shard for discrepancy in discrepancies if discrepancy.shard is not None
                }:
                    await _republish_shards(broker, store, catalog, shards)
                    discrepancies, _ = await run_deep_audit(settings, broker, catalog)
                for discrepancy in discrepancies:
                    unrepaired.add(discrepancy)
    return AuditResult(
        catalog.live_number, detected.count, detected.listed, unrepaired.count, unrepaired.listed, skip_reason
    )


async def _compare_without_worker(
    broker: Broker, store: Store, catalog: Catalog
) -> DiscrepancySummary | None:
    """Return the store's discrepancies, or None if a worker is running or starts during the comparison."""
    live_number = catalog.live_number
    if await has_workers(broker, live_number):
        return None
    shards = range(catalog.get_generation().rules.shards)
    published_rows = {shard: await read_published_rows(broker, live_number, shard) for shard in shards}
    await asyncio.to_thread(store.create_missing_tables)
    summary = await asyncio.to_thread(find_store_discrepancies, store, catalog, live_number, published_rows)
    return None if await has_workers(broker, live_number) else summary


async def _repair_store(broker: Broker, store: Store, catalog: Catalog) -> DiscrepancySummary:
    """Repeat the audit until it is clean, and return the discrepancies that remain.

    Whenever `count` finds a discrepancy, it reconciles all counters and rewrites every row.
    """
    for _ in range(_MAX_REPAIR_ATTEMPTS):
        summary = await _request_audit(broker, catalog.live_number)
        if not summary.count:
            return summary
        if summary.shards:
            await _republish_shards(broker, store, catalog, summary.shards)
    return await _request_audit(broker, catalog.live_number)


async def _republish_shards(broker: Broker, store: Store, catalog: Catalog, shards: set[int]) -> None:
    generation = catalog.get_generation()
    # A manual write or delete has a wall-clock timestamp, which shadows every lower version.
    await request_full_publication(broker, generation, shards, above_version=get_current_time_us())
    progress = await read_progress(broker, generation)
    for _ in range(_MAX_STORE_POLLS):
        if await asyncio.to_thread(progress.is_stored, store):
            return
        await asyncio.sleep(_STORE_POLL_INTERVAL_S)


async def _request_audit(broker: Broker, generation_number: int) -> DiscrepancySummary:
    """Ask the `count` agent to audit the store, and return its response. Raise `ServerError` on timeout."""
    partition = TopicPartition(broker.names.qualify_name("audits"), 0)
    request = AuditRequest(uuid.uuid4().hex, generation_number)
    start_offset = (await broker.get_offset_range(partition)).stop
    deadline_s, last_sent_s = time.monotonic() + _RESPONSE_TIMEOUT_S, -float("inf")
    async with (
        broker.open_consumer({partition: start_offset}) as consumer,
        broker.open_producer() as producer,
    ):
        while time.monotonic() < deadline_s:
            # A worker consumes only the requests that were sent after it became the leader.
            if time.monotonic() - last_sent_s > _RESEND_INTERVAL_S:
                await producer.send_batches([OutputBatch(partition, [encode_audit_message(request)])])
                last_sent_s = time.monotonic()
            for batch in await consumer.fetch_batches(1):
                for message in map(decode_audit_message, batch.values.to_bytes()):
                    if isinstance(message, AuditResponse) and message.id == request.id:
                        return message.discrepancies
    raise ServerError(f"the worker of shard 0 did not respond within {_RESPONSE_TIMEOUT_S} s; see its log")
