"""Fit each funnel's model to the aggregates, and feed the `refit` agent when they have changed."""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from stream.agents.leader.count_service import CountService
from stream.agents.session import WorkerSession
from stream.agents.supervision import SupervisedService
from stream.analytics.attribution.summary import encode_attribution_summary
from stream.broker.base import Producer
from stream.client.faust_channel import AgentChannel
from stream.common.throttle import Throttle
from stream.common.time import MIN_TIME_US
from stream.models import FunnelModel, fit_model
from stream.protocol.aggregate_rows import STATUS_KEY, ShardRows, get_complete_as_of_us, sum_shards
from stream.protocol.generation_context import GenerationContext
from stream.protocol.model_records import ModelVersion, decode_model_record
from stream.protocol.records import OutputBatch

logger = logging.getLogger(__name__)


class ModelRefitter:
    """Refit the models of a generation, starting from the latest `model_records` of the `models` topic."""

    def __init__(self, context: GenerationContext, model_records: Collection[bytes]) -> None:
        self._context = context
        decoded = filter(
            None, (decode_model_record(record, context.generation.number) for record in model_records)
        )
        self._current_models = {model.funnel: model for _, model in decoded}
        self._throttle = Throttle(0, cooldown_factor=20)

    def is_due(self) -> bool:
        return self._throttle.is_due()

    def refit_models(self, shard_rows: Collection[ShardRows]) -> list[OutputBatch]:
        """Return the models and the attribution summary for `shard_rows`, or nothing before the first event."""
        context = self._context
        with self._throttle.measure_run():
            if (as_of_us := get_complete_as_of_us(shard_rows)) == MIN_TIME_US:
                return []
            snapshot = replace(sum_shards(context.rules, shard_rows), as_of_us=as_of_us)
            version = ModelVersion(
                context.generation.number, sum(rows[STATUS_KEY].version for rows in shard_rows)
            )
            models = [
                self._select_model(fit_model(snapshot, funnel))
                for funnel in context.rules.funnels
                if not funnel.unmodelled_feature
            ]
            return [
                OutputBatch(
                    context.get_shared_partition("models"),
                    [version.prepend_to(model.to_json()) for model in models],
                    [model.funnel.encode() for model in models],
                ),
                OutputBatch(
                    context.get_shared_partition("attribution"),
                    [version.prepend_to(encode_attribution_summary(snapshot))],
                ),
            ]

    def _select_model(self, fitted: FunnelModel) -> FunnelModel:
        """Return `fitted`, unless it fails the goodness-of-fit check and the current model passes it."""
        current = self._current_models.get(fitted.funnel)
        # A model with too little data to forecast passes the check, but is no useful fallback.
        if not fitted.passes_check and current and current.passes_check and current.has_enough_data:
            logger.warning(
                "the refit of funnel %r failed its check; keeping the current model", fitted.funnel
            )
            return current.replace_pending(fitted)
        self._current_models[fitted.funnel] = fitted
        return fitted


class RefitJob(NamedTuple):
    refitter: ModelRefitter
    shard_rows: list[ShardRows]
    producer: Producer


class RefitService(SupervisedService):
    """Submit the aggregates of `count_service` each time `refit_requested` is set, if they have changed."""

    def __init__(
        self,
        session: WorkerSession,
        channel: AgentChannel[RefitJob],
        count_service: CountService,
        refit_requested: asyncio.Event,
    ) -> None:
        super().__init__()
        self._session = session
        self._channel = channel
        self._count_service = count_service
        self._refit_requested = refit_requested

    @SupervisedService.task
    async def _submit_refits(self) -> None:
        broker, context, row_cache = (
            self._session.broker,
            self._session.context,
            self._count_service.row_cache,
        )
        model_offsets = await find_latest_model_offsets(self._session)
        model_records = await broker.read_records(context.get_shared_partition("models"), model_offsets)
        refitter, fitted_version = ModelRefitter(context, model_records), 0
        await self._count_service.caught_up.wait()
        async with broker.open_producer() as producer:
            while True:
                await self._refit_requested.wait()
                self._refit_requested.clear()
                if row_cache.version != fitted_version and refitter.is_due():
                    fitted_version = row_cache.version
                    await self._channel.submit(
                        RefitJob(refitter, list(row_cache.rows_by_shard.values()), producer)
                    )


async def find_latest_model_offsets(session: WorkerSession) -> range:
    """Return the offsets in the `models` topic that cover the latest model of every funnel."""
    partition = session.context.get_shared_partition("models")
    offset_range = (await session.broker.get_offset_ranges([partition]))[partition]
    return offset_range[-len(session.context.rules.funnels) :]
