"""Post each alert in the `alerts` topic to a webhook, in order and at least once.

The next offset to post is stored in `alerts-posted`. If a worker fails between a post and that write, the next
leader posts the alert again.
"""

import asyncio
import html
import logging

import httpx
import msgspec
from pydantic import SecretStr

from stream.agents.supervision import SupervisedService
from stream.broker.base import Broker
from stream.common.backoff import ExponentialBackoff
from stream.models.alerts import Alert
from stream.protocol import codec
from stream.protocol.alert_records import AlertDecoder
from stream.protocol.records import OutputBatch, TopicPartition

logger = logging.getLogger(__name__)

POSTED_FORMAT = 1
_INITIAL_RETRY_DELAY_S = 1
_MAX_RETRY_DELAY_S = 60
_HTTP_TIMEOUT_S = 10
_FETCH_TIMEOUT_S = 5
_RETRYABLE_CLIENT_ERRORS = (408, 425, 429)


class WebhookService(SupervisedService):
    """Post alerts to `url`. Alerts from before a webhook was first configured are not posted."""

    def __init__(self, broker: Broker, url: SecretStr) -> None:
        super().__init__()
        self._broker = broker
        self._url = url
        self._alert_partition = TopicPartition(broker.names.qualify_name("alerts"), 0)
        self._offset_partition = TopicPartition(broker.names.qualify_name("alerts-posted"), 0)

    @SupervisedService.task
    async def _post_alerts(self) -> None:
        broker, alert_partition = self._broker, self._alert_partition
        offset_ranges = await broker.get_offset_ranges([alert_partition, self._offset_partition])
        if not offset_ranges[self._offset_partition]:
            await self._store_next_offset(offset_ranges[alert_partition].stop)
        next_offset = codec.decode_record(
            (await broker.read_records(self._offset_partition))[-1], int, POSTED_FORMAT
        )
        # The earlier records determine which of the later ones are duplicates.
        decoder = AlertDecoder()
        earlier_offsets = range(offset_ranges[alert_partition].start, next_offset)
        decoder.decode_records(await broker.read_records(alert_partition, earlier_offsets))
        async with (
            broker.open_consumer({alert_partition: next_offset}) as consumer,
            httpx.AsyncClient(timeout=_HTTP_TIMEOUT_S) as client,
        ):
            while True:
                for batch in await consumer.fetch_batches(_FETCH_TIMEOUT_S):
                    for offset, record in zip(batch.offsets.tolist(), batch.values.to_bytes(), strict=True):
                        for alert in decoder.decode_records([record]):
                            await post_alert(client, self._url.get_secret_value(), alert)
                        await self._store_next_offset(offset + 1)

    async def _store_next_offset(self, offset: int) -> None:
        await self._broker.send_batches(
            OutputBatch(self._offset_partition, [codec.encode_record(offset, POSTED_FORMAT)])
        )


async def post_alert(client: httpx.AsyncClient, url: str, alert: Alert) -> None:
    """Post `alert` to `url`, retrying until the response is a success or a permanent error."""
    prefix = "Alert" if alert.status == "firing" else "Resolved"
    # Slack interprets <!channel> and links in a step name unless &, < and > are escaped.
    text = html.escape(f"{prefix}: {alert.text}", quote=False)
    body = {"text": text, "mrkdwn": False, "alert": msgspec.to_builtins(alert)}
    backoff = ExponentialBackoff(_INITIAL_RETRY_DELAY_S, _MAX_RETRY_DELAY_S)
    while True:
        try:
            async with (
                asyncio.timeout(2 * _HTTP_TIMEOUT_S),
                client.stream("POST", url, json=body) as response,
            ):
                if response.is_success:
                    return
                if not response.is_server_error and response.status_code not in _RETRYABLE_CLIENT_ERRORS:
                    logger.error(
                        "the webhook rejected an alert with status %d; check its URL", response.status_code
                    )
                    return
                failure_reason = f"status {response.status_code}"
        except (httpx.HTTPError, TimeoutError) as error:
            # The error message may contain the URL, which is a secret.
            failure_reason = type(error).__name__
        retry_delay_s = backoff.record_failure()
        logger.warning(
            "cannot post an alert to the webhook (%s); retrying in %.2g s", failure_reason, retry_delay_s
        )
        await asyncio.sleep(retry_delay_s)
