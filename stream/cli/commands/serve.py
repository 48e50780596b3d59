"""The `serve` command."""

from stream.cli.options import (
    CLUSTER_FLAGS,
    FUNNEL_FLAGS,
    MAPPING_FLAGS,
    WORKER_FLAGS,
    Overrides,
    SettingFlags,
    add_setting_flags,
    collect_explicit_values,
    format_flag,
    resolve_settings,
)
from stream.cli.process_setup import enable_library_logging, log_to_stderr, tune_for_batches

# Tokens have no flags, since any user of the machine can read a process's command line.
_SERVER_FLAGS: SettingFlags = (
    (
        "host",
        "ADDRESS",
        "The address to listen on (default 127.0.0.1). Any other than loopback needs tokens.",
    ),
    ("port", "N", "The port (default 8000)."),
    ("write_origins", "URL,URL", "The web origins that may post events, or * for any."),
    ("read_origins", "URL,URL", "The web origins that may read."),
)
_DATA_DIRECTORY_FLAGS: SettingFlags = (
    ("data_dir", "DIR", "The directory that stores the events and the counts (default ./funnelstream-data)."),
    ("shards", "N", "The number of shards (default 1)."),
)


@add_setting_flags(
    _SERVER_FLAGS, CLUSTER_FLAGS, MAPPING_FLAGS, FUNNEL_FLAGS, WORKER_FLAGS, _DATA_DIRECTORY_FLAGS
)
def run_serve(*, overrides: Overrides) -> None:
    """Accept events over HTTP and serve the dashboard, on a data directory or on Kafka and Cassandra."""
    import asyncio

    import uvloop

    from stream.web.context import PublishEvents, ServerContext
    from stream.web.server import run_server
    from stream.web.startup import DEFAULT_DATA_DIR

    async def on_ready(context: ServerContext, publish: PublishEvents) -> None:
        enable_library_logging()
        tune_for_batches()
        # The server stops when this task returns.
        await asyncio.Event().wait()

    if not collect_explicit_values(overrides).keys() & {"data_dir", "kafka", "cassandra"}:
        overrides = {**overrides, "data_dir": DEFAULT_DATA_DIR}
    settings = resolve_settings(overrides)
    # If the stored rules differ, the error suggests a `replay` command with these arguments.
    server_settings = {name for name, *_ in _SERVER_FLAGS}
    replay_arguments = [
        argument
        for name, value in overrides.items()
        if name not in server_settings
        for argument in (format_flag(name), value)
    ]
    log_to_stderr()
    uvloop.run(run_server(settings, on_ready, replay_arguments=replay_arguments))
