"""Forecast from each new model and run requested simulations, and feed the `simulate` agent with both."""

from collections.abc import Iterable
from typing import NamedTuple

from stream.agents.leader.refit import find_latest_model_offsets
from stream.agents.session import WorkerSession
from stream.agents.supervision import SupervisedService
from stream.broker.base import Producer
from stream.client.faust_channel import AgentChannel
from stream.models import FunnelModel, forecast_conversions, serialization
from stream.models.simulation.simulator import handle_simulation_request
from stream.protocol.generation_context import GenerationContext
from stream.protocol.model_records import decode_model_record
from stream.protocol.records import OutputBatch, RecordBatch

_FETCH_TIMEOUT_S = 5


class SimulationProcessor:
    """Keep the latest model of each funnel, and compute forecasts and simulations from it."""

    def __init__(self, context: GenerationContext) -> None:
        self._context = context
        self._models: dict[str, FunnelModel] = {}

    def process_batches(self, batches: Iterable[RecordBatch]) -> list[OutputBatch]:
        """Return a forecast for each funnel with a new model in `batches`, and a response to each request."""
        context = self._context
        records = {batch.topic_partition: batch.values.to_bytes() for batch in batches}
        forecast_outputs = self._update_models(records.get(context.get_shared_partition("models"), []))
        models = {
            funnel.name: self._models[funnel.name]
            for funnel in context.rules.funnels
            if funnel.name in self._models
        }
        responses = [
            handle_simulation_request(request, models)
            for request in records.get(context.get_shared_partition("requests"), [])
        ]
        return [*forecast_outputs, OutputBatch(context.get_shared_partition("simulations"), responses)]

    def _update_models(self, model_records: list[bytes]) -> list[OutputBatch]:
        """Store the latest model of each funnel in `model_records`, and return their forecasts."""
        context = self._context
        decoded = filter(
            None, (decode_model_record(record, context.generation.number) for record in model_records)
        )
        latest_models = {model.funnel: (version, model) for version, model in decoded}
        outputs = []
        for funnel_name, (version, model) in latest_models.items():
            self._models[funnel_name] = model
            if forecast := forecast_conversions(model):
                record = version.prepend_to(serialization.encode_json(forecast))
                outputs.append(
                    OutputBatch(context.get_shared_partition("forecasts"), [record], [funnel_name.encode()])
                )
        return outputs


class SimulateJob(NamedTuple):
    processor: SimulationProcessor
    batches: list[RecordBatch]
    producer: Producer


class SimulateService(SupervisedService):
    """Consume the `models` topic from the latest models, and the `requests` topic from its end."""

    def __init__(self, session: WorkerSession, channel: AgentChannel[SimulateJob]) -> None:
        super().__init__()
        self._session = session
        self._channel = channel

    @SupervisedService.task
    async def _consume_models_and_requests(self) -> None:
        broker, context = self._session.broker, self._session.context
        request_partition = context.get_shared_partition("requests")
        positions = {
            context.get_shared_partition("models"): (await find_latest_model_offsets(self._session)).start,
            request_partition: (await broker.get_offset_ranges([request_partition]))[request_partition].stop,
        }
        processor = SimulationProcessor(context)
        async with broker.open_consumer(positions) as consumer, broker.open_producer() as producer:
            while True:
                if batches := await consumer.fetch_batches(_FETCH_TIMEOUT_S):
                    await self._channel.submit(SimulateJob(processor, batches, producer))
