"""Run the server: HTTP, ingestion and, on a data directory, an embedded worker."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from stream.agents.worker import Worker
from stream.broker import open_broker
from stream.broker.catalog_repository import read_catalog
from stream.columnar.string_array import StringArray
from stream.common.async_tasks import run_in_background
from stream.config.settings import Settings
from stream.store import open_store
from stream.web.app import create_app
from stream.web.context import CompanionTask, ServerContext
from stream.web.http_limits import create_bounded_protocol
from stream.web.ingest.write_queue import IngestQueue
from stream.web.pipeline_monitor import PipelineMonitor
from stream.web.startup import lock_data_directory, open_listener, prepare_storage

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.05
_WORKER_RESTART_DELAY_S = 5
# How long in-flight requests may take to finish at shutdown.
_SHUTDOWN_TIMEOUT_S = 2
# Longer than the idle timeout of load balancers, so that they never send on a connection that is closing.
_KEEP_ALIVE_TIMEOUT_S = 75


async def run_server(
    settings: Settings,
    companion: CompanionTask | None = None,
    stop_event: asyncio.Event | None = None,
    replay_arguments: Sequence[str] = (),
) -> None:
    """Serve until `companion` returns or `stop_event` is set. Without `stop_event`, SIGINT and SIGTERM stop it.

    `companion` starts once the server is ready. Its context has the bound port, even if `settings.port` is 0.
    `replay_arguments` are the command-line flags to repeat in a suggested `replay` command.
    """
    if stop_event is None:
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    with lock_data_directory(settings), open_listener(settings) as listener, open_store(settings) as store:
        settings = settings.model_copy(update={"port": listener.getsockname()[1]})
        context = ServerContext(settings, open_broker(settings), store)
        await prepare_storage(context, replay_arguments)
        app = create_app(context)
        await app.state.monitor.poll()
        await app.state.erasure_monitor.poll()
        async with (
            run_in_background(app.state.monitor.run(), app.state.ingest_queue.run()),
            _run_embedded_worker(context),
            run_in_background(app.state.erasure_monitor.run()),
            _serve_http(app, listener, settings),
            run_in_background(_run_companion_when_ready(app, companion, stop_event)),
        ):
            await stop_event.wait()


async def _run_companion_when_ready(
    app: FastAPI, companion: CompanionTask | None, stop_event: asyncio.Event
) -> None:
    """Log the server's URL and its readiness. Then run `companion`, if any, and set `stop_event` after it."""
    context: ServerContext = app.state.context
    monitor: PipelineMonitor = app.state.monitor
    queue: IngestQueue = app.state.ingest_queue
    host = context.settings.host
    url = f"http://{f'[{host}]' if ':' in host else host}:{context.settings.port}"
    logger.info("listening at %s", url)
    while queue.unready_reason or monitor.unready_reason:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_INTERVAL_S)
    logger.info("ready: open %s, and post events to %s/api/events", url, url)

    async def publish_events(json_lines: bytes) -> None:
        while monitor.is_overloaded:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL_S)
        await queue.write_records(StringArray.from_bytes(json_lines.splitlines()))

    if companion:
        await companion(context, publish_events)
        stop_event.set()


class _UvicornServer(uvicorn.Server):
    """Leaves signal handling to `run_server`."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def _serve_http(app: FastAPI, listener: socket.socket, settings: Settings) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        http=create_bounded_protocol(settings.request_timeout.total_seconds()),
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_S,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    server = _UvicornServer(config)
    server_task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = app.state.is_stopping = True
        await server_task


@asynccontextmanager
async def _run_embedded_worker(context: ServerContext) -> AsyncIterator[None]:
    """Run a worker until the context exits, restarting it after an `OSError`. Do nothing on a cluster."""
    stop_requested, stopped = asyncio.Event(), asyncio.Event()

    async def supervise_worker() -> None:
        while context.settings.is_embedded and not stop_requested.is_set():
            catalog = await read_catalog(context.broker)
            worker = Worker(context.settings, context.broker, context.store, catalog)
            try:
                async with run_in_background(stop_on_request(worker)):
                    await worker.run()
            except OSError as error:
                # For example, the disk of the event histories is full. The read API keeps working meanwhile.
                logger.error("the worker failed: %s; restarting it in %d s", error, _WORKER_RESTART_DELAY_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop_requested.wait(), _WORKER_RESTART_DELAY_S)
        stopped.set()

    async def stop_on_request(worker: Worker) -> None:
        await stop_requested.wait()
        worker.stop()

    async with run_in_background(supervise_worker()):
        yield
        stop_requested.set()
        await stopped.wait()
