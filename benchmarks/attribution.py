"""Time Markov attribution against ChannelAttribution, on one table of generated paths.

Each program starts from the table in its native data frame type, on one thread. The result is the minimum CPU time
of several runs. ChannelAttribution is built in a separate virtual environment, which requires a C++ compiler.
"""

# The peer's environment imports this module too, so third-party imports are inside the functions.
import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER_REQUIREMENTS = ("channelattribution==2.2.5", "pandas==3.1.2", "numpy==2.4.6", "matplotlib==3.11.2")
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1"
)


def write_paths(table_path, path_count, channel_count):
    """Write distinct paths with geometric lengths and Zipf-distributed channels. Return the number written."""
    import numpy as np
    import polars as pl

    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.25, 4 * path_count)
    weights = 1 / np.arange(1, channel_count + 1)
    touches = {
        "row": np.repeat(np.arange(len(lengths)), lengths),
        "channel": rng.choice(channel_count, lengths.sum(), p=weights / weights.sum()),
    }
    names = pl.format("channel_{}", "channel").str.join(" > ")
    paths = pl.DataFrame(touches).group_by("row", maintain_order=True).agg(path=names)
    paths = paths.select(pl.col("path").unique(maintain_order=True)).head(path_count)
    conversions = rng.poisson(0.6, paths.height)
    paths.with_columns(
        total_conversions=conversions,
        total_conversion_value=(conversions * rng.gamma(2, 20, paths.height)).round(2),
        total_null=1 + rng.poisson(2, paths.height),
    ).write_csv(table_path)
    return paths.height


def prepare_funnelstream(table_path):
    """Load `table_path`, and return a function from the chain's order to conversions by channel."""
    import polars as pl

    import stream

    table = pl.read_csv(table_path)
    return lambda order: {
        row.channel: row.conversions for row in stream.attribute(paths=table, order=order).channels
    }


def prepare_channel_attribution(table_path):
    """Load `table_path`, and return a function from the chain's order to conversions by channel."""
    import pandas as pd
    from ChannelAttribution import markov_model

    table = pd.read_csv(table_path)

    def compute_credit(order):
        columns = {"var_value": "total_conversion_value", "var_null": "total_null"}
        credit = markov_model(
            table, "path", "total_conversions", **columns, order=order, verbose=False, flg_pro=False
        )
        return dict(zip(credit["channel_name"], credit["total_conversions"], strict=True))

    return compute_credit


PROGRAMS = {"funnelstream": prepare_funnelstream, "channel_attribution": prepare_channel_attribution}


def measure_program(program, table_path, orders, run_count):
    """Time `program` in the current process, and write the results to `table_path` with the suffix .json."""
    compute_credit, results = PROGRAMS[program](table_path), []
    for order in orders:
        times_s = []
        for _ in range(run_count):
            started_s = time.process_time()
            credit = compute_credit(order)
            times_s.append(time.process_time() - started_s)
        results.append((min(times_s), credit))
    Path(table_path).with_suffix(".json").write_text(json.dumps(results))


def main():
    from benchmarks.processes import ROOT
    from benchmarks.programs import install_peer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=200_000)
    parser.add_argument("--channels", type=int, default=20)
    parser.add_argument("--orders", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    interpreters = {
        "funnelstream": sys.executable,
        "channel_attribution": install_peer("channel_attribution", PEER_REQUIREMENTS),
    }
    with tempfile.TemporaryDirectory() as directory:
        table_path, results = Path(directory, "paths.csv"), []
        print(
            f"{write_paths(table_path, options.paths, options.channels):,} paths, {options.channels} channels"
        )
        for program, python in interpreters.items():
            call = f"measure_program({program!r}, {str(table_path)!r}, {options.orders}, {options.runs})"
            command = [python, "-c", f"from benchmarks.attribution import measure_program; {call}"]
            environment = os.environ | _SINGLE_THREAD_ENVIRONMENT
            subprocess.run(command, check=True, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL)
            results.append(json.loads(table_path.with_suffix(".json").read_text()))
    for order, (time_s, credit), (peer_time_s, peer_credit) in zip(options.orders, *results, strict=True):
        max_difference = max(abs(credit[channel] - peer_credit.get(channel, 0)) for channel in credit)
        print(
            f"order {order}: funnelstream {time_s:.3f} s, ChannelAttribution {peer_time_s:.3f} s, "
            f"ratio {time_s / peer_time_s:.2f}; "
            f"largest difference in a channel's credit {max_difference / sum(credit.values()):.2%} of the total"
        )


if __name__ == "__main__":
    main()
