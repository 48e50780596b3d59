"""Time the same events in the native schema and in schemas that require a mapping.

    python -m benchmarks.mappings [--events N] [--rounds N]

Each schema is timed through the decoder alone, and through the full aggregation of a file. A result is the minimum
CPU time of its rounds. All schemas must give the same counts.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import polars as pl

from benchmarks.workloads import generate_usual
from stream.analytics.loading import aggregate_files
from stream.analytics.report.builder import build_report
from stream.common.time import get_current_time_us
from stream.config.rules import Rules
from stream.events.readers.event_reader import read_events
from stream.traffic import encode_json_lines

STEPS = Rules().funnels[0].steps
RENAMED_COLUMNS = {"user_id": "who", "timestamp": "at"}


class InputVariant(NamedTuple):
    # The name of the native variant with which this one is compared.
    baseline: str
    file_name: str
    rows: pl.DataFrame
    mapping: dict


def build_input_variants(events):
    """Return `events` in each input schema, by name."""
    state, is_click = pl.col("state"), pl.col("type") == "ad_click"
    renamed, renamed_mapping = events.rename(RENAMED_COLUMNS), {"user": "who", "time": "at"}
    nested = events.with_columns(
        user=pl.struct(id="user_id"), state=state.str.slice(0, 1), context=pl.struct("device", "country")
    ).drop("user_id", "device", "country")
    nested_mapping = {
        "user": "user.id",
        "unless": {"context.country": "XX"},
        "fields": {"device": "context.device"},
        "states": {step[0]: step for step in STEPS},
    }
    page_views = events.with_columns(url="https://a.test/" + state + "/x?a=1").drop("state", "page")
    page_mapping = {"url": "url", "event": "type", "pages": {f"/{step}/*": step for step in STEPS}}
    segment_messages = events.select(
        type=pl.when(is_click).then(pl.lit("page")).otherwise(pl.lit("track")),
        event=pl.when(~is_click).then(state.fill_null("Order Completed")),
        userId="user_id",
        messageId="event_id",
        timestamp="timestamp",
        properties=pl.struct("device", "country", "page", "product", revenue="value"),
        context=pl.when(is_click).then(
            pl.struct(campaign=pl.struct(name="campaign", content="ad", medium="channel"))
        ),
    )
    return {
        "native JSON": InputVariant("native JSON", "a.jsonl", events, {}),
        "renamed": InputVariant("native JSON", "b.jsonl", renamed, renamed_mapping),
        "nested, table, filter": InputVariant("native JSON", "c.jsonl", nested, nested_mapping),
        "URL patterns": InputVariant("native JSON", "d.jsonl", page_views, page_mapping),
        "Segment": InputVariant("native JSON", "e.jsonl", segment_messages, {"preset": "segment"}),
        "native CSV": InputVariant("native CSV", "f.csv", events, {}),
        "renamed CSV": InputVariant("native CSV", "g.csv", renamed, renamed_mapping),
    }


def measure_cpu_s(function, *arguments):
    started_s = time.process_time()
    function(*arguments)
    return time.process_time() - started_s


def decode_file(path, rules):
    for _ in read_events(path, rules, now_us=get_current_time_us()):
        pass


def compute_counts(path, rules):
    """Return the step counts, rejected events and ad revenue of `path`, which no mapping may change."""
    report = build_report(aggregate_files(path, rules).snapshot)
    step_counts = tuple(step.reached for segment in report.funnels[0].segments for step in segment.steps)
    return step_counts, report.events.rejected, sum(ad.revenue for ad in report.ads)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    events, stages = generate_usual(options.events).events, (decode_file, aggregate_files)
    with tempfile.TemporaryDirectory() as directory:
        cases, distinct_counts = {}, set()
        for name, variant in build_input_variants(events).items():
            path, rules = Path(directory, variant.file_name), Rules(mapping=variant.mapping, by="device")
            if path.suffix == ".csv":
                variant.rows.write_csv(path)
            else:
                path.write_bytes(encode_json_lines(variant.rows))
            distinct_counts.add(compute_counts(path, rules))
            cases[name] = variant.baseline, path, rules
        assert len(distinct_counts) == 1, distinct_counts
        min_cpu_s = {(name, stage): float("inf") for name in cases for stage in stages}
        # Interleave the variants, so that background load affects them equally.
        for _ in range(options.rounds):
            for name, (_, path, rules) in cases.items():
                for stage in stages:
                    min_cpu_s[name, stage] = min(measure_cpu_s(stage, path, rules), min_cpu_s[name, stage])
        print(
            "| Shape | Bytes/record | Decoding, ns/record | Of native speed | Counting, ns/record | Of native speed |"
        )
        print("|---" * 6 + "|")
        for name, (baseline, path, _) in cases.items():
            cells = (
                f"{1e9 * min_cpu_s[name, stage] / len(events):.0f} | "
                f"{min_cpu_s[baseline, stage] / min_cpu_s[name, stage]:.0%}"
                for stage in stages
            )
            print(f"| {name} | {path.stat().st_size / len(events):.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
