"""A worker with one patch applied, so that a test reaches a timing-dependent state deterministically."""

import asyncio
import os
from unittest import mock

from stream.agents.track import service
from stream.cli import main
from stream.common.clock import SystemClock
from stream.common.time import HOUR_US, get_current_time_us


async def block_forever(*_):
    await asyncio.Event().wait()


def get_delayed_time_us(_clock):
    return get_current_time_us() - 2 * HOUR_US


PATCHES = {
    "blocked-purge": mock.patch.object(service, "purge_replaced_records", block_forever),
    "clock-two-hours-behind": mock.patch.object(SystemClock, "get_wall_time_us", get_delayed_time_us),
}


def start_patched_worker(cluster, patch_name):
    """Start a worker on `cluster` with the entry `patch_name` of `PATCHES`, and return its process."""
    return cluster.start_worker(module=__name__, environment={"WORKER_PATCH": patch_name})


if __name__ == "__main__":
    with PATCHES[os.environ["WORKER_PATCH"]]:
        main()
