"""The `worker` command."""

import sys
from typing import TYPE_CHECKING

from stream.cli.options import (
    CLUSTER_FLAGS,
    FUNNEL_FLAGS,
    MAPPING_FLAGS,
    WORKER_FLAGS,
    Overrides,
    add_setting_flags,
    resolve_settings,
)
from stream.cli.process_setup import enable_library_logging, log_to_stderr, tune_for_batches

if TYPE_CHECKING:
    from stream.config.settings import Settings


@add_setting_flags(CLUSTER_FLAGS, MAPPING_FLAGS, FUNNEL_FLAGS, WORKER_FLAGS)
def run_worker(*, overrides: Overrides) -> None:
    """Run the agents on Kafka and Cassandra, creating missing topics and tables. Start more to scale out."""
    import asyncio

    settings = resolve_settings(overrides)
    log_to_stderr()
    asyncio.run(_run_until_signal(settings))


async def _run_until_signal(settings: Settings) -> None:
    import asyncio
    import signal

    from stream.agents.worker import Worker
    from stream.broker import open_broker
    from stream.client.bootstrap import bootstrap_pipeline, validate_rules_match
    from stream.store import open_store

    broker = open_broker(settings)
    with open_store(settings) as store:
        catalog = await bootstrap_pipeline(broker, store, settings)
        validate_rules_match(settings, catalog.get_generation(), sys.argv[2:])
        worker = Worker(settings, broker, store, catalog)
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, worker.stop)
        enable_library_logging()
        tune_for_batches()
        await worker.run()
