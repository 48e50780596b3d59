"""Run a fault campaign on dedicated servers, and print how many faults of each kind were injected."""

import argparse
import itertools
import logging
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.faults.campaign import (
    FAULTS,
    SETTINGS,
    ShortSessionKafka,
    generate_fault_sequence,
    run_campaign,
    start_dedicated_servers,
)
from tests.faults.worker import SAFEGUARDS
from tests.servers import clear_product_environment
from tests.support.cluster import Cluster

_FAULTS_PER_RUN = 25


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="the number of faults")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the traffic and the fault order")
    parser.add_argument(
        "--only", action="append", choices=FAULTS, metavar="FAULT", help="use only these faults"
    )
    parser.add_argument("--without", choices=SAFEGUARDS, default="", help="disable a safeguard")
    parser.add_argument(
        "--outage", type=float, default=3, help="the maximum seconds that a server stays down after detection"
    )
    return parser.parse_args()


def main():
    options = parse_arguments()
    clear_product_environment()
    logging.disable()

    rng, start_s = random.Random(options.seed), time.monotonic()
    fault_sequence = itertools.cycle(options.only) if options.only else generate_fault_sequence(rng)
    output_directory, fault_counts = Path(tempfile.mkdtemp(prefix="funnelstream-faults-")), Counter()

    def print_progress(message):
        print(f"{time.monotonic() - start_s:4.0f} s  {message}", file=sys.stderr)

    print_progress(f"logs are in {output_directory}, which is kept if a run fails")
    with start_dedicated_servers(output_directory) as servers:
        addresses = [server.address for server in servers.values()]
        faults = itertools.islice(fault_sequence, options.faults)
        while fault_names := list(itertools.islice(faults, _FAULTS_PER_RUN)):
            run_directory = output_directory / f"run_{fault_counts.total()}"
            run_directory.mkdir()
            with Cluster(
                *addresses,
                run_directory.name,
                run_directory,
                session_timeout=ShortSessionKafka.SESSION_TIMEOUT,
                **SETTINGS,
            ) as cluster:
                run_fault_counts, record_count = run_campaign(
                    cluster,
                    fault_names,
                    rng.randrange(10**6),
                    servers,
                    disabled_safeguard=options.without,
                    max_outage_s=options.outage,
                    on_fault=print_progress,
                )
            fault_counts += run_fault_counts
            print_progress(f"exact after {run_fault_counts.total()} faults and {record_count:,} records")
    shutil.rmtree(output_directory)
    for name in filter(fault_counts.get, FAULTS):
        print(f"{fault_counts[name]:4}  {name}")
    print(f"{fault_counts.total():4}  faults, and every run was exact")


if __name__ == "__main__":
    main()
