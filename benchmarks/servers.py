"""The command-line driver of the benchmarks that require Kafka and Cassandra."""

import asyncio
import json
import logging
import os
import platform
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.measure import BenchmarkError
from tests.servers import ADDRESS_VARIABLES, Cassandra, Kafka, clear_product_environment, find_missing_tools

_JAVA_OPTIONS = ("-Xms2g", "-Xmx2g", "-XX:+UseG1GC")


class BenchmarkServers(NamedTuple):
    kafka: str
    cassandra: str
    directory: Path
    # A message for each failed run. The remaining runs continue, and the command fails at the end.
    failures: list[str]


def run_command(parser, benchmark, columns):
    """Run `benchmark(options, servers)`, and print the title and rows that it returns.

    `columns` maps each column name to a function that formats a row's value.
    """
    parser.add_argument("--output", type=Path, help="a file to write the results to, as JSON")
    options = parser.parse_args()
    clear_product_environment()
    # aiokafka logs a warning for every retry on a newly created topic.
    logging.getLogger("aiokafka").setLevel(logging.ERROR)
    try:
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="funnelstream-bench-")))
            kafka, cassandra = (
                ensure_server(server_class, directory, stack) for server_class in (Kafka, Cassandra)
            )
            servers = BenchmarkServers(kafka, cassandra, directory, failures=[])
            title, rows = asyncio.run(benchmark(options, servers))
    except BenchmarkError as error:
        sys.exit(str(error))
    title += f", on {os.cpu_count()} cores"
    table = Table(*columns, title=title, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(format_value(row) for format_value in columns.values()))
    Console(width=250).print(table)
    if options.output:
        machine = {"processor": platform.machine(), "memory_bytes": psutil.virtual_memory().total}
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps({"title": title, **machine, "rows": rows}, indent=1) + "\n")
    if servers.failures:
        sys.exit("\n".join(["Failed runs, omitted from the results:", *servers.failures]))


def ensure_server(server_class, directory, stack):
    """Return the address in the environment variable of `server_class`, or start a server that `stack` stops."""
    if address := os.environ.get(ADDRESS_VARIABLES[server_class]):
        return address
    if missing_tools := find_missing_tools():
        raise BenchmarkError(f"cannot start {server_class.__name__}: {' and '.join(missing_tools)} not found")
    print_progress(f"Starting {server_class.__name__}")
    return stack.enter_context(
        server_class(directory / server_class.__name__, java_options=_JAVA_OPTIONS)
    ).address


def print_progress(message):
    print(message, file=sys.stderr)
