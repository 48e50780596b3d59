"""`python -m tests.servers COMMAND...` runs COMMAND with one Kafka and one Cassandra, and then kills them.

The addresses are in `FUNNELSTREAM_TEST_KAFKA` and `FUNNELSTREAM_TEST_CASSANDRA`. Without Java or Maven, COMMAND runs
with no servers.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.servers import ADDRESS_VARIABLES, find_missing_tools, launch_servers


def run_with_servers(command):
    """Return the exit status of `command`."""
    with tempfile.TemporaryDirectory(prefix="funnelstream-servers-") as directory, ExitStack() as stack:
        servers = {} if find_missing_tools() else launch_servers(Path(directory), stack)
        addresses = {
            ADDRESS_VARIABLES[server_class]: server.wait_until_ready().address
            for server_class, server in servers.items()
        }
        return subprocess.run(command, env=os.environ | addresses, check=False).returncode


if __name__ == "__main__":
    sys.exit(run_with_servers(sys.argv[1:]))
